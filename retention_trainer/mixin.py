"""`RetentionMixin`: the wiring between a `Trainer`'s loop and the protected tasks."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_utils import TrainOutput

from .callbacks import run_callbacks
from .checkpoint import state
from .checkpoint.output_dir import OutputDir
from .checkpoint.results import writing
from .checkpoint.resuming import naming_overridden_settings, target_digest
from .config import RetentionConfig
from .errors import InputError, advising_on_memory
from .finishing.finish import validation_strains
from .finishing.shaping import Shaping
from .finishing.share import Pairs, beside_old_weights
from .modeling import distributed
from .modeling.modes import frozen_statistics
from .modeling.placement import place_for_scoring, use_one_device
from .modeling.precision import HALF, train_in_float32
from .modeling.weights import fingerprint, trainable_parameters_digest
from .objectives.adapters import prepare_adapter, warn_of_adapter
from .objectives.registry import hosts_objective
from .reference.host_labels import HostLabels
from .run import Run, RunData
from .saving import SavesAndJudges
from .secrets import without_model_token
from .tasks.modes import drop_new_modes
from .tasks.target import HostTarget
from .tasks.trained import TrainedRows
from .training.constraints import Draws
from .training.divergence import StopOnDivergence
from .training.hosts import batch_tokens, require_trainers_loop
from .training.protection import Protection

_NOTHING_LEFT = (
    "the checkpoint has taken all the steps, so nothing is trained, whatever has changed since. To train afresh, "
    "leave out resume_from_checkpoint."
)
_TRAINS_IN_HALF = (
    "some weights train in half precision, which rounds small steps away. Load them in float32, and set bf16."
)


class RetentionMixin(SavesAndJudges):
    """Adds protected tasks to another `Trainer` subclass, which keeps its own data, loss and arguments.

    Args:
        protected_datasets: What to keep, by name. A value is a `ProtectedTask`, or just its rows.
        benchmarks: What to judge and never train on, by name. A value is rows, `"lm_eval:TASK"`, or a dict with
            either as its `path` and settings such as `metric`.
        retention_kwargs: The settings that `RetentionConfig` adds to `TrainingArguments`.
        row_loss: The protected rows' loss, as for `RetentionTrainer`, if the model has no built-in objective.

    Example:
        >>> class RetentionSFTTrainer(RetentionMixin, SFTTrainer): ...
        >>> trainer = RetentionSFTTrainer(model, train_dataset=rows, protected_datasets={"general": "starter"})
        >>> trainer.train()
        >>> print(trainer.check())
    """

    def __init__(
        self,
        *args: Any,
        protected_datasets: Mapping[str, Any] | None = None,
        benchmarks: Mapping[str, Any] | None = None,
        retention_kwargs: Mapping[str, Any] | None = None,
        row_loss: Callable[..., Any] | None = None,
        run: Run | None = None,
        **kwargs: Any,
    ) -> None:
        require_trainers_loop(type(self), RetentionMixin)
        super().__init__(*args, **kwargs)
        use_one_device(self.model, self.args)
        if run is None:  # `RetentionTrainer` brings its own run, since it reads the data before it loads the model.
            given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
            target = given.get("train_dataset", self.train_dataset)  # A host may take it in `**kwargs`.
            settings = {"objective": hosts_objective(self.model, self.processing_class)} | dict(retention_kwargs or {})
            config, self.args = RetentionConfig.from_host_args(self.args, settings), without_model_token(self.args)
            data = RunData(HostTarget(target), None, protected_datasets, benchmarks)
            run = Run(self.model, config, data, processor=self.processing_class, row_loss=row_loss)
            run.objective.meet_host(self)
            run.adapted(self.model)
        self._run, self._protection, self._while_training = run, Protection(), ExitStack()
        self._host_labels: HostLabels | None = None
        self._old_weights: Pairs | None = None
        self._micro_batches: list[Any] = []
        run.accelerator = self.accelerator
        rows = [run.data.train, run.data.eval, *(run.data.protected or {}).values(), *run.data.benchmarks.values()]
        self._output = OutputDir(self.args, [source.name for source in (run.old, run.new) if source], rows)
        names = {*self._output.models, getattr(self.model, "name_or_path", "")} - {"", None}
        self._earlier_rows = [TrainedRows.find(Path(name)) for name in names]
        self._own_rows: TrainedRows | None = None

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Score the old model, unless that is cached, and train as `Trainer.train` does."""
        if self.train_dataset is None:
            raise InputError("train_dataset: none was given. Pass the rows to learn.")
        with self._output.lock.together(self._output.path), self._while_training, advising_on_memory():
            checkpoint = self._start(resume_from_checkpoint)
            output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
            self._output.has_trained = True
        return output

    def _start(self, resume: str | bool | None) -> Path | None:
        """Do all that comes before `Trainer.train`, and return the checkpoint to resume from, if any."""
        self._saved = self._judged = None
        self._output.models.append(getattr(self.model, "name_or_path", ""))
        checkpoint = self._output.claim(self._run.args, resume, self._inputs.warnings)
        if self._output.has_trained and self.is_deepspeed_enabled:
            raise InputError(
                "DeepSpeed can train a model only once. Make a new trainer, and resume from a checkpoint."
            )
        if checkpoint:
            state.require_engine(checkpoint, distributed.engine_name(self.accelerator))
            if not self._run.reads_like(stored := state.read(checkpoint)):
                self._read_rows_again(stored)
            drop_new_modes(self._inputs.tasks, stored["settings"], self._objective, self._inputs.warnings)
            if stored["settings"]["preconditioner"] == "none":  # The optimizer's state is of steps without one.
                self._run.args.preconditioner = "none"
            self._run.args.finish &= stored["finishes"]
            if self._run.keeps_dtype and not stored["keeps_dtype"]:
                raise InputError(
                    f"{checkpoint}: its run was in float32, and the model is loaded in half precision already. Set "
                    "resume_from_checkpoint in the trainer's args, so that it is known by then."
                )
        for callback in run_callbacks(self):
            callback.on_run_begin(self._run, checkpoint)
        is_sharded = distributed.is_sharded(self.accelerator)
        prepare_adapter(self.model, self._objective, checkpoint, can_grow=self.optimizer is None and not is_sharded)
        warn_of_adapter(self.model, self._objective, self._inputs.warnings)
        if not is_sharded:
            self._prepare_run(checkpoint)
            if self._run.keeps_dtype:  # Only now, so that the old model has had the fingerprint that it loads with.
                train_in_float32(self.model)
            if any(one.requires_grad and one.dtype in HALF for one in self.model.parameters()):
                self._inputs.warnings.say(_TRAINS_IN_HALF)
            self._shape(self.model)
        if checkpoint:
            self._objective.resume(self.model, checkpoint)
        self.accelerator.wait_for_everyone()
        distributed.avoid_reentrant_checkpointing(self.args)
        housekeeping = self._output.housekeeping(checkpoint, self._inputs.warnings)
        for callback in (housekeeping, StopOnDivergence(self.accelerator)):
            self.add_callback(callback)
            self._while_training.callback(self.remove_callback, callback)
        self._while_training.callback(housekeeping.restore_limit)
        return checkpoint

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model as `Trainer` does, with the hashes of the rows that it was trained on."""
        folder, own = Path(output_dir or self.args.output_dir), self._output.path
        if self.args.should_save and (trained := self._trained_rows()):
            # A checkpoint's hashes stand in `output_dir`, since `Trainer` may upload a checkpoint's folder whole.
            is_checkpoint = folder.name.startswith("checkpoint-") and folder.parent.resolve() == own.resolve()
            if is_checkpoint or folder.resolve() == own.resolve():
                with self._output.lock.alone(own), writing(own) as draft:
                    trained.save(draft)
            else:
                folder.mkdir(parents=True, exist_ok=True)
                trained.save(folder)
        super().save_model(output_dir, _internal_call)

    def _trained_rows(self) -> TrainedRows:
        """Return this run's rows, if it has begun to train, and those of the runs that made its first weights."""
        if self._output.has_trained and (self._own_rows is None or self._inputs.target.is_streamed):
            self._own_rows = self._inputs.trained_rows()
        trained = TrainedRows()
        for rows in filter(None, [self._own_rows, *self._earlier_rows]):
            trained.add(rows)
        return trained

    def _read_rows_again(self, stored: Mapping[str, Any]) -> None:
        """Follow a checkpoint that was named only in `train`, after the constructor had read the rows."""
        self._run.read_rows(stored)
        if (target := self._inputs.target).train is not None:
            self.train_dataset, self.eval_dataset = target.train, target.eval

    @cached_property
    def _target_digest(self) -> object:
        """Hash the target. A host's rows are hashed as given, since its encoding of them may change by the day."""
        given = self._run.data.train
        rows = target_digest(given.rows if isinstance(given, HostTarget) else self.train_dataset)
        return [rows, fingerprint(self.model)] if self._run.new else rows  # A repair resumes from one tuned model.

    def _prepare_run(self, checkpoint: Path | None, may_wait: bool = True) -> None:
        """Have the old model score what training needs and, unless they `may_wait`, the held-out rows."""
        run, protection = self._run, self._protection
        place_for_scoring(self.model, self.args, self.accelerator)
        target = self._target_digest if checkpoint or self.args.save_strategy != "no" else None
        with run.reference(self.model) as reference:
            reference.hides_adapter &= may_wait
            trained = trainable_parameters_digest(reference.scorer.model)
            settings = state.describe(run.inputs, reference.old_model, trained, target)
            if checkpoint:
                state.require_settings(checkpoint, settings, run.inputs.warnings, self.train_dataset)
            self._old_weights = beside_old_weights(self.model, reference.scorer.model) if run.new else None
            for callback in run_callbacks(self):
                callback.on_old_model(reference)
            if not (waits := run.can_wait(reference)):
                run.held_out(reference)
            protection.prepare(reference, settings, self._draws(), checkpoint)
            if waits:
                protection.review_replay_rows(reference)
            else:
                protection.review_validation_rows(run.held_out(reference))
            run.evaluator.benchmarks.run_old(reference)
        has_classes = (predictor := run.objective.predictor) and predictor.unlabelled_rows(()) is not None
        if has_classes and run.inputs.target.is_hosts and run.args.uses_kl and not self._host_labels:
            self._host_labels = HostLabels(self._scorer, run.inputs, self.get_train_dataloader())

    def _shape(self, model: Any) -> None:
        """Set up what the method does to `model` besides adding a gradient. Every protected row has a label by now."""
        step, shaping = self._protection.step, self._shaping
        if not (shaping and shaping.model is model and shaping.step is step):
            has_trained = self._output.has_trained and shaping is not None and shaping.model is model
            self._shaping = Shaping(self._run, self._run.scorer(model), step, self._old_weights, has_trained)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)
        if self._shaping and not distributed.is_sharded(self.accelerator):  # `train` replaces the model.
            place_for_scoring(model, self.args, self.accelerator)
            self._shape(model)
        return model

    def _draws(self) -> Draws:
        steps, batch_size = self.args.max_steps, self.get_total_train_batch_size(self.args)
        if steps <= 0:
            steps = self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]
        return self._run.draws(steps, batch_size)

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> tuple:
        # BatchNorm's statistics are frozen: an adapter does not save them, and a constraint cannot hold them. This
        # is the first hook that sees a model from `model_init`.
        if (self._run.args.method_class.protects and self._inputs.tasks) or isinstance(self.model, PeftModel):
            self._while_training.enter_context(frozen_statistics(self.model))
        if distributed.is_sharded(self.accelerator):
            prepared = self._prepare_sharded(max_steps, train_dataloader, resume_from_checkpoint)
        else:
            prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        assert self._shaping is not None
        if self._shaping.finish not in (callbacks := self.callback_handler.callbacks):  # Not for a second batch size.
            self._while_training.enter_context(self._shaping.applied(callbacks))
        return prepared

    def _prepare_sharded(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> tuple:
        # The old model can be scored only once it is sharded: before, it may not fit. No public hook lies
        # between the sharding and the loading of a checkpoint.
        distributed.choose_layers_to_wrap(self.accelerator, self.model)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        self._prepare_run(resume_from_checkpoint and Path(resume_from_checkpoint))
        self._shape(self.model)
        if resume_from_checkpoint:
            self._load_sharded(resume_from_checkpoint)
        return prepared

    def _load_sharded(self, checkpoint: str) -> None:
        if self.is_deepspeed_enabled:
            is_full_model = not isinstance(self.model, PeftModel)
            with naming_overridden_settings(self.optimizer, self._inputs.warnings):
                deepspeed_load_checkpoint(self.deepspeed, checkpoint, load_module_strict=is_full_model)
        else:
            self._load_from_checkpoint(checkpoint, self.model_wrapped)
        self._load_optimizer_and_scheduler(checkpoint)
        self._load_scaler(checkpoint)

    def _load_optimizer_and_scheduler(self, *args: Any, **kwargs: Any) -> None:
        with naming_overridden_settings(self.optimizer, self._inputs.warnings):
            super()._load_optimizer_and_scheduler(*args, **kwargs)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple:
        epochs, *others, steps = super().set_initial_training_values(*args, **kwargs)
        # Resumed from its final checkpoint, `Trainer` would take one step too many. Zero epochs prevent that.
        if self._output.resumed_at < steps:
            return epochs, *others, steps
        self._inputs.warnings.say(_NOTHING_LEFT)
        return 0, *others, steps

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        self._micro_batches, num_items_in_batch = super().get_batch_samples(*args, **kwargs)
        return self._micro_batches, num_items_in_batch

    def training_step(self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """Add the constraints' gradient to the target's, once for each optimizer step."""
        habits = {"finishes": self._run.args.finish, "keeps_dtype": self._run.keeps_dtype}
        self._protection.stamp(self._scorer, self.state, self._run.reading | habits)
        batches = self._micro_batches if self._micro_batches and self._micro_batches[0] is inputs else [inputs]
        step = self._protection.step
        tokens = batch_tokens(inputs, self._inputs) if step else 0
        with step.around_batch(self.model, self.state, batches, tokens, self.optimizer) if step else nullcontext():
            inputs = self._host_labels.filled(inputs) if self._host_labels else inputs
            loss = super().training_step(model, inputs, *args, **kwargs)
        if step and step.gives_up and self.accelerator.sync_gradients:
            self.control.should_training_stop = True
        return loss

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        # `Trainer`'s choice of the best checkpoint overwrites a callback's, so no public hook will do.
        if self.args.metric_for_best_model and (over := self._tasks_not_held()):
            cause = f"over the tolerance at step {self.state.global_step}, so that checkpoint cannot be the best one."
            self._inputs.warnings.warn_about(over, cause)
            return False
        return super()._determine_best_metric(*args, **kwargs)

    def _tasks_not_held(self) -> list[str]:
        found = validation_strains(self._run, self._scorer, step) if (step := self._protection.step) else {}
        return [name for name, strain in found.items() if strain > 1]

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self._protection.logs()
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, dataloader: Any, description: str, *args: Any, **kwargs: Any) -> Any:
        """Once training has begun, add each protected task's change on its validation rows to `evaluate`'s metrics."""
        output = super().evaluation_loop(dataloader, description, *args, **kwargs)
        if description != "Prediction":
            output.metrics.update(self._protection.evaluation_logs(self._scorer))
        return output
