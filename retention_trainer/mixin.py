"""`RetentionMixin`: the wiring between a `Trainer`'s loop and the protected tasks."""

import inspect
import shutil
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from copy import copy
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from peft import PeftModel
from torch import Tensor
from transformers.integrations.deepspeed import deepspeed_load_checkpoint
from transformers.trainer_utils import TrainOutput

from .checkpoint import hub, state
from .checkpoint.best import advice_on_earlier_checkpoint
from .checkpoint.encoding import is_legacy_checkpoint, resumes_legacy_run
from .checkpoint.output_dir import OutputDir
from .checkpoint.results import add_to_card
from .checkpoint.resuming import naming_overridden_settings, target_digest
from .config import RetentionConfig, benchmark_settings
from .errors import InputError, is_out_of_space
from .evaluation.diagnostics import diagnose
from .evaluation.evaluate import Evaluator
from .evaluation.report import Report
from .modeling import distributed
from .modeling.adapter_base import save_base
from .modeling.modes import frozen_statistics
from .modeling.weights import fingerprint, keep_trainable
from .objectives.adapters import prepare_adapter, warn_of_adapter
from .objectives.registry import hosts_objective, make_objective
from .reference.scorer import Scorer
from .report.results import REPORT_NAME
from .secrets import map_secrets, mark_secrets
from .tasks.inputs import Inputs
from .tasks.target import HostTarget
from .training.constraints import Draws
from .training.divergence import StopOnDivergence
from .training.engine_support import check_engine
from .training.hosts import batch_tokens, require_trainers_loop
from .training.run import ProtectedRun

if TYPE_CHECKING:
    from transformers import Trainer as _Host
else:
    _Host = object

_NOTHING_LEFT = (
    "the checkpoint has taken all the steps, so nothing is trained, whatever has changed since. To train afresh, "
    "leave out resume_from_checkpoint."
)


class RetentionMixin(_Host):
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

    #: The fingerprint of the weights that the report in `output_dir` is of.
    _judged: str | None = None

    def __init__(
        self,
        *args: Any,
        protected_datasets: Mapping[str, Any] | None = None,
        benchmarks: Mapping[str, Any] | None = None,
        retention_kwargs: Mapping[str, Any] | None = None,
        row_loss: Callable[..., Any] | None = None,
        **kwargs: Any,
    ) -> None:
        require_trainers_loop(type(self), RetentionMixin)
        super().__init__(*args, **kwargs)
        target = inspect.signature(super().__init__).bind(*args, **kwargs).arguments.get("train_dataset")
        settings = {"objective": hosts_objective(self.model, self.processing_class)} | dict(retention_kwargs or {})
        config = RetentionConfig.from_host_args(self.args, settings)
        mark_secrets(self.args)
        if (shown := map_secrets(kwargs := getattr(self.args, "model_init_kwargs", None), lambda _: None)) != kwargs:
            self.args = copy(self.args)  # The model is loaded, and the host's `to_dict` would give loggers the token.
            self.args.model_init_kwargs = shown
        objective = make_objective(
            self.model, config, self.processing_class, row_loss=row_loss, legacy_encoding=resumes_legacy_run(config)
        )
        check_engine(config, objective, self.model)
        self._benchmarks = benchmark_settings(benchmarks)
        self._protect(partial(Inputs, HostTarget(target), None, protected_datasets, objective))
        self._output = OutputDir(self.args, [], [*(protected_datasets or {}).values(), *self._benchmarks.values()])
        objective.meet_host(self)
        objective.adapt(self.model)
        keep_trainable(self.model)

    def _protect(self, read_inputs: Callable[[], Inputs]) -> None:
        self._read_inputs, self._inputs = read_inputs, read_inputs()
        self._objective, self._config = self._inputs.objective, self._inputs.objective.args
        self._evaluator, self._run = Evaluator(self._inputs, self._benchmarks), ProtectedRun(self._inputs)

    @cached_property
    def _while_training(self) -> ExitStack:
        """Holds the clean-ups that run when `train` ends."""
        return ExitStack()

    @property
    def _scorer(self) -> Scorer:
        return Scorer(self.model, self._objective, self.accelerator)

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Score the old model, unless that is cached, and train as `Trainer.train` does."""
        if self.train_dataset is None:
            raise InputError("train_dataset: none was given. Pass the rows to learn.")
        with self._output.lock.together(self._output.path), self._while_training:
            checkpoint = self._start(resume_from_checkpoint)
            output = super().train(checkpoint and str(checkpoint), *args, **kwargs)
            self._output.has_trained = True
        if self._run.step and (advice := advice_on_earlier_checkpoint(self._output.path, self.accelerator)):
            self._inputs.warnings.warn_about(self._run.tasks_over_tolerance(self._scorer), advice)
        return output

    def _start(self, resume: str | bool | None) -> Path | None:
        """Do all that comes before `Trainer.train`, and return the checkpoint to resume from, if any."""
        self._judged = None
        self._output.models.append(getattr(self.model, "name_or_path", ""))
        checkpoint = self._output.claim(self._config, resume, self._inputs.warnings)
        if self._output.has_trained and self.is_deepspeed_enabled:
            raise InputError(
                "DeepSpeed can train a model only once. Make a new trainer, and resume from a checkpoint."
            )
        if checkpoint:
            state.require_engine(checkpoint, distributed.engine_name(self.accelerator))
            if is_legacy_checkpoint(checkpoint) and not self._objective.legacy_encoding:
                self._use_legacy_encoding()
        is_sharded = distributed.is_sharded(self.accelerator)
        prepare_adapter(self.model, self._objective, checkpoint, can_grow=self.optimizer is None and not is_sharded)
        warn_of_adapter(self.model, self._objective, self._inputs.warnings)
        if not is_sharded:
            self._prepare_run(checkpoint)
        if checkpoint:
            self._objective.resume(self.model, checkpoint)
        self.accelerator.wait_for_everyone()
        distributed.avoid_reentrant_checkpointing(self.args)
        self.add_callback(housekeeping := self._output.housekeeping(checkpoint, self._inputs.warnings))
        self._while_training.callback(self.remove_callback, housekeeping)
        self._while_training.callback(housekeeping.restore_limit)
        self.add_callback(guard := StopOnDivergence(self.accelerator))
        self._while_training.callback(self.remove_callback, guard)
        return checkpoint

    def _use_legacy_encoding(self) -> None:
        """Encode the rows again by version 1 of the rules, for a checkpoint that was named only in `train`."""
        self._objective.legacy_encoding = True
        self._protect(self._read_inputs)
        if (target := self._inputs.target).train is not None:
            self.train_dataset, self.eval_dataset = target.train, target.eval

    @cached_property
    def _target_digest(self) -> object:
        return target_digest(self.train_dataset)

    def _prepare_run(self, checkpoint: Path | None) -> None:
        distributed.place_for_scoring(self.model, self.args, self.accelerator)
        target = self._target_digest if checkpoint or self.args.save_strategy != "no" else None
        self._run.prepare(self._scorer, checkpoint, target, self._draws)
        self._evaluator.benchmarks.run_old(self._run.reference(self._scorer))

    def _draws(self) -> Draws:
        steps = self.args.max_steps
        if steps <= 0:
            steps = self.set_initial_training_values(self.args, self.get_train_dataloader())[-1]
        return Draws(self._config, len(self._inputs.tasks), steps, self.get_total_train_batch_size(self.args))

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> tuple:
        # BatchNorm's statistics are frozen: an adapter does not save them, and a constraint cannot hold them. This
        # is the first hook that sees a model from `model_init`.
        if self._run.protects or isinstance(self.model, PeftModel):
            self._while_training.enter_context(frozen_statistics(self.model))
        if not distributed.is_sharded(self.accelerator):
            return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        # The old model can be scored only once it is sharded: before, it may not fit. No public hook lies
        # between the sharding and the loading of a checkpoint.
        distributed.choose_layers_to_wrap(self.accelerator, self.model)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, None)
        self._prepare_run(resume_from_checkpoint and Path(resume_from_checkpoint))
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

    def training_step(self, model: torch.nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Tensor:
        """Add the constraints' gradient once for each optimizer step, before the target's first micro-batch."""
        self._run.stamp(self._scorer, self.state)
        if step := self._run.step:
            step.before_batch(self.model, self.state, batch_tokens(inputs, self._inputs), self.optimizer)
            if step.gives_up and self.accelerator.sync_gradients:
                self.control.should_training_stop = True
        return super().training_step(model, inputs, *args, **kwargs)

    def _determine_best_metric(self, *args: Any, **kwargs: Any) -> bool:
        # `Trainer`'s choice of the best checkpoint overwrites a callback's, so no public hook will do.
        if self.args.metric_for_best_model and (over := self._run.judge_checkpoint(self._scorer, self.state)):
            cause = f"over the tolerance at step {self.state.global_step}, so that checkpoint cannot be the best one."
            self._inputs.warnings.warn_about(over, cause)
            return False
        return super()._determine_best_metric(*args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        is_checkpoint = self.control.should_save and folder.name == f"checkpoint-{self.state.global_step}"
        # The last checkpoint is not judged: the run may be about to be killed, and those weights get the verdict.
        is_earlier = is_checkpoint and not self.control.should_training_stop
        if is_earlier and "holds" not in self.state.stateful_callbacks[state.STATE_KEY]:
            self._run.judge_checkpoint(self._scorer, self.state)
        with self._output.saving(folder, is_checkpoint) as draft:
            if self.args.should_save:
                draft.mkdir(parents=True, exist_ok=True)
                self._objective.save(self.model, draft)
                save_base(self.model, draft)
            with nullcontext() if is_checkpoint else distributed.saving_full_state_dict(self.accelerator):
                super().save_model(str(draft), _internal_call=True)
            if self.args.should_save and not is_checkpoint:
                self._objective.finish_saving(self.model, draft)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        try:
            super()._save_optimizer_and_scheduler(output_dir)
        except (OSError, RuntimeError) as error:
            is_last = self.control.should_training_stop and not distributed.is_sharded(self.accelerator)
            if not (is_last and is_out_of_space(error)):
                raise
            self._output.drop_optimizer_state(Path(output_dir), self._inputs.warnings)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save the model, judge it unless `check` has, and push it with the verdict in its card.

        The arguments are `Trainer`'s. No row is pushed, so the report's own files stay in `output_dir`.
        """
        self.save_model(_internal_call=True)
        if self._output.has_trained and self._judged != fingerprint(self.model):
            self.check()
        return self._upload(commit_message, blocking, token, revision, private, **kwargs)

    def _upload(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> Any:
        """Push `output_dir` as it is. This is no collective, so the other processes need not wait for it."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if not self.is_world_process_zero():
            return None
        token = token or self.args.hub_token
        if self.hub_model_id is None:
            self.init_hf_repo(token, **({} if private is None else {"private": private}))
        tags = [tags] if isinstance(tags := card.get("tags") or [], str) else tags
        card["tags"] = list(dict.fromkeys([*tags, *(getattr(self.model, "model_tags", None) or ())])) or None
        self.create_model_card(**{"model_name": hub.repo_name(self.args).rpartition("/")[2]} | card)
        self._finish_current_push()
        settings = {"commit_message": commit_message, "token": token, "revision": revision or self.args.hub_revision}
        return hub.upload(
            self._output.path, self.hub_model_id, self._inputs.warnings, run_as_future=not blocking, **settings
        )

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            self._while_training.callback(shutil.rmtree, self._output.path / hub.OUTBOX_NAME, ignore_errors=True)
            with hub.pushing_checkpoint(self.args):
                super()._push_from_checkpoint(checkpoint_folder)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """As in `Trainer`, but a card that the user wrote or edited only gets the report added."""
        if self.args.should_save:
            with self._output.lock.alone(folder := self._output.path):
                self._output.write_card(partial(super().create_model_card, *args, **kwargs), self._inputs.warnings)
                if (folder / REPORT_NAME).exists():
                    add_to_card(Report.load(folder / REPORT_NAME), folder)

    def log(self, logs: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs |= self._run.logs()
        super().log(logs, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """During training, add each protected task's change on its watch rows to the metrics."""
        output = super().evaluation_loop(*args, **kwargs)
        if self.is_in_train:
            output.metrics.update(self._run.evaluation_logs(self._scorer))
        return output

    def check(self) -> Report:
        """Judge the model against the old one on held-out rows. Call it on every process.

        After `train`, the report is also written to `output_dir`: as JSON, as a page and into the model card.
        """
        self._output.write_report(report := self._report())
        self._judged = fingerprint(self.model)
        return report

    def _report(self) -> Report:
        if distributed.is_sharded(self.accelerator) and not self._run.settings:
            raise InputError("FSDP and DeepSpeed shard the model when it trains. Call train before check.")
        distributed.place_for_scoring(self.model, self.args, self.accelerator)
        held_out, step = self._run.held_out(self._scorer), self._run.step
        self._evaluator.benchmarks.run_old(self._run.reference(self._scorer))
        diagnostics = (
            diagnose(step, self.model, self.get_train_dataloader()) if step and self._config.diagnostics else None
        )
        return self._evaluator.report(self._scorer, held_out, step, diagnostics)
