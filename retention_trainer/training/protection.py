"""`Protection`: a trainer's protected step, and what its checkpoints store of it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..checkpoint import state
from ..modeling.distributed import engine_name
from ..reference.on_demand import at_hand
from ..reference.review import review_answers, warn_of_memorised_rows
from ..reference.scorer import Scorer
from ..reference.scores import HeldOut, Reference
from ..reference.target_labels import label_target
from .constraints import Draws
from .logs import constraint_logs, evaluation_logs
from .step import ProtectedStep


class Protection:
    """Builds a trainer's protected step, and records it in checkpoints.

    Each method takes the current scorer, since `model_init` replaces the model.

    Attributes:
        step: `None` until `prepare` has run, and for a method that protects nothing.
        settings: What a checkpoint has to agree with to be resumed.
    """

    def __init__(self) -> None:
        self.step: ProtectedStep | None = None
        self.settings: dict[str, Any] = {}

    def prepare(self, reference: Reference, settings: dict[str, Any], draws: Draws, checkpoint: Path | None) -> None:
        """Have the old model score the rows that training draws, unless it has under these `settings`."""
        inputs, progress = reference.inputs, state.read(checkpoint)["constraints"] if checkpoint else None
        if settings != self.settings:
            self.settings, self.step = settings, None
        if self.step is None and draws.args.method_class.protects and inputs.tasks:
            self.step = ProtectedStep(reference, draws, progress)
            if draws.args.uses_kl:
                label_target(reference)

    def review_replay_rows(self, reference: Reference) -> None:
        """Warn of what the old model's scores show about the tasks, where the held-out rows have none yet."""
        if self.step:
            tasks, scored = reference.inputs.tasks, [at_hand(one.replay_rows) for one in self.step.constraints]
            review_answers(tasks, [task.replay for task in tasks], scored, reference.scorer, self.step.warnings)

    def review_validation_rows(self, held_out: HeldOut) -> None:
        """Warn of validation rows that the old model seems to have been trained on."""
        if self.step and all(one.plan.validates for one in self.step.constraints):
            tasks, scored = zip(*((one.task, at_hand(one.probe_rows)) for one in self.step.constraints), strict=True)
            warn_of_memorised_rows(list(tasks), scored, held_out.tasks, self.step.warnings)

    def stamp(self, scorer: Scorer, trainer_state: TrainerState, reading: Mapping[str, Any]) -> None:
        """Record this step and the run's settings in `trainer_state`, which `Trainer` writes into each checkpoint."""
        saved, number = trainer_state.stateful_callbacks.get(state.STATE_KEY, {}), trainer_state.global_step
        if saved.get("step") != number:
            engine = engine_name(scorer.accelerator)
            packed = state.pack(number, self.settings, saved.get("constraints"), engine, reading)
            trainer_state.stateful_callbacks[state.STATE_KEY] = packed

    def logs(self) -> dict[str, Any]:
        return constraint_logs(self.step.method, [one.task for one in self.step.constraints]) if self.step else {}

    def evaluation_logs(self, scorer: Scorer) -> dict[str, float]:
        return evaluation_logs(self.step.constraints, scorer) if self.step else {}
