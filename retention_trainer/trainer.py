"""`RetentionTrainer`: the wiring between `Trainer` and the target. `RetentionMixin` brings the protected tasks."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftConfig
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer, TrainingArguments

from .checkpoint.encoding import resumes_legacy_run
from .checkpoint.output_dir import OutputDir
from .config import RetentionConfig, benchmark_settings, unused_settings
from .errors import InputError
from .mixin import RetentionMixin
from .modeling.distributed import place_for_scoring
from .modeling.loading import ModelSource
from .modeling.weights import keep_trainable
from .objectives.adapters import add_adapter, check_adapter
from .objectives.base import Objective
from .objectives.registry import make_objective
from .objectives.rows import IGNORED
from .secrets import mark_secrets
from .tasks.inputs import Inputs
from .training.chunked_loss import ChunkedHeadLoss
from .training.engine_support import check_engine
from .training.optimizers import optimizer_arguments
from .training.packed_rows import model_inputs, require_separate_rows


class RetentionTrainer(RetentionMixin, Trainer):
    """A `Trainer` that minimises the target's loss subject to `L_k(w) <= L_k(w_old)` for each protected task.

    `w_old` is the model as it is when `train` or `check` is first called. All data is read and checked before a model
    given by name is loaded. Arguments not listed here are `Trainer`'s.

    Args:
        model: A model, or the hub id or folder of one or of an adapter.
        args: A `RetentionConfig`. Other `TrainingArguments`, such as TRL's `SFTConfig`, get the default retention
            settings, and a warning names any of their own that have no effect here.
        train_dataset: The target: a dataset, a list of dicts, a file or a hub id, raw or encoded.
        eval_dataset: Held-out rows of the target, in any of those forms.
        protected_datasets: What to keep, by name. A value is a `ProtectedTask`, or just its rows.
        benchmarks: What to judge and never train on, by name. A value is rows, `"lm_eval:TASK"`, or a dict with
            either as its `path` and settings such as `metric`.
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
        peft_config: PeftConfig | None = None,
        row_loss: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        given, args = args, RetentionConfig.from_arguments(args)
        mark_secrets(args)
        if isinstance(model, str | os.PathLike):
            model = ModelSource(str(model), args.model_init_kwargs)
        if model is None and (processing_class is None or peft_config is not None):
            raise InputError(
                "model: none was given. With model_init, pass processing_class and add the adapter there."
            )
        objective = make_objective(
            model, args, processing_class, data_collator, row_loss, legacy_encoding=resumes_legacy_run(args)
        )
        model = self._model_to_train(model, objective)
        check_engine(args, objective, model)
        check_adapter(model, peft_config, objective)
        kwargs |= optimizer_arguments(args, kwargs)
        self._benchmarks = benchmark_settings(benchmarks)
        self._protect(partial(Inputs, train_dataset, eval_dataset, protected_datasets, objective))
        target = self._inputs.target
        if unused := unused_settings(given):
            self._inputs.warnings.warn(
                f"RetentionTrainer does not use these settings of {type(given).__name__}: {', '.join(unused)}. "
                "Remove them, or keep their own trainer and add RetentionMixin to it."
            )

        rows = [train_dataset, eval_dataset, *(protected_datasets or {}).values(), *self._benchmarks.values()]
        self._output = OutputDir(args, [model.name] if isinstance(model, ModelSource) else [], rows)
        if isinstance(model, ModelSource):
            for note in model.notes:
                self._inputs.warnings.say(note)
            model = objective.load(model)
        if model is not None:
            objective.adapt(model)
            keep_trainable(model)
        if peft_config is not None:
            model = add_adapter(model, peft_config, objective)
        if "payload" in objective.features and not target.is_users_dataset:
            args.remove_unused_columns = False  # The collator reads a column that the model does not.
        is_streamed = isinstance(target.train, IterableDataset) and not target.is_users_dataset
        if is_streamed and args.world_size > 1 and args.accelerator_config.dispatch_batches is None:
            # Dispatching concatenates batches, which fails if their lengths differ.
            args.accelerator_config.dispatch_batches = False
        # Skip the mixin's constructor, which is for trainers that prepare their own `train_dataset`.
        data = (objective.collator, target.train, target.eval, objective.processor)
        super(RetentionMixin, self).__init__(model, args, *data, **kwargs)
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

    def _model_to_train(self, model: Any, objective: Objective) -> Any:
        """Return where training starts, given the old model. Only a repair starts elsewhere."""
        return model

    def _prepare_run(self, checkpoint: Path | None) -> None:
        if self.args.packing:
            place_for_scoring(self.model, self.args, self.accelerator)
            require_separate_rows(self._scorer)
        super()._prepare_run(checkpoint)

    def compute_loss(
        self, model: Any, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        """As in `Trainer`, but accumulation never changes the target's weight against the constraints."""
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
        return super().get_test_dataloader(self._inputs.target.dataset(test_dataset, "test_dataset"))
