"""The dry run's account of what a run would do."""

import math
from dataclasses import dataclass
from itertools import chain
from statistics import fmean

import torch

from ..optim.methods.base import StepRows
from ..reference.scores import WHOLE_ANSWERS
from ..run import Run
from ..tasks.inputs import Inputs
from ..tasks.task import ROLES, Item, Task, distinct_prompts
from ..text import printable
from ..training.budget import Budget
from ..training.constraints import Draws
from .timing import Pace

SHOWN_TASKS = 200
SHOWN_CHARACTERS = 400


def _rows(task: Task) -> list[Item]:
    """Return rows that stand for the task. A check may have none to replay."""
    return task.replay or task.held_out


def describe_rows(inputs: Inputs) -> str:
    """Return the target and the tasks, with their row counts and a row of each."""
    objective, tasks = inputs.objective, inputs.tasks

    def shown(item: Item) -> str:
        text = objective.show(item.row).replace("\n", "\\n")
        half = SHOWN_CHARACTERS // 2
        return "    " + (text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")

    size = len(inputs.target.train) if hasattr(inputs.target.train, "__len__") else None
    lines = [f"Objective: {objective.name}. The loss falls on what is between « and ».", ""]
    if inputs.target.train is not None:
        lines += [f"Target: {'streamed' if size is None else size} rows", *map(shown, inputs.target.items[:1])]
    for task in tasks[:SHOWN_TASKS]:
        counts = zip((len(getattr(task, role)) for role in ROLES), ("replay", "validation", "held-out"), strict=True)
        lines.append(f"{task.name}: {', '.join(f'{count} {role}' for count, role in counts)} rows")
        lines += map(shown, _rows(task)[:1])
    if len(tasks) > SHOWN_TASKS:
        lines.append(f"... and {len(tasks) - SHOWN_TASKS} more tasks")
    return printable("\n".join(lines))


def describe_run(run: Run, adds_adapter: bool = False) -> str:
    """Return what `describe_rows` does, the benchmarks, and the expected cost."""
    inputs, args, objective, tasks, model = run.inputs, run.args, run.objective, run.inputs.tasks, run.new or run.old
    lines = [describe_rows(inputs), *run.evaluator.benchmarks.describe()]
    size = len(inputs.target.train) if hasattr(inputs.target.train, "__len__") else 0
    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * math.ceil(size / batch))
    steps = steps if run.will_train else 0
    lines += [
        "",
        f"{steps} steps of {batch} rows, with method {args.method}." if run.will_train else "Nothing trains.",
    ]
    if tasks and all(map(_rows, tasks)):
        work = _Work.of(inputs, Draws(args, len(tasks), steps, batch, bool(objective.classifier)))
        lines += work.describe(inputs)[: 2 if run.will_train else 1]
        row = (inputs.target.items or _rows(tasks[0]))[0].row
        if model and (steps or not run.will_train) and (pace := Pace.of(model, objective, row)):
            lines.append(work.describe_minutes(pace, adds_adapter or model.is_adapter, args.device.type))
    return printable("\n".join(lines))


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
class _Work:
    """What a run has to do, if every answer is cut at `max_new_tokens`, and those that are followed end halfway."""

    #: The old model's passes over replay and validation rows, and either model's over held-out ones.
    drawn: _Passes
    held_out: _Passes
    of_target: _Passes
    target_tokens: float
    #: A step's cost against plain fine-tuning's.
    step_ratio: float

    @classmethod
    def of(cls, inputs: Inputs, draws: Draws) -> "_Work":
        args, target = draws.args, inputs.target
        drawn, held_out, of_target, lengths = _Passes(), _Passes(), _Passes(), []
        further = max(args.whole_answer_tokens - args.max_new_tokens, 0) / 2
        for task, plan in zip(inputs.tasks, plans := draws.plans(inputs), strict=True):
            is_unwritten = task.own_answers and bool(inputs.objective.writer) and not _rows(task)[0].is_scored
            written = args.max_new_tokens * is_unwritten
            lengths.append(length := fmean(len(item.row) for item in _rows(task)) + written)
            if _rows(task)[0].is_scored:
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

    def describe_minutes(self, pace: Pace, has_adapter: bool, device: str) -> str:
        verdict = self.held_out.minutes(pace) + self.of_target.minutes(pace)
        # A backward pass costs two forward ones, or one if it needs no gradients of the frozen weights.
        training = self.target_tokens * pace.read * (2 if has_adapter else 3) * self.step_ratio / 60
        parts = [round(minutes) for minutes in (self.drawn.minutes(pace) + verdict, training, verdict)]
        return (
            f"On this machine's {device}, expect roughly {max(sum(parts), 1):,} min: {parts[0]:,} for the old model, "
            f"{parts[1]:,} to train and {parts[2]:,} for the verdict. Benchmarks are not counted."
        )
