"""One model's changes: making each, measuring its truth and getting its verdict, with every result kept on disk."""

import hashlib
import json
import re
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import transformers as hf

from scripts import harness

from .edits import Copy, Edit
from .subject import Subject
from .truth import Truth, measure
from .verdicts import judge
from .walk import FileEdit, walk

#: Seconds of processor time after which a call is taken never to end. The slowest sound model needs a few.
TIME_LIMIT = 60


@contextmanager
def time_limit() -> Iterator[None]:
    def stop(*_: object) -> None:
        raise TimeoutError(f"no result in {TIME_LIMIT} s")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, TIME_LIMIT)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def stored(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return the result in `path`. If there is none, compute it and store it whole, with its processor time."""
    if not path.exists():
        start, draft = time.process_time(), path.with_suffix(".part")
        draft.write_text(json.dumps(compute() | {"seconds": time.process_time() - start}), encoding="utf-8")
        draft.replace(path)
    return json.loads(path.read_bytes())


class Study:
    def __init__(self, subject: Subject, changes: dict[str, Edit], work: Path) -> None:
        self.subject, self.changes, self.work, self.old = subject, changes, work, work / "old" / "model"

    def before(self) -> dict[str, Any]:
        """Teach the old model, unless that is done, and return its marks."""

        def teach() -> dict[str, Any]:
            self.subject.teach(self.old)
            return {"marks": self.subject.mark(self.old, self.subject.rows("fresh"))}

        return stored(self.work / "old" / "marks.json", teach)

    def file_edits(self, source: str) -> dict[str, FileEdit]:
        """Return every edit of the folder that the change `source` saves, by its name as a change."""
        self.truth(source)
        return {f"{source}/{name}": edit for name, edit in walk(self.folder(source) / "model").items()}

    def folder(self, name: str) -> Path:
        if name in self.changes:
            return self.work / name
        return self.work / (re.sub(r"[^\w.=]+", "-", name)[:80] + "-" + hashlib.sha256(name.encode()).hexdigest()[:6])

    def truth(self, name: str, edit: FileEdit | None = None) -> dict[str, Any]:
        old, folder, fresh = self.before()["marks"], self.folder(name), partial(self.subject.rows, "fresh")

        def make_and_measure() -> dict[str, Any]:
            if folder.exists():
                shutil.rmtree(folder)
            if edit:
                results = shutil.ignore_patterns("truth.json", "verdict.json", "retention.*", "check.log")
                shutil.copytree(self.folder(name.partition("/")[0]), folder, ignore=results)
                edit.apply(folder / "model" / edit.file)
            else:
                self._make(self.changes[name], folder)
            hf.set_seed(self.subject.seed)
            try:
                with time_limit():
                    new = self.subject.mark(folder / "model", fresh())
            except KeyboardInterrupt:
                raise
            except BaseException as error:  # A tokenizer's panic in Rust is no `Exception`.
                return asdict(Truth("broken", error=repr(error)))
            return asdict(measure([row.group for row in fresh()], old, new))

        return stored(folder / "truth.json", make_and_measure)

    def verdict(self, name: str, again: bool) -> dict[str, Any]:
        path = self.folder(name) / "verdict.json"
        if again:
            path.unlink(missing_ok=True)
        with time_limit():
            return stored(path, partial(judge, path.parent))

    def _make(self, edit: Edit, folder: Path) -> None:
        """Write the changed model, and the recipe and the rows with which a user would check it."""
        subject, copy, data = self.subject, Copy(self.subject, self.old), self.work / "data"
        hf.set_seed(subject.seed)
        edit(copy)
        copy.save(folder / "model")
        data.mkdir(exist_ok=True)
        tasks: dict[str, Any] = {}
        for key, rows in (("path", subject.rows("replay")), ("eval", copy.held_out)):
            for task in dict.fromkeys(map(subject.task_name, rows)):
                tasks.setdefault(task, dict(copy.task_keys))[key] = file = f"{task}-{key}.jsonl"
                harness.write_rows(
                    folder / file, (subject.record(r, data) for r in rows if subject.task_name(r) == task)
                )
        places = {"model_name_or_path": str(self.old), "reference_cache_dir": str(self.work / "cache")}
        recipe = places | {"output_dir": "model", "protect": tasks} | subject.recipe_keys
        harness.write_recipe(folder / "recipe.yaml", recipe)
