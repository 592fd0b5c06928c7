"""Retention's side of one trainer: the old model's scores, the protected step, and what checkpoints store of them."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import TrainerState

from ..checkpoint import state
from ..checkpoint.best import over_tolerance
from ..checkpoint.scratch import scratch_for_read_only_cache
from ..modeling.distributed import engine_name
from ..modeling.weights import fingerprint, trainable_parameters_digest
from ..reference.scorer import Scorer
from ..reference.scores import HeldOut, Reference
from ..tasks.inputs import Inputs
from .constraints import Draws
from .logs import constraint_logs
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
        self._old_model: str | None = None
        self._held_out: HeldOut | None = None
        self._stored: dict[str, Any] | None = None

    @property
    def protects(self) -> bool:
        return self.args.method_class.protects and bool(self.inputs.tasks)

    @cached_property
    def _scratch(self) -> Path | None:
        return scratch_for_read_only_cache(self.args) if self.writes_scratch else None

    def reference(self, scorer: Scorer) -> Reference:
        """Return the source of the old model's scores. The old model is `scorer.model` as it was at the first call."""
        self._old_model = self._old_model or fingerprint(scorer.model)
        return Reference(scorer, self.inputs, self._old_model, self._scratch)

    def held_out(self, scorer: Scorer) -> HeldOut:
        self._held_out = self._held_out or self.reference(scorer).held_out()
        return self._held_out

    def prepare(self, scorer: Scorer, checkpoint: Path | None, target: object, draws: Callable[[], Draws]) -> None:
        """Score the old model, and build the protected step. `target` is a digest of the rows to learn."""
        reference = self.reference(scorer)
        settings = state.describe(self.inputs, reference.old_model, trainable_parameters_digest(scorer.model), target)
        progress = state.load(checkpoint, settings) if checkpoint else None
        if settings != self.settings:
            self.settings, self.step = settings, None
        held_out = self.held_out(scorer)
        if self.protects and self.step is None:
            self.step = ProtectedStep(reference, held_out, draws(), progress)

    def backward(self, scorer: Scorer, trainer_state: TrainerState, batch_tokens: int, optimizer: Any) -> None:
        """Add the constraints' gradient, unless an earlier micro-batch of this optimizer step has."""
        # `Trainer` writes this entry of its state into each checkpoint.
        saved, number = trainer_state.stateful_callbacks.get(state.STATE_KEY), trainer_state.global_step
        if saved is not None and saved["step"] == number:
            return
        if (step := self.step) is not None:
            step.scorer.model = scorer.model
            if saved is None or saved is not self._stored:  # `Trainer` has begun afresh, or loaded a checkpoint.
                step.load_state_dict(saved and saved["constraints"])
            step.check_memory(batch_tokens, optimizer)
            step.backward(number, batch_tokens)
        progress, engine = step.state_dict() if step else None, engine_name(scorer.accelerator)
        self._stored = state.pack(number, self.settings, progress, engine, self.inputs.objective.legacy_encoding)
        trainer_state.stateful_callbacks[state.STATE_KEY] = self._stored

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
        return constraint_logs(self.step.method, [constraint.task.name for constraint in self.step.constraints])
