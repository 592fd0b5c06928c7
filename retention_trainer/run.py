"""`Run`: the one set-up behind every command and trainer."""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator
from peft import PeftConfig

from .checkpoint import state
from .checkpoint.scratch import scratch_for_read_only_cache
from .config import ANSWER_TOKENS, THOUGHT_TOKENS, RetentionConfig, Unset, benchmark_settings
from .evaluation.evaluate import Evaluator, never_kept
from .evaluation.provenance import provenance
from .evaluation.report import Report
from .evaluation.shipping import Shipment
from .evaluation.tuned_processor import TunedProcessor
from .migrations import as_first_release
from .modeling.distributed import is_sharded
from .modeling.loading import ModelSource
from .modeling.placement import fits_beside_a_copy, loaded_for_scoring, set_aside
from .modeling.precision import can_keep_dtype, can_train_on_half
from .modeling.weights import fingerprint, keep_trainable, trains_only_fresh_lora
from .objectives.adapters import check_adapter, warn_of_adapter
from .objectives.base import Objective
from .objectives.registry import make_objective
from .reference.scorer import Scorer
from .reference.scores import HeldOut, Reference
from .report.results import Diagnostics
from .tasks.inputs import Inputs
from .tasks.roles import Roles
from .tasks.trained import TrainedRows
from .training.constraints import Draws
from .training.engine_support import check_engine
from .training.step import ProtectedStep


@dataclass
class RunData:
    """A run's rows, in any form that the user may give them."""

    train: Any
    eval: Any
    protected: Mapping[str, Any] | None
    benchmarks: Any = None
    #: For a check, the rows that the new model was trained on, if they are known. All the others are then judged.
    trained: TrainedRows | None = None


class Run:
    """The old model, the objective, the rows, the old model's scores and the judge.

    The constructor reads and checks all the data, and loads no weights.

    Args:
        old: The old model, or its `ModelSource`, hub id or folder. `None` is for a trainer with `model_init`.
        new: A model that was fine-tuned from it: the one to judge or, if `will_train`, to start from.
        processor, collator, row_loss, peft_config: The trainer's arguments.
        earlier: The objective of the stage before this one, if that stage has yet to be trained.
        stored: What a checkpoint stores of the run that this one goes on with or judges.

    Attributes:
        inputs: The target and the protected tasks.
        evaluator: Their metrics, checks and benchmarks.
    """

    def __init__(
        self,
        old: Any,
        args: RetentionConfig,
        data: RunData,
        *,
        new: ModelSource | None = None,
        will_train: bool = True,
        processor: Any = None,
        collator: Callable[..., Any] | None = None,
        row_loss: Callable[..., Any] | None = None,
        peft_config: PeftConfig | None = None,
        earlier: Objective | None = None,
        stored: Mapping[str, Any] | None = None,
    ) -> None:
        if isinstance(old, str | os.PathLike):
            old = ModelSource(str(old), args.model_init_kwargs)
        self.args, self.new, self.will_train, self.is_rehearsal = args, new, will_train, earlier is not None
        self.data = replace(data, benchmarks=benchmark_settings(data.benchmarks))
        #: The old model, if it can be loaded again.
        self.old = old if isinstance(old, ModelSource) else None
        self._tuned_processor = None
        if new and will_train and self.old:
            self._tuned_processor = TunedProcessor(new, make_objective(old, args, row_loss=row_loss), self.old.name)
            processor = processor or self._tuned_processor.own
        self.objective = make_objective(old, args, processor, collator, row_loss)
        if new and self.old:
            self.objective.compare_with(new, self.old.name)
        if earlier is not None:
            self.objective.continue_from(earlier)
        check_engine(args, self.objective, new or old, will_train)
        if will_train:
            check_adapter(new or old, peft_config, self.objective)
        self._old_fingerprint: str | None = None
        #: Whether the old model is the one that trains, with its adapter switched off.
        self._hides_adapter = False
        start = getattr(new or self.old, "name", None) or getattr(old, "name_or_path", None)
        self._earlier_rows = TrainedRows.find(Path(start)) if will_train and start else None
        stored = stored or state.stored_run(state.checkpoint_to_resume(args) if will_train else None)
        self.read_rows(stored)
        self.keeps_dtype = self._can_keep_dtype(peft_config) and (not will_train or stored.get("keeps_dtype", True))
        for source in filter(None, [self.old, new]):
            source.load_in(self.keeps_dtype)
        is_raised = isinstance(args.max_new_tokens, Unset) and args.max_new_tokens != ANSWER_TOKENS
        if is_raised and args.process_index == 0 and not self.is_rehearsal:
            print(
                f"The model thinks, so max_new_tokens is {args.max_new_tokens}, with max_length {args.max_length}. "
                "Set it lower for a faster run that protects less of each answer.",
                file=sys.stderr,
            )

    def _can_keep_dtype(self, peft_config: PeftConfig | None) -> bool:
        """Whether the run's models load in their own types. They all do or none does, so that rounding is alike."""
        source, inputs = self.new or self.old, self.inputs
        # A stage stores its scores for later ones, which may run on another device.
        is_stage = bool(inputs.learnt) or any(item.is_scored for task in inputs.tasks for item in task.held_out[:1])
        if source is None or is_stage or not can_keep_dtype(source, self.args, self.objective.has_float_inputs):
            return False
        return not self.will_train or can_train_on_half(source, self.args, peft_config)

    def read_rows(self, stored: Mapping[str, Any]) -> None:
        """Read the data as the `stored` run did: by its rule for roles, default lengths and template's date."""
        chat = (writer := self.objective.writer) and writer.chat
        if chat and chat.prints_date:
            chat.set_date(datetime.fromisoformat(stored["date"]) if stored.get("date") else datetime.now())
        answer_tokens = stored.get("answer_tokens") or (THOUGHT_TOKENS if chat and chat.thinks else ANSWER_TOKENS)
        self.args.fit_lengths(answer_tokens)
        if chat:
            self.objective.read_max_length()
        self.reading = {
            "answer_tokens": answer_tokens,
            "roles": stored.get("roles", Roles.version),
            "date": chat.date.isoformat() if chat and chat.date else None,
        }
        data, roles, protected = self.data, Roles(), self.data.protected
        if self.reading["roles"] != roles.version:
            roles, with_topics = as_first_release(protected, self.old)
            protected = with_topics if chat else protected
        self.inputs = Inputs(
            data.train, data.eval, protected, self.objective, self.is_rehearsal, self.will_train, roles, data.trained
        )
        if self._earlier_rows:
            self.inputs.leave_out(self._earlier_rows)
        if self._tuned_processor:
            self._tuned_processor.require_same_rows(self.inputs)
        self.evaluator = Evaluator(self.inputs, data.benchmarks)
        self._held_out: HeldOut | None = None

    def reads_like(self, stored: Mapping[str, Any]) -> bool:
        return all(stored.get(name) in (None, value) or value is None for name, value in self.reading.items())

    def adapted(self, model: Any) -> Any:
        """Return a model, loaded if it is a `ModelSource`, with what the target needs, such as a larger head."""
        model = self.objective.load(model) if isinstance(model, ModelSource) else model
        self.objective.adapt(model)
        keep_trainable(model)
        return model

    @cached_property
    def accelerator(self) -> Accelerator:
        """The run's accelerator. A trainer sets its own."""
        return Accelerator(cpu=self.args.use_cpu, mixed_precision=self.args.mixed_precision)

    @cached_property
    def scratch(self) -> Path | None:
        """Where scores go that a read-only cache lacks."""
        return scratch_for_read_only_cache(self.args)

    def draws(self, steps: int, batch_size: int) -> Draws:
        is_repair = self.new is not None
        return Draws(self.args, len(self.inputs.tasks), steps, batch_size, bool(self.objective.classifier), is_repair)

    def scorer(self, model: Any) -> Scorer:
        return Scorer(model, self.objective, self.accelerator)

    @contextmanager
    def loading(self, source: ModelSource, trained: Any = None) -> Iterator[Scorer]:
        """Have `source` on the device for the length of a block, while the `trained` model waits on the host."""
        with set_aside(trained):
            with torch.random.fork_rng(devices=[]):  # Loading draws random numbers, which training may still need.
                scorer = self.scorer(loaded_for_scoring(lambda: self.adapted(source), self.args, self.accelerator))
            yield scorer
            scorer.model = trained  # Whatever keeps the scorer must not keep the loaded model.
            gc.collect()

    @contextmanager
    def reference(self, model: Any = None, has_trained: bool = False) -> Iterator[Reference]:
        """Yield the source of the old model's scores.

        `model` is the one that trains. It serves as the old model, unless it started from other weights or
        `has_trained`. The old model is then loaded in its place.
        """
        if self.old and (model is None or self.new or has_trained):
            with self.loading(self.old, model) as scorer:
                self._old_fingerprint = self._old_fingerprint or fingerprint(scorer.model)
                yield Reference(scorer, self.inputs, self._old_fingerprint, self.scratch)
            return
        if self._old_fingerprint is None:
            self._old_fingerprint = fingerprint(model)
            can_hide = self.objective.writer is not None and not is_sharded(self.accelerator)
            self._hides_adapter = can_hide and self.args.method_class.protects and trains_only_fresh_lora(model)
        yield Reference(self.scorer(model), self.inputs, self._old_fingerprint, self.scratch, self._hides_adapter)

    def can_wait(self, reference: Reference) -> bool:
        """Whether rows that training does not draw may be scored after it, so that the first step comes sooner."""
        return reference.hides_adapter and self.old is not None and fits_beside_a_copy(reference.scorer.model)

    def held_out(self, reference: Reference, reviews: bool = True) -> HeldOut:
        """Return the old model's scores of the held-out rows, which are computed once."""
        if self._held_out is None:
            self._held_out = reference.held_out(reviews)
        return self._held_out

    def old_results(self, model: Any, has_trained: bool) -> HeldOut:
        """Return the old model's scores of the held-out rows, for a trainer whose `model` may have changed since."""
        if self._held_out is not None:
            return self._held_out
        with self.reference(model, has_trained) as reference:
            self.evaluator.benchmarks.run_old(reference)
            return self.held_out(reference, reviews=not has_trained)

    def judge(
        self,
        new: ModelSource | None = None,
        trained: Any = None,
        step: ProtectedStep | None = None,
        diagnostics: Diagnostics | None = None,
    ) -> Report:
        """Judge a saved model as it loads, with its own tokenizer, template, processor and generation settings.

        Args:
            new: By default, the run's own.
            trained: The model in memory that it was saved from. Call `old_results` first, if there is one.
            step, diagnostics: How its training went, for the report.
        """
        new = new or self.new
        assert new is not None
        if new is not self.new:
            new.load_in(self.keeps_dtype)
            self.objective.compare_with(new, self.old.name if self.old else "the old model")
        shipment = Shipment(self.inputs, self.old, new, self._held_out.generation if self._held_out else None)
        slow = [task for task in self.inputs.tasks if task.own_answers and self.objective.writer]
        slow = slow if trained is None and not shipment.has_other_rows and not self.inputs.was_judged else []
        if len(slow) > 1:  # The old model takes long to answer them all, so the first one's finding goes ahead.
            with self.reference() as reference:
                (rows,) = reference.scores([reference.held_out_request(slow[0])], "Old model, the first task")
            with self._shipped(shipment) as scorer:
                self.evaluator.show_finding(scorer, slow[0], rows)
        prompts = [row for one in self.evaluator.benchmarks.all for row in one.prompts(shipment.objective)]
        report = None
        while report is None:  # A second time if the new model's `generate` turns out not to give greedy answers.
            held_out = self._old_side(shipment, trained)
            with self._shipped(shipment, trained) as scorer:
                if shipment.needs_own_answers(scorer, held_out, prompts):
                    continue
                if trained is None:
                    warn_of_adapter(scorer.model, self.objective, self.inputs.warnings)
                for task, rows in zip(self.inputs.tasks, held_out.tasks, strict=True):
                    if any(task is one for one in slow[1:]):
                        self.evaluator.show_finding(scorer, task, rows)
                report = self.evaluator.report(scorer, held_out, step, diagnostics, shipment)
        report = self.described(
            replace(report, loaded=[*self.notes(new), *dict.fromkeys(shipment.stock.notes)]), new, trained
        )
        return never_kept(report, shipment.stock.failure) if shipment.stock.failure else report

    def described(self, report: Report, new: ModelSource | None, trained: Any) -> Report:
        """Add the models, data and settings to a report. `new` is `None` if `trained` was judged in memory."""
        old, tuned = self.old or self._old_fingerprint, self.new if self.will_train else None
        return replace(report, provenance=provenance(self.evaluator, self.data, old, new, trained, tuned))

    def _old_side(self, shipment: Shipment, trained: Any) -> HeldOut:
        """Return the old model's results, as the new model's are to be compared with them. It is loaded if need be."""
        if self._held_out is not None and not (shipment.as_shipped and self.old):
            return shipment.held_out(self._held_out)
        with self.reference(trained, has_trained=True) as reference:
            held_out = shipment.held_out(self._held_out or reference.held_out(), reference)
            self.evaluator.benchmarks.run_old(reference, shipment.as_shipped)
            return held_out

    @contextmanager
    def _shipped(self, shipment: Shipment, trained: Any = None) -> Iterator[Scorer]:
        with self.loading(shipment.source, trained) as scorer, shipment.running(scorer):
            yield scorer

    def notes(self, judged: ModelSource | None = None) -> list[str]:
        """Return what a report has to say of how its models were loaded."""
        sources = (source for source in (self.old, self.new, judged) if source)
        return list(dict.fromkeys(note for source in sources for note in source.notes))
