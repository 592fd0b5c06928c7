"""How much work a run is, and about how long each of its phases will take."""

import math
import sys
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

import torch
from transformers.integrations import is_deepspeed_zero3_enabled

from ..callbacks import RunCallback
from ..modeling.modes import replaced
from ..optim.methods.base import StepRows
from ..reference.scores import WHOLE_ANSWERS
from ..run import Run
from ..tasks.inputs import Inputs
from ..tasks.task import Item, Task, distinct_prompts
from ..tasks.unseen import first_look
from ..training.budget import Budget
from ..training.constraints import Draws
from .timing import Pace

OLD_MODEL, TRAINING, VERDICT = "for the old model", "to train", "for the verdict"


class SayHowLong(RunCallback):
    """Prints the phases that are ahead and their minutes, unless they take under one in all."""

    def __init__(self, adds_adapter: bool = False, phases: tuple[str, ...] = (OLD_MODEL, TRAINING, VERDICT)) -> None:
        self.adds_adapter, self.phases = adds_adapter, phases

    def on_run_begin(self, run: Run, checkpoint: Path | None = None) -> None:
        if run.args.process_index == 0 and not checkpoint:
            phases = minutes_by_phase(run, self.adds_adapter)
            if sum((ahead := {name: phases[name] for name in self.phases if name in phases}).values()) >= 1:
                print(describe_minutes(ahead, run), file=sys.stderr, flush=True)


def rows_of(task: Task) -> list[Item]:
    """Return rows that stand for the task. A check may have none to replay."""
    return task.replay or task.held_out


def draws_of(run: Run) -> Draws:
    args, train = run.args, run.inputs.target.train
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    size = len(train) if hasattr(train, "__len__") else 0
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * math.ceil(size / batch))
    return run.draws(steps * run.will_train, batch)


def minutes_by_phase(run: Run, adds_adapter: bool) -> dict[str, float]:
    """Return an estimate for each phase, or nothing if the model or the rows allow none."""
    inputs, model, draws = run.inputs, run.new or run.old, draws_of(run)
    # ZeRO-3 makes even a model with no weights in all the processes together.
    if model is None or (run.will_train and not draws.steps) or is_deepspeed_zero3_enabled():
        return {}
    work = Work.of(inputs, draws)
    pace = work and Pace.of(model, run.objective, (inputs.target.items or rows_of(inputs.tasks[0]))[0].row)
    if not work or not pace:
        return {}
    verdict = work.held_out.minutes(pace) + work.of_target.minutes(pace)
    # A backward pass costs two forward ones, or one if it needs no gradients of the frozen weights.
    training = work.target_tokens * pace.read * (2 if adds_adapter or model.is_adapter else 3) * work.step_ratio / 60
    phases = {OLD_MODEL: work.drawn.minutes(pace) + verdict, TRAINING: training, VERDICT: verdict}
    return {name: minutes for name, minutes in phases.items() if run.will_train or name != TRAINING}


def describe_minutes(phases: dict[str, float], run: Run) -> str:
    rows = "max_rows" if run.will_train else "max_checked_rows"
    levers = f"max_whole_answer_tokens, max_new_tokens or {rows}" if run.objective.writer else rows
    levers = "max_steps" if 2 * phases.get(TRAINING, 0) > sum(phases.values()) else levers
    parts = ", ".join(f"{round(minutes):,} {name}" for name, minutes in phases.items())
    return (
        f"On this machine's {run.args.device.type}, expect roughly {max(sum(map(round, phases.values())), 1):,} min: "
        f"{parts}. That is with nothing cached, and without benchmarks. To shorten it, lower {levers}."
        f"{_early_stop(run)}"
    )


def _early_stop(run: Run) -> str:
    """Return a sentence on the time of a check's first look, if it has one."""
    if run.will_train or not run.args.stop_check_early:
        return ""
    if (parts := first_look(run.inputs.tasks, run.objective.writer is not None)) is None:
        return ""
    with replaced(run.inputs, "tasks", parts):
        minutes = max(round(sum(minutes_by_phase(run, False).values())), 1)
    return f"\nIf the first rows settle the verdict, it ends within {minutes:,} min."


@dataclass
class _Passes:
    """Rows and tokens that a model reads without gradients, and answers and tokens that it writes."""

    rows: int = 0
    tokens_read: float = 0
    answers: int = 0
    tokens_written: float = 0

    def add(self, rows: int, length: float, answers: int, answer_length: float) -> None:
        self.rows, self.answers = self.rows + rows, self.answers + answers
        self.tokens_read += rows * length + answers * max(length - answer_length, 0)  # A prompt is read twice.
        self.tokens_written += answers * answer_length

    def minutes(self, pace: Pace) -> float:
        return (self.tokens_read * pace.read + self.tokens_written * pace.written) / 60


@dataclass
class Work:
    """What a run has to do, if every answer is cut at `max_new_tokens`, and those that are followed end halfway."""

    #: The old model's passes over replay and validation rows, and either model's over held-out ones.
    drawn: _Passes
    held_out: _Passes
    of_target: _Passes
    target_tokens: float
    #: A step's cost against plain fine-tuning's.
    step_ratio: float

    @classmethod
    def of(cls, inputs: Inputs, draws: Draws) -> "Work | None":
        if not inputs.tasks or not all(map(rows_of, inputs.tasks)):
            return None
        args, target = draws.args, inputs.target
        drawn, held_out, of_target, lengths = _Passes(), _Passes(), _Passes(), []
        further = max(args.whole_answer_tokens - args.max_new_tokens, 0) / 2
        for task, plan in zip(inputs.tasks, plans := draws.plans(inputs), strict=True):
            is_unwritten = task.own_answers and bool(inputs.objective.writer) and not rows_of(task)[0].is_scored
            written = args.max_new_tokens * is_unwritten
            lengths.append(length := fmean(len(item.row) for item in rows_of(task)) + written)
            if rows_of(task)[0].is_scored:
                continue
            items = list(chain(*draws.items(task, plan)))
            rows = len(items) if args.method_class.protects and draws.steps else 0
            drawn.add(rows, length, rows * is_unwritten, written)
            answers = (
                len(task.held_out) if is_unwritten else len(distinct_prompts(task.held_out, args.compared_answers))
            )
            whole = min(WHOLE_ANSWERS, answers, args.compared_answers) / max(answers, 1) * is_unwritten
            whole *= not task.is_sampled
            held_out.add(len(task.held_out), length + whole * further, answers, args.max_new_tokens + whole * further)
        answers = len(distinct_prompts(target.items, target.answer_count))
        of_target.add(len(target.items), target.mean_row_length, answers, args.max_new_tokens)

        probed = min(args.tasks_per_step, draws.tasks) * draws.rows_per_probe
        budget = Budget(torch.tensor(lengths), draws.batch_size * target.mean_row_length)
        replayed = budget.replay_rows(torch.ones(len(lengths)), draws.batch_size)
        extra_rows = draws.method(inputs, plans).cost(StepRows(probed, replayed, budget.probe_interval(2 * probed)))
        step_ratio = 1 + extra_rows * fmean(lengths) / budget.target_tokens
        return cls(drawn, held_out, of_target, draws.steps * budget.target_tokens, step_ratio)

    def describe(self, inputs: Inputs) -> list[str]:
        writing = (
            f" and writes {self.drawn.answers + self.held_out.answers} answers" if inputs.objective.writer else ""
        )
        rows = self.drawn.rows + self.held_out.rows
        return [
            f"The old model scores {rows} protected rows{writing}, unless they are cached.",
            f"A step should cost about {self.step_ratio:.1f} times plain fine-tuning's, going by the rows' lengths.",
        ]
