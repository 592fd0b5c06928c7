"""The dry run's account of what a run would do."""

import math
from statistics import fmean

import torch

from ..evaluation.benchmarks.suite import Benchmarks
from ..optim.methods.base import StepRows
from ..reference.whole_answers import FOLLOWED_EVERY
from ..tasks.inputs import Inputs
from ..tasks.task import ROLES, Item, Task, distinct_prompts
from ..text import printable
from ..training.budget import Budget
from ..training.constraints import AnswerRules, Draws

SHOWN_TASKS = 200
SHOWN_CHARACTERS = 400


def describe_run(inputs: Inputs, benchmarks: Benchmarks | None = None) -> str:
    """Return the tasks, their row counts, a row of each, and the expected extra cost."""
    args, objective, tasks = inputs.objective.args, inputs.objective, inputs.tasks

    def shown(item: Item) -> str:
        text = objective.show(item.row).replace("\n", "\\n")
        half = SHOWN_CHARACTERS // 2
        return "    " + (text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")

    size = len(inputs.target.train) if hasattr(inputs.target.train, "__len__") else None
    lines = [f"Objective: {objective.name}. The loss falls on what is between « and ».", ""]
    lines += [f"Target: {'streamed' if size is None else size} rows", *map(shown, inputs.target.items[:1])]
    for task in tasks[:SHOWN_TASKS]:
        counts = zip((len(getattr(task, role)) for role in ROLES), ("repair", "watch", "held-out"), strict=True)
        lines += [f"{task.name}: {', '.join(f'{count} {role}' for count, role in counts)} rows", shown(task.repair[0])]
    if len(tasks) > SHOWN_TASKS:
        lines.append(f"... and {len(tasks) - SHOWN_TASKS} more tasks")
    lines += benchmarks.describe() if benchmarks else []

    batch = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * math.ceil((size or 0) / batch))
    lines += ["", f"{steps} steps of {batch} rows, with method {args.method}."]
    if tasks:
        lines += _cost(inputs, Draws(args, len(tasks), steps, batch))
    return printable("\n".join(lines))


def _cost(inputs: Inputs, draws: Draws) -> list[str]:
    args, objective = draws.args, inputs.objective

    def length(task: Task) -> float:
        past_the_cut = max(AnswerRules.of(args).whole_answer_tokens - args.max_new_tokens, 0) / FOLLOWED_EVERY
        unwritten = args.max_new_tokens + past_the_cut if task.own_answers and not task.repair[0].is_scored else 0
        return fmean(len(item.row) for item in task.repair) + unwritten

    scored = answered = 0
    for task in inputs.tasks:
        if not task.repair[0].is_scored:
            drawn = len(draws.repair_items(task)) + len(draws.watch_items(task))
            rows = len(task.eval) + drawn * args.method_class.protects
            scored += rows
            answered += rows if task.own_answers else len(distinct_prompts(task.eval, args.compared_answers))
    writing = f" and writes {answered} answers" if objective.writer else ""

    probed = min(args.tasks_per_step, draws.tasks) * draws.rows_per_probe
    lengths = torch.tensor(list(map(length, inputs.tasks)))
    budget = Budget(lengths, draws.batch_size * inputs.target.mean_row_length)
    repaired = budget.repair_rows(torch.ones_like(lengths), draws.batch_size)
    extra_rows = args.method_class.cost(args, StepRows(probed, repaired, budget.probe_interval(2 * probed)))
    relative_length = lengths.mean().item() / inputs.target.mean_row_length
    return [
        f"Before training, the old model scores {scored} protected rows{writing}, unless they are cached.",
        f"A step should cost up to {1 + extra_rows * relative_length / draws.batch_size:.1f} times plain "
        "fine-tuning's, going by the rows' lengths.",
    ]
