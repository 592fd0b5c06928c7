"""Simulate how often the verdict's bounds miss, and print the table in docs/verdict.md."""

from collections.abc import Callable

import numpy as np
from scipy import stats

from retention_trainer.evaluation.bounds import ALPHA, Sample
from scripts import harness

TRIALS = 10_000
TASKS = 8
ROWS = (12, 30, 100, 300)
#: Shapes of a row's change in loss. Each has mean 0, so a bound that does not cover 0 has missed.
SHAPES: dict[str, Callable[[np.random.Generator, tuple[int, int]], np.ndarray]] = {
    "normal": lambda random, size: random.normal(size=size),
    "exponential": lambda random, size: random.exponential(size=size) - 1,
    "log-normal": lambda random, size: random.lognormal(size=size) - np.exp(0.5),
    "Student's t, 3 degrees": lambda random, size: random.standard_t(3, size=size),
    "exponential, mirrored": lambda random, size: 1 - random.exponential(size=size),
    "log-normal, mirrored": lambda random, size: np.exp(0.5) - random.lognormal(size=size),
    "1 row in 20 jumps": lambda random, size: (random.random(size) < 0.05) - 0.05 + random.normal(0, 0.02, size),
}


def rates(changes: np.ndarray) -> str:
    """Return the share of wrong kept for a task, that under a plain t bound, and of wrong forgot among `TASKS`."""
    samples, rows = [Sample.of(trial) for trial in changes], changes.shape[1]
    kept = np.mean([sample.upper() <= 0 for sample in samples])
    plain = np.mean(changes.mean(1) + stats.t.isf(ALPHA, rows - 1) * stats.sem(changes, axis=1) <= 0)
    forgot = np.mean([sample.lower(ALPHA / TASKS) > 0 for sample in samples])
    return f"{kept:.1%} ({plain:.1%}), {1 - (1 - forgot) ** TASKS:.1%}"


def main() -> None:
    harness.parser(__doc__).parse_args()
    random = np.random.default_rng(0)
    cells = [[name, *(rates(draw(random, (TRIALS, rows))) for rows in ROWS)] for name, draw in SHAPES.items()]
    print(harness.table(["Changes", *(f"{rows} rows" for rows in ROWS)], cells))


if __name__ == "__main__":
    main()
