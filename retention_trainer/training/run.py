"""Retention's side of one trainer: the old model's scores, the protected step, and what checkpoints store of them."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..checkpoint import state
from ..checkpoint.best import over_tolerance, read_validation
from ..checkpoint.scratch import scratch_for_read_only_cache
from ..modeling.distributed import engine_name, is_sharded
from ..modeling.weights import fingerprint, trainable_parameters_digest, trains_only_fresh_lora
from ..reference.on_demand import at_hand
from ..reference.review import review_answers, warn_of_memorised_rows
from ..reference.scorer import Scorer
from ..reference.scores import HeldOut, Reference
from ..reference.target_labels import label_target
from ..tasks.inputs import Inputs
from .constraints import Draws
from .logs import constraint_logs, evaluation_logs
from .step import ProtectedStep


class ProtectedRun:
    """One trainer's retention state. Each method takes the current scorer, since `model_init` replaces the model.

    Attributes:
        step: `None` until `prepare` has run, and for a method that protects nothing.
        settings: What a checkpoint has to agree with to be resumed.
    """

    def __init__(self, inputs: Inputs, writes_scratch: bool = True) -> None:
        self.inputs, self.args = inputs, inputs.objective.args
        self.step: ProtectedStep | None = None
        self.settings: dict[str, Any] = {}
        #: Whether scores that a read-only cache lacks may go to a temporary folder.
        self.writes_scratch = writes_scratch
        #: Whether nothing but training changes the model, so that an adapter leaves the old one at hand until the end.
        self.owns_model = False
        self._hides_adapter = False
        self._old_model: str | None = None
        self._held_out: HeldOut | None = None

    @property
    def protects(self) -> bool:
        return self.args.method_class.protects and bool(self.inputs.tasks)

    @cached_property
    def _scratch(self) -> Path | None:
        return scratch_for_read_only_cache(self.args) if self.writes_scratch else None

    def reference(self, scorer: Scorer) -> Reference:
        """Return the source of the old model's scores. The old model is `scorer.model` as it was at the first call."""
        if self._old_model is None:
            self._old_model = fingerprint(scorer.model)
            can_wait = self.owns_model and self.protects and not is_sharded(scorer.accelerator)
            self._hides_adapter = can_wait and bool(scorer.objective.writer) and trains_only_fresh_lora(scorer.model)
        return Reference(scorer, self.inputs, self._old_model, self._scratch, self._hides_adapter)

    def held_out(self, scorer: Scorer) -> HeldOut:
        if self._held_out is None:
            self._held_out = self.reference(scorer).held_out(reviews=not self._hides_adapter)
            self._compare_watch_rows()
        return self._held_out

    def prepare(self, scorer: Scorer, checkpoint: Path | None, target: object, draws: Callable[[], Draws]) -> None:
        """Score the old model, and build the protected step. `target` is a digest of the rows to learn."""
        reference = self.reference(scorer)
        settings = state.describe(self.inputs, reference.old_model, trainable_parameters_digest(scorer.model), target)
        progress = state.load(checkpoint, settings) if checkpoint else None
        if settings != self.settings:
            self.settings, self.step = settings, None
        if not self._hides_adapter:  # Otherwise the held-out rows wait for the verdict.
            self.held_out(scorer)
        if self.protects and self.step is None:
            self.step = ProtectedStep(reference, draws(), progress)
            self._compare_watch_rows()
            if self.args.uses_anchor:
                label_target(reference)
            if self._hides_adapter:
                tasks, scored = self.inputs.tasks, [at_hand(one.replay_rows) for one in self.step.constraints]
                review_answers(tasks, [task.repair for task in tasks], scored, scorer, self.inputs.warnings)

    def _compare_watch_rows(self) -> None:
        if self.step and self._held_out and all(one.plan.validates for one in self.step.constraints):
            watched = [at_hand(constraint.probe_rows) for constraint in self.step.constraints]
            warn_of_memorised_rows(self.inputs.tasks, watched, self._held_out.tasks, self.inputs.warnings)

    def stamp(self, scorer: Scorer, trainer_state: TrainerState) -> None:
        """Record this step and the run's settings in `trainer_state`, which `Trainer` writes into each checkpoint."""
        saved, number = trainer_state.stateful_callbacks.get(state.STATE_KEY, {}), trainer_state.global_step
        if saved.get("step") != number:
            engine, is_legacy = engine_name(scorer.accelerator), self.inputs.objective.legacy_encoding
            packed = state.pack(number, self.settings, saved.get("constraints"), engine, is_legacy)
            trainer_state.stateful_callbacks[state.STATE_KEY] = packed

    def tasks_over_tolerance(self, scorer: Scorer) -> list[str]:
        constraints = self.step.constraints if self.step else []
        return over_tolerance([(one.task, one.probe_rows) for one in constraints], scorer) if constraints else []

    def judge_checkpoint(self, scorer: Scorer, trainer_state: TrainerState) -> list[str]:
        """Return the tasks over their tolerance, and record in the checkpoint's state whether there are any."""
        over = self.tasks_over_tolerance(scorer)
        if self.step is not None:
            trainer_state.stateful_callbacks[state.STATE_KEY]["holds"] = not over
        return over

    def task_states(self) -> list[dict[str, float]]:
        """Return what each task carries over to the next stage."""
        return self.step.method.task_states() if self.step else [{} for _ in self.inputs.tasks]

    def logs(self) -> dict[str, Any]:
        if self.step is None:
            return {}
        return constraint_logs(self.step.method, self.inputs.tasks)

    def evaluation_logs(self, scorer: Scorer) -> dict[str, float]:
        if self.step is None:
            return {}
        watched = [(one.task, one.probe_rows) for one in self.step.constraints]
        return evaluation_logs(self.inputs.tasks, read_validation(watched, scorer))
