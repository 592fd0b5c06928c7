"""A trainer that starts from a fine-tuned model, under constraints that the model before it sets."""

import gc
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import TrainingArguments
from transformers.trainer_utils import TrainOutput

from ..checkpoint import state
from ..checkpoint.best import over_tolerance
from ..evaluation.report import Report
from ..modeling.loading import ModelSource
from ..modeling.weights import fingerprint, keep_trainable
from ..objectives.base import Objective
from ..objectives.registry import make_objective
from ..optim.methods.base import Method, TrackingMethod
from ..reference.scorer import Scorer
from ..report.results import BeforeRepair
from ..tasks.inputs import Inputs
from ..trainer import RetentionTrainer
from ..training.constraints import Draws
from . import pace
from .head import HeadFit
from .processor import TunedProcessor
from .target import placeholder_rows

#: The watch rows have to be within this share of each tolerance, so that the verdict's bounds can be within all of it.
MARGIN = 0.5
#: An estimate is taken as fresh if its task is probed once in this many steps.
FRESH_WITHIN = 3
_NO_TARGET = (
    "there are no rows of the new skill, so what it lost in the repair cannot be measured. Give them as train."
)


class RepairTrainer(RetentionTrainer):
    """Takes the old model as `model`, and trains `tuned`. It chooses the rate and length, unless `given`."""

    def __init__(self, tuned: ModelSource, given: Collection[str], **arguments: Any) -> None:
        self._tuned, args = tuned, arguments["args"]
        self._chooses_rate = "learning_rate" not in given
        _set_defaults(args, pace.DEFAULTS, given)
        old = arguments["model"] = ModelSource(arguments["model"], args.model_init_kwargs)
        self._processor = TunedProcessor(tuned, make_objective(old, args, row_loss=arguments["row_loss"]), old.name)
        super().__init__(**arguments, processing_class=self._processor.own)
        if self._objective.writer:
            _set_defaults(args, pace.WRITER_DEFAULTS, given)
        self._output.models.append(tuned.name)
        self._has_target = self.train_dataset is not None
        if not self._has_target:
            self._inputs.warnings.warn(_NO_TARGET)
            rows = self.get_total_train_batch_size(args) * pace.CHECK_INTERVAL
            self.train_dataset = placeholder_rows(self._inputs.tasks, self._objective, rows)
            args.remove_unused_columns = False
            trained = (weight for weight in self.model.parameters() if weight.requires_grad)
            self.add_callback(pace.Pull([(weight, weight.detach().clone()) for weight in trained]))
        self._head = (
            HeadFit.of(self._scorer, self._inputs) if self._has_target and args.method_class.fits_head else None
        )
        self._stop = pace.StopWhenHeld(self._holds, pace.FIT_INTERVAL if self._head else pace.CHECK_INTERVAL)
        self.add_callback(self._stop)

    def _model_to_train(self, model: Any, objective: Objective) -> ModelSource:
        self._old = model
        objective.compare_with(self._tuned, model.name)
        return self._tuned

    def _protect(self, read_inputs: Callable[[], Inputs]) -> None:
        super()._protect(read_inputs)
        self._processor.require_same_rows(self._inputs)

    def _prepare_run(self, checkpoint: Path | None) -> None:
        target = [self._target_digest, fingerprint(self.model)]  # A checkpoint is of one tuned model.
        with self._old_scorer() as scorer:
            self._run.prepare(scorer, checkpoint, target, self._draws)
            self._evaluator.benchmarks.run_old(self._run.reference(scorer))
            self._set_pace(pace.beside_old_weights(self.model, scorer.model))
            assert self._run.step is not None
            self._run.step.scorer.model = self.model  # The step keeps this scorer, and must not keep the old model.
        self._before = self._evaluator.report(self._scorer, self._run.held_out(self._scorer))
        if checkpoint:
            self._stop.load_state_dict(state.read(checkpoint)[pace.PROGRESS_KEY])
        if self._stop.has_held:
            self._output.resumed_at = self._draws().steps  # So that no further step is taken.
        self._inputs.warnings.say(
            f"the tuned model's verdict is {self._before.verdict}. The rate is {self.args.learning_rate:.1e}."
        )

    def _draws(self) -> Draws:
        return replace(super()._draws(), starts_from_old_model=False)

    def _set_pace(self, pairs: pace.Pairs) -> None:
        if self._chooses_rate:
            self.args.learning_rate = pace.learning_rate(pairs)
        if self._head:  # The head's fit wins back what the new classes lose by this.
            of_head = set(self._head.layer.parameters())
            self.add_callback(pace.Pull([(weight, old) for weight, old in pairs if weight not in of_head]))

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        output = super().train(*args, **kwargs)
        if self._head and self.state.global_step > 1:
            self._head.apply()
        return output

    @contextmanager
    def _old_scorer(self) -> Iterator[Scorer]:
        """Give the old model the device, while the tuned one waits on the host."""
        is_movable = not hasattr(self.model, "hf_device_map")
        if is_movable:
            self.model.to("cpu")
        old = self._objective.load(self._old)
        self._objective.adapt(old)
        keep_trainable(old)
        yield Scorer(old.to(self.args.device) if is_movable else old, self._objective, self.accelerator)
        del old
        gc.collect()
        if is_movable:
            self.model.to(self.args.device)

    def _holds(self) -> bool:
        assert self._run.step is not None
        method, constraints = self._run.step.method, self._run.step.constraints
        head = self._head if self.state.global_step > 1 else None
        if not head and _is_plainly_over(method):
            return False  # Reading all the watch rows would only confirm it.
        watched = [(one.task, one.probe_rows) for one in constraints]
        with head.tried() if head else nullcontext():
            return not over_tolerance(watched, self._scorer, MARGIN, counts_flips=True)

    def compute_loss(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if self._has_target or not model.training:
            return super().compute_loss(model, inputs, *args, **kwargs)
        # DDP averages the protected gradient only in a backward pass through its wrapper, so one row is still run.
        return 0 * super().compute_loss(model, _first_row(inputs), *args, **kwargs)

    def _report(self) -> Report:
        if not self._stop.held_last_time:
            self._inputs.warnings.warn(
                f"the watch rows did not show every task held after {self.state.global_step} steps. Raise max_steps, "
                "or the tolerance."
            )
        before = BeforeRepair.of(self._before, self.state.global_step, self.args.learning_rate)
        return replace(super()._report(), before_repair=before, loaded=[*self._old.notes, *self._tuned.notes])


def _set_defaults(args: TrainingArguments, defaults: Mapping[str, Any], given: Collection[str]) -> None:
    for name, value in defaults.items():
        if name not in given and not (name == "max_steps" and "num_train_epochs" in given):
            setattr(args, name, value)


def _is_plainly_over(method: Method) -> bool:
    """Among many tasks, each is probed so seldom that its estimate may be long out of date."""
    if not isinstance(method, TrackingMethod) or len(method.estimates) > FRESH_WITHIN * method.block_size:
        return False
    return bool((method.estimates / method.width).mean() > 1)


def _first_row(batch: dict[str, Any]) -> dict[str, Any]:
    """Return the batch's first row, or all of it if some input is not laid out by row."""
    sizes = {len(value) if isinstance(value, Tensor) and value.dim() else None for value in batch.values()}
    return {name: value[:1] for name, value in batch.items()} if len(sizes) == 1 and None not in sizes else batch
