"""A recipe of stages, set against the stages that its `output_dir` already holds."""

from pathlib import Path

from peft import PeftConfig

from ..config import ANSWER_TOKENS, THOUGHT_TOKENS, ProtectedTask, RetentionConfig
from ..errors import InputError, located
from ..modeling.loading import ModelSource
from ..objectives.base import Objective
from ..objectives.registry import make_objective
from ..recipe import Recipe
from ..tasks.protected import apply_settings
from .stage_state import StageState, finished_stages, stage_folder


def stages_done(recipe: Recipe) -> int:
    return 0 if recipe.args.overwrite_output_dir else finished_stages(Path(recipe.args.output_dir))


def starting_point(recipe: Recipe, done: int) -> tuple[ModelSource, Objective, StageState]:
    """Return the model after `done` stages, its objective and what it has to keep."""
    folder = stage_folder(Path(recipe.args.output_dir), done)
    name = str(folder.resolve()) if done else recipe.model
    model = ModelSource(name, recipe.args.model_init_kwargs, moved_base=recipe.model if done else None)
    objective = make_objective(model, recipe.args, row_loss=recipe.row_loss)
    if not done:
        return model, objective, StageState()
    state = StageState.load(folder)
    _keep_lengths(recipe, state)
    with located(recipe.args.output_dir):
        _refuse_changes(recipe, done, model, state)
        _apply_settings(recipe, done, objective, state)
    return model, objective, state


def _keep_lengths(recipe: Recipe, state: StageState) -> None:
    """Give every stage the default lengths that the finished ones had, whatever it would choose itself."""
    if state.max_new_tokens in (ANSWER_TOKENS, THOUGHT_TOKENS):
        for args in (recipe.args, *(stage.args for stage in recipe.stages)):
            args.fit_lengths(state.max_new_tokens)
            # Plain numbers count as set.
            args.max_new_tokens, args.max_length = int(args.max_new_tokens), args.max_length and int(args.max_length)


def _refuse_changes(recipe: Recipe, done: int, model: ModelSource, state: StageState) -> None:
    """Refuse an edit that could only have had its effect in a stage that is over."""
    if list(state.readings) != [stage.name for stage in recipe.stages[:done]]:
        raise InputError(
            f"its stages are {', '.join(state.readings)}, and the recipe does not begin with them. List them first, "
            "by name alone if you like, or choose another output_dir."
        )
    known = state.families
    protected = {name for task in state.tasks for name in (task.family, task.name)}
    for stage in recipe.stages[:done]:
        late = [("protect", name) for name in stage.protect if name not in known]
        for key, name in late + [("retire", name) for name in stage.retire if name in protected]:
            raise InputError(f'stage "{stage.name}" finished without "{name}" in its {key}. Move it to a new stage.')
    for name in ("max_new_tokens", "generation_kwargs"):
        # A stage may have a value of its own.
        allowed = [getattr(args, name) or None for args in (recipe.args, recipe.stages[done - 1].args)]
        if (stored := getattr(state, name)) not in allowed:
            raise InputError(f"its stored answers were written with {name}: {stored or 'null'}. Set that.")
    if recipe.lora is not None:
        trained = PeftConfig.from_pretrained(model.name) if model.is_adapter else None
        if any(getattr(trained, key, None) != getattr(recipe.lora, key) for key in ("r", "lora_alpha")):
            raise InputError("its stages were not trained with this lora, and it cannot change now. Remove lora.")


def _apply_settings(recipe: Recipe, done: int, objective: Objective, state: StageState) -> None:
    """Give each stored task the settings that the recipe has for it now, if it still describes the task."""
    described: dict[str, tuple[ProtectedTask, RetentionConfig]] = {}
    for stage in recipe.stages[:done]:
        specs = stage.protect | ({stage.name: stage.target.spec} if stage.target else {})
        described |= {name: (spec, stage.args) for name, spec in specs.items()}
    for task in (task for task in state.tasks if task.family in described):
        stored = task.metric
        with located(f'task "{task.family}"'):
            apply_settings(task, *described[task.family], objective)
            # Only file names are compared, since a metric's script may have moved with the project.
            if stored and task.metric and Path(task.metric).name != Path(stored).name:
                raise InputError(f"its metric was {stored}, and the stage table would mix the two. Set that.")
