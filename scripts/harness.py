"""What the scripts share: their arguments, files of rows, running a recipe, measuring memory, and their output."""

import argparse
import io
import json
import multiprocessing
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import yaml
from transformers import TrainerCallback

from retention_trainer import Report, cli

T = TypeVar("T")
Rows = list[dict[str, Any]]
RECIPES = Path(__file__).parents[1] / "recipes"
#: How other processes start. A spawned one shares neither memory nor a GPU's state with its parent.
START_METHOD = "spawn"


class Clock(TrainerCallback):
    """The processor's time in the training loop, which other runs on the machine disturb least."""

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.process_time()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.process_time() - self.start


def parser(description: str | None, *folders: str) -> argparse.ArgumentParser:
    """Return a parser whose first arguments are `folders`: "data", "work" or both."""
    made = argparse.ArgumentParser(description=description, allow_abbrev=False)
    _add_folders(made, folders)
    return made


def recipe_parser(description: str | None, settings: Iterable[str]) -> argparse.ArgumentParser:
    """Return the parser of a script that runs recipes. What its `parse_known_args` leaves goes to every run."""
    made = parser(description)
    made.add_argument("setting", choices=list(settings))
    _add_folders(made, ("data", "work"))
    made.add_argument("--validation", action="store_true", help="judge on training rows set aside, not test rows")
    return made


def _add_folders(parser: argparse.ArgumentParser, folders: Sequence[str]) -> None:
    def made_folder(text: str) -> Path:
        Path(text).mkdir(parents=True, exist_ok=True)
        return Path(text).resolve()

    if "data" in folders:
        parser.add_argument("data", type=lambda text: Path(text).resolve())
    if "work" in folders:
        parser.add_argument("work", type=made_folder, help="gets the results; finished runs here are reused")


def read_rows(path: Path) -> Rows:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def token_row(prompt: list[int], answer: list[int]) -> dict[str, list[int]]:
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return str(path)


def write_recipe(path: Path, recipe: dict[str, Any]) -> Path:
    path.write_text(yaml.safe_dump(recipe, sort_keys=False), encoding="utf-8")
    return path


def copy_recipe(name: str, work: Path) -> Path:
    """Copy one of the repository's recipes to `work`, where its relative paths then lead."""
    return Path(shutil.copy(RECIPES / name, work))


def command(*arguments: object) -> None:
    """Run `retention-trainer` in this process. Bad input ends the script, and a verdict does not."""
    if (code := cli.main(list(map(str, arguments)))) == cli.BAD_INPUT:
        raise SystemExit(code)


def train(recipe: Path, output_dir: Path, flags: list[str]) -> Report:
    """Run a recipe, unless `output_dir` holds its report already."""
    if not (output_dir / "retention.json").exists():
        command("train", recipe, "--output_dir", output_dir, *flags)
    return Report.load(output_dir / "retention.json")


def with_and_without_protection(recipe: Path, flags: list[str]) -> dict[str, Report]:
    """Run a recipe under `auto` and under `none`, each into a folder of that name beside it."""
    return {name: train(recipe, recipe.parent / name, ["--method", name, *flags]) for name in ("auto", "none")}


def check(recipe: Path, report: Path, flags: list[str]) -> Report:
    if not report.exists():
        command("check", recipe, "--report", report, "--stop_check_early", "false", *flags)
    return Report.load(report)


@contextmanager
def quiet_run() -> Iterator[str]:
    """Give a temporary `output_dir`, and hide what is printed: for one of a sweep's many runs."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        yield folder


def processes(count: int, start_method: str | None = None) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context(start_method or START_METHOD))


def alone(function: Callable[..., T], *arguments: Any, start_method: str | None = None) -> T:
    """Call `function` in a process of its own, since a process's peak memory never falls."""
    with processes(1, start_method) as pool:
        return pool.submit(function, *arguments).result()


def peak_bytes() -> int:
    """Return the most memory that this process has had resident."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # Linux counts KiB.


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return a table in Markdown."""
    first, *others = (f"| {' | '.join(map(str, cells))} |" for cells in (headings, *rows))
    return "\n".join([first, "|---" * len(headings) + "|", *others])


def publish(path: Path, text: str, draw: Callable[[Any], object], dpi: int = 90) -> None:
    """Print `text` and write it to `path`.md. Then `draw` fills a Matplotlib figure, which goes to `path`.png."""
    print(text)
    path.with_suffix(".md").write_text(text + "\n", encoding="utf-8")
    save_plot(path.with_suffix(".png"), draw, dpi)


def save_plot(path: Path, draw: Callable[[Any], object], dpi: int = 90) -> None:
    if find_spec("matplotlib") is None:
        print("There is no plot, because Matplotlib is missing. Install `.[benchmarks]`.", file=sys.stderr)
        return
    from matplotlib.figure import Figure

    draw(figure := Figure(layout="constrained"))
    figure.savefig(path, dpi=dpi)


def panels(figure: Any, count: int) -> Any:
    figure.set_size_inches(4.8 * count, 4.2)
    return figure.subplots(1, count)
