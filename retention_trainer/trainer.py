"""`RetentionTrainer`: the wiring between `Trainer` and the target. `RetentionMixin` brings the protected tasks."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftConfig
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments

from .config import RetentionConfig, unused_settings
from .data.sources import Source
from .errors import InputError
from .evaluation.report import Report
from .mixin import RetentionMixin
from .modeling.distributed import require_second_model
from .modeling.loading import ModelSource
from .modeling.modes import replaced
from .modeling.names import for_any_model
from .modeling.placement import place_for_scoring
from .objectives.adapters import add_adapter
from .objectives.rows import IGNORED
from .report.results import BeforeRepair
from .run import Run, RunData
from .secrets import mark_secrets
from .tasks.target_dataset import collate_unlabelled, unlabelled_records
from .training.chunked_loss import ChunkedHeadLoss
from .training.no_target import NO_TARGET, first_row, placeholder_rows
from .training.optimizers import optimizer_arguments
from .training.packed_rows import model_inputs, require_separate_rows


class RetentionTrainer(RetentionMixin, Trainer):
    """A `Trainer` that minimises the target's loss subject to `L_k(w) <= L_k(w_old)` for each protected task.

    `w_old` is `ref_model`, or else the model as it is when `train` or `check` is first called. All data is read and
    checked before a model given by name is loaded. Arguments not listed here are `Trainer`'s.

    Args:
        model: A model, or the hub id or folder of one or of an adapter.
        args: A `RetentionConfig`. Other `TrainingArguments`, such as TRL's `SFTConfig`, get the default retention
            settings, and a warning names any of their own that have no effect here.
        train_dataset: The target: a dataset, a `DataFrame`, a list of dicts, a file or a hub id, raw or encoded.
        eval_dataset: Held-out rows of the target, in any of those forms.
        protected_datasets: What to keep, by name. A value is a `ProtectedTask`, or just its rows.
        benchmarks: What to judge and never train on, by name. A value is rows, `"lm_eval:TASK"`, or a dict with
            either as its `path` and settings such as `metric`.
        ref_model: The hub id or folder of the old model, if `model` names one that was fine-tuned from it. The report
            then shows both. `train_dataset` may be left out. `repair` also chooses the rate, and when to stop.
        peft_config: If given, the model gets this adapter and nothing else is trained, but for a classifier's head.
        row_loss: For a model with no built-in objective: `row_loss(model, rows, processing_class)` returns a loss
            for each row, or that and each row's logits. `rows` is a list of dicts, or what `data_collator` makes.

    Example:
        >>> trainer = RetentionTrainer(
        ...     model="HuggingFaceTB/SmolLM2-135M-Instruct",
        ...     args=RetentionConfig(output_dir="runs/bash", learning_rate=1e-3),
        ...     train_dataset="data/bash.jsonl",
        ...     protected_datasets={"general": "starter"},
        ...     peft_config=LoraConfig(r=16, target_modules="all-linear"),
        ... )
        >>> trainer.train()
        >>> trainer.save_model()
        >>> trainer.check().verdict
    """

    def __init__(
        self,
        model: Any = None,
        args: TrainingArguments | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        protected_datasets: Mapping[str, Any] | None = None,
        benchmarks: Mapping[str, Any] | None = None,
        ref_model: str | os.PathLike[str] | None = None,
        peft_config: PeftConfig | None = None,
        row_loss: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        given, args = args, RetentionConfig.from_arguments(args)
        mark_secrets(args)
        if model is None and (processing_class is None or peft_config is not None):
            raise InputError(
                "model: none was given. With model_init, pass processing_class and add the adapter there."
            )
        kwargs |= optimizer_arguments(args, kwargs)
        old, new = (model, None) if ref_model is None else _old_and_new(ref_model, model, args)
        run = Run(
            old,
            args,
            RunData(train_dataset, eval_dataset, protected_datasets, benchmarks),
            new=new,
            processor=processing_class,
            collator=data_collator,
            row_loss=row_loss,
            peft_config=peft_config,
        )
        objective, target = run.objective, run.inputs.target
        if unused := unused_settings(given):
            run.inputs.warnings.warn(
                f"RetentionTrainer does not use these settings of {type(given).__name__}: {', '.join(unused)}. "
                "Remove them, or keep their own trainer and add RetentionMixin to it."
            )
        for note in run.notes():
            run.inputs.warnings.say(note)
        if model is not None:
            model = run.adapted(run.new or run.old or model)
        if peft_config is not None:
            model = add_adapter(model, peft_config, objective)
        if "payload" in objective.features and not target.is_users_dataset:
            args.remove_unused_columns = False  # The collator reads a column that the model does not.
        is_streamed = isinstance(target.train, IterableDataset) and not target.is_users_dataset
        if is_streamed and args.world_size > 1 and args.accelerator_config.dispatch_batches is None:
            # Dispatching concatenates batches, which fails if their lengths differ.
            args.accelerator_config.dispatch_batches = False
        data = (objective.collator, target.train, target.eval, objective.processor)
        super().__init__(model, args, *data, run=run, **kwargs)
        self._before: Report | None = None
        self._has_target = target.train is not None or new is None
        if not self._has_target:
            run.inputs.warnings.warn(NO_TARGET)
            self.train_dataset = placeholder_rows(run.inputs.tasks, objective, self.get_total_train_batch_size(args))
            args.remove_unused_columns = False
        if not objective.has_labels:
            self.label_names: list[str] = []  # With `can_return_loss`, this makes evaluation compute a loss.
            self.can_return_loss = True
        if self.args.label_smoothing_factor and (smoother := objective.label_smoother(args.label_smoothing_factor)):
            self.label_smoother = smoother
        # `DataParallel`, compiling and Liger need whole logits. `none` keeps them to match `Trainer` bit for bit.
        chunks_logits = objective.can_chunk_logits and args.method != "none" and args.n_gpu <= 1
        self._chunked_loss = (
            ChunkedHeadLoss() if chunks_logits and not (args.torch_compile or args.use_liger_kernel) else None
        )

    def _prepare_run(self, checkpoint: Path | None, may_wait: bool = True) -> None:
        run, is_first = self._run, not self._output.has_trained
        place_for_scoring(self.model, self.args, self.accelerator)
        if self.args.packing:
            require_separate_rows(self._scorer)
        super()._prepare_run(checkpoint, may_wait)
        if run.new and is_first:
            old = run.evaluator.still_in_doubt(self._scorer, run.old_results(self.model, has_trained=False))
            self._before = run.evaluator.report(self._scorer, old)
            run.inputs.warnings.say(f"the tuned model's verdict is {self._before.verdict}.")

    def _report(self) -> Report:
        report, steps, rate = super()._report(), self.state.global_step, self.args.learning_rate
        return replace(report, before_repair=BeforeRepair.of(self._before, steps, rate)) if self._before else report

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], Any]:
        batches, num_items_in_batch = super().get_batch_samples(*args, **kwargs)
        self._objective.prepare_step(batches)
        return batches, num_items_in_batch

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """Return the target's loss as `Trainer` does, scaled so that accumulation never changes its weight."""
        if not self._has_target and model.training:
            # DDP averages the protected gradient only in a backward pass through its wrapper, so one row is run.
            return 0 * self._target_loss(model, first_row(inputs), return_outputs, num_items_in_batch)
        return self._target_loss(model, inputs, return_outputs, num_items_in_batch)

    def _target_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool, num_items_in_batch: Any) -> Any:
        if self.args.packing and "position_ids" in inputs:
            inputs = model_inputs(self.model, inputs)
        by_user = self._objective.has_labels and (self.compute_loss_func or self.label_smoother)
        if by_user:
            inputs = self._objective.for_outside_loss(self.model, inputs)
        elif self._chunked_loss is not None and not return_outputs:
            if (loss := self._chunked_loss.loss_in_chunks(self.model, model, inputs)) is not None:
                return self._share_of_step(loss, inputs["labels"][:, 1:], num_items_in_batch)
            with self._chunked_loss(self.model, inputs) as at_labels:
                return super().compute_loss(model, at_labels, return_outputs, num_items_in_batch)
        if self._objective.model_scales_loss or by_user:
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        loss, outputs = self._objective.target_loss(model, inputs)
        loss = self._share_of_step(loss, inputs.get("labels"), num_items_in_batch)
        return (loss, outputs) if return_outputs else loss

    def _share_of_step(self, mean: Any, labels: Any, num_items_in_batch: Any) -> Any:
        """Scale a micro-batch's mean loss by its share of `num_items_in_batch`, as `Trainer` expects."""
        mean = mean.to(self.args.device)  # A `device_map` may have put the head on another.
        if num_items_in_batch is None:
            return mean
        processes = self.accelerator.num_processes if self.args.average_tokens_across_devices else 1
        return mean * (labels != IGNORED).sum() * processes / num_items_in_batch

    def get_eval_dataloader(self, eval_dataset: Any = None) -> DataLoader:
        # A string names one of several eval datasets.
        if eval_dataset is not self.eval_dataset and not isinstance(eval_dataset, str):
            eval_dataset = self._inputs.target.dataset(eval_dataset, "eval_dataset")
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> DataLoader:
        source = test_dataset if isinstance(test_dataset, Source) else Source(test_dataset, "test_dataset")
        if (records := unlabelled_records(source, self._objective)) is None:
            return super().get_test_dataloader(self._inputs.target.dataset(source, source.label))
        with replaced(self, "data_collator", partial(collate_unlabelled, self._objective)):
            return super().get_test_dataloader(records)


def _old_and_new(ref_model: Any, model: Any, args: RetentionConfig) -> tuple[ModelSource, ModelSource]:
    require_second_model(args, "repair")
    if not all(isinstance(one, str | os.PathLike) for one in (ref_model, model)):
        raise InputError("ref_model: the two models take turns on the device. Give both by hub id or folder.")
    old = ModelSource(str(ref_model), args.model_init_kwargs)
    return old, ModelSource(str(model), for_any_model(args.model_init_kwargs), old.base)
