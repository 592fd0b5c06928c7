"""How fast a repair moves, how it stays near the tuned weights, and when it ends."""

import math
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from transformers import SchedulerType, TrainerControl, TrainerState, TrainingArguments

from ..callbacks import RunCallback
from ..checkpoint.state import STATE_KEY, read
from ..errors import InputError
from ..finishing.finish import Finish
from ..finishing.share import Pairs
from ..modeling.weights import gather_param, shaped_like
from ..optim.methods.base import Method, TrackingMethod
from ..reference.scores import Reference
from ..report.results import Candidate
from ..run import Run
from ..trainer import RetentionTrainer
from ..training.head import HeadFit

#: An estimate is taken as fresh if its task is probed once in this many steps.
FRESH_WITHIN = 3
#: The rate is such that Adam would need this many steps to cover the distance between the old and the tuned weights.
STEPS_TO_UNDO = 30
#: The settings of a repair, where the user gives none. The rate is constant, since the run may end at any step.
DEFAULTS = {"max_steps": 300, "lr_scheduler_type": SchedulerType.CONSTANT_WITH_WARMUP, "warmup_steps": 3}
#: The settings for a model that writes. It soon uses up its protected prompts, and a falling rate then settles it.
WRITER_DEFAULTS = {"max_steps": 100, "lr_scheduler_type": SchedulerType.LINEAR}
#: The validation rows are read after the first step, which has a rate of 0, and then after this many at a time. A
#: reading that needs a fit of the head costs more, and is rarer.
CHECK_INTERVAL, FIT_INTERVAL = 10, 30
#: The share of the way that the weights are pulled at first. It halves in `PULL_HALF_LIFE` steps, so that the
#: gradients have the last word.
PULL, PULL_HALF_LIFE = 0.06, 20
#: Where a checkpoint records what `Pace` has seen.
PROGRESS_KEY = "repair"


@torch.no_grad()
def learning_rate(pairs: Pairs) -> float:
    """Return a rate that suits how far the weights have moved from their old values."""
    if not pairs:
        raise InputError("the tuned weights cannot be matched with the old ones, to choose a rate. Set learning_rate.")
    squares = sum((gather_param(weight).cpu().float() - old).square().sum().item() for weight, old in pairs)
    return math.sqrt(squares / sum(weight.numel() for weight, _ in pairs)) / STEPS_TO_UNDO


class Pace(RunCallback):
    """Sets a repair's rate, pulls its weights, and ends it once the validation rows hold.

    They have to hold at the first step, which may project the weights; or at two readings in a row, since one
    may be their luck.
    """

    def __init__(self, trainer: RetentionTrainer, chooses_rate: bool) -> None:
        self.trainer, self.chooses_rate = trainer, chooses_rate
        self.has_held, self.held_last_time = False, True
        #: What the finish tried, if a projection has settled the repair.
        self.mended: list[Candidate] = []
        #: Each weight that is pulled, with the value that it is pulled towards.
        self.pulled: Pairs = []

    @property
    def _head(self) -> HeadFit | None:
        return self.trainer._shaping.head if self.trainer._shaping else None

    @property
    def _finish(self) -> Finish:
        assert self.trainer._shaping is not None
        return self.trainer._shaping.finish

    def on_run_begin(self, run: Run, checkpoint: Path | None) -> None:
        if checkpoint:
            saved = read(checkpoint)[PROGRESS_KEY]
            self.has_held, self.held_last_time = saved["has_held"], saved["held_last_time"]
            self.mended = [Candidate(**one) for one in saved.get("mended", ())]
        if self.has_held:
            self.trainer._output.resumed_at = self.trainer._draws().steps  # So that no further step is taken.

    def on_old_model(self, reference: Reference) -> None:
        trainer = self.trainer
        pairs = trainer._old_weights or []
        if self.chooses_rate:
            _set_rate(trainer, learning_rate(pairs))
            trainer._inputs.warnings.say(f"the repair's learning rate is {trainer.args.learning_rate:.1e}.")
        classifier = trainer._objective.classifier
        if trainer._has_target and classifier and classifier.old_class_count < len(classifier.class_names):
            self.pulled = pairs
        elif not trainer._has_target:  # With no rows of the new skill, only staying near the tuned weights keeps it.
            self.pulled = [(one, one.detach().clone()) for one in trainer.model.parameters() if one.requires_grad]

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Keep the pull to the old weights only under a fitted head, since only a fit restores the new classes."""
        self._finish.tried = self.mended
        if head := self._head:
            of_head = set(head.layer.parameters())
            self.pulled = [(weight, old) for weight, old in self.pulled if weight not in of_head]
        elif self.trainer._has_target:
            self.pulled = []

    @torch.no_grad()
    def on_optimizer_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        """Decay each pulled weight towards its value, as AdamW decays it towards 0. The first step changes nothing."""
        for weight, value in self.pulled if state.global_step else ():
            weight.lerp_(shaped_like(weight, value), PULL * 0.5 ** (state.global_step / PULL_HALF_LIFE))

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        interval = FIT_INTERVAL if self._head else CHECK_INTERVAL
        if state.global_step in (1, state.max_steps) or state.global_step % interval == 0:
            holds = self._finish.mend() if state.global_step == 1 else self._holds()
            self.has_held, self.held_last_time = holds and self.held_last_time, holds
        saved = state.stateful_callbacks[STATE_KEY]
        saved[PROGRESS_KEY] = {"has_held": self.has_held, "held_last_time": self.held_last_time}
        saved[PROGRESS_KEY]["mended"] = list(map(asdict, self._finish.tried))
        if self.has_held:
            control.should_training_stop, control.should_save = True, args.save_strategy != "no"

    def _holds(self) -> bool:
        trainer, step = self.trainer, self.trainer._protection.step
        assert step is not None
        if not (head := self._head) and _is_plainly_over(step.method):
            return False  # Reading all the validation rows would only confirm it.
        with head.tried() if head else nullcontext():
            return not trainer._tasks_not_held()


def _set_rate(trainer: RetentionTrainer, rate: float) -> None:
    """Set the peak rate. Under FSDP the optimizer and its schedule are made before the old model is read."""
    trainer.args.learning_rate = rate
    if trainer.optimizer is not None and trainer.lr_scheduler is not None:
        for group in trainer.optimizer.param_groups:
            group["lr"] = group["initial_lr"] = rate
        trainer.lr_scheduler = None
        trainer.callback_handler.lr_scheduler = trainer.create_scheduler(trainer._draws().steps)


def _is_plainly_over(method: Method) -> bool:
    """Whether the tasks' estimates are over their tolerances on average, and are fresh enough to go by."""
    if not isinstance(method, TrackingMethod) or len(method.estimates) > FRESH_WITHIN * method.block_size:
        return False
    return bool((method.estimates / method.width).mean() > 1)
