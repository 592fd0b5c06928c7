"""The end of a run, for any trainer: saving the model, judging it as it is saved, and pushing it."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from accelerate.utils import broadcast_object_list, gather_object

from .checkpoint import hub
from .checkpoint.output_dir import OutputDir
from .checkpoint.results import add_to_card
from .errors import InputError
from .evaluation.diagnostics import diagnose
from .evaluation.evaluate import never_kept
from .evaluation.report import Report
from .finishing.shaping import Shaping
from .modeling import distributed
from .modeling.adapter_base import save_base
from .modeling.loading import ModelSource
from .modeling.placement import place_for_scoring
from .modeling.reloading import NotReloadable, reloading_kwargs, require_reloadable
from .modeling.weights import fingerprint
from .objectives.base import Objective
from .reference.scorer import Scorer
from .report.results import REPORT_NAME
from .run import Run
from .tasks.inputs import Inputs
from .training.protection import Protection

if TYPE_CHECKING:
    from transformers import Trainer as _Host
else:
    _Host = object


class SavesAndJudges(_Host):
    """The half of `RetentionMixin` that writes to `output_dir`."""

    args: Any
    _run: Run
    _protection: Protection
    _output: OutputDir
    #: Holds the clean-ups that run when `train` ends.
    _while_training: ExitStack
    _shaping: Shaping | None = None
    #: The fingerprints of the weights that are saved in `output_dir`, and of those that its report is about.
    _saved: str | None = None
    _judged: str | None = None

    @property
    def _inputs(self) -> Inputs:
        return self._run.inputs

    @property
    def _objective(self) -> Objective:
        return self._run.objective

    @property
    def _scorer(self) -> Scorer:
        return self._run.scorer(self.model)

    def check(self) -> Report:
        """Judge the model as it is saved, against the old one, on held-out rows. Call it on every process.

        After `train`, the report is also written to `output_dir`: as JSON, as a page and into the model card.
        """
        self._output.write_report(report := self._report())
        return report

    def _report(self) -> Report:
        run, step = self._run, self._protection.step
        if distributed.is_sharded(self.accelerator) and not self._protection.settings:
            raise InputError("FSDP and DeepSpeed shard the model when it trains. Call train before check.")
        place_for_scoring(self.model, self.args, self.accelerator)
        self._protection.review_validation_rows(held_out := run.old_results(self.model, self._output.has_trained))
        diagnostics = (
            diagnose(step, self.model, self.get_train_dataloader()) if step and run.args.diagnostics else None
        )
        weights = fingerprint(self.model)
        try:
            with self._as_saved(weights) as saved:
                report = run.judge(saved, self.model, step, diagnostics)
        except InputError as error:
            report = replace(run.evaluator.report(self._scorer, held_out, step, diagnostics), loaded=run.notes())
            report = run.described(report, None, self.model)
            if isinstance(error, NotReloadable):
                report.loaded.append(f"The model was judged in memory, and not as it is saved: {error}.")
            else:
                report = never_kept(report, error)
        self._judged = weights
        return replace(report, finish=self._shaping.finish.tried) if self._shaping else report

    @contextmanager
    def _as_saved(self, weights: str) -> Iterator[ModelSource]:
        """Yield the model as it is saved: in `output_dir` if that has these `weights`, or else in a scratch folder."""
        require_reloadable(self.model, self.accelerator)
        with ExitStack() as stack:
            folder = [self.args.output_dir]
            if weights != self._saved or not all(gather_object([self._output.holds_a_model])):
                beside = self._output.path if self._output.has_trained and self._output.path.is_dir() else None
                if self.is_world_process_zero():
                    folder = [stack.enter_context(tempfile.TemporaryDirectory(prefix="_retention_", dir=beside))]
                self.save_model(broadcast_object_list(folder)[0], _internal_call=True)
                self.accelerator.wait_for_everyone()
            if not all(gather_object([any(Path(folder[0]).glob("*config.json"))])):
                raise NotReloadable("some of the machines cannot read the folder that it is saved in")
            kwargs = reloading_kwargs(self.model, self._run.old, self._run.args.model_init_kwargs)
            yield ModelSource(str(Path(folder[0]).absolute()), kwargs)
            self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        is_checkpoint = self.control.should_save and folder.name == f"checkpoint-{self.state.global_step}"
        with self._output.saving(folder, is_checkpoint) as draft:
            if self.args.should_save:
                draft.mkdir(parents=True, exist_ok=True)
                self._objective.save(self.model, draft)
                save_base(self.model, draft)
            with nullcontext() if is_checkpoint else distributed.saving_full_state_dict(self.accelerator):
                super().save_model(str(draft), _internal_call=True)
            if self.args.should_save and not is_checkpoint:
                self._objective.finish_saving(self.model, draft)
        if folder.resolve() == self._output.path.resolve():
            self._saved = fingerprint(self.model)
            self._judged = self._judged if self._judged == self._saved else None
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub("Model save")

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        is_last = self.control.should_training_stop and not distributed.is_sharded(self.accelerator)
        if not (is_last and self.args.should_save):
            return super()._save_optimizer_and_scheduler(output_dir)
        with self._output.saving_last_optimizer(Path(output_dir), self.state, self._inputs.warnings) as draft:
            super()._save_optimizer_and_scheduler(str(draft))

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
        if self._output.has_trained and self._judged is None:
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
        """Write the card as `Trainer` does, unless the user wrote or edited it, and then only add the report."""
        if self.args.should_save:
            with self._output.lock.alone(folder := self._output.path):
                self._output.write_card(partial(super().create_model_card, *args, **kwargs), self._inputs.warnings)
                if (folder / REPORT_NAME).exists():
                    add_to_card(Report.load(folder / REPORT_NAME), folder)
