"""What a report is about: both models, the data, the settings, the versions and the date."""

import hashlib
import platform
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import MISSING, fields, is_dataclass
from datetime import UTC, datetime
from enum import Enum
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from transformers import TrainingArguments
from transformers.trainer import TRAINING_ARGS_NAME
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from ..checkpoint.contents import MODEL_FILES, named_in
from ..config import ProtectedTask
from ..data.files.locations import is_path, local_files
from ..data.sources import Source
from ..data.starter import named_topics
from ..modeling.adapter_base import origin_of
from ..modeling.loading import ModelSource
from ..modeling.names import ModelName, is_gguf
from ..modeling.weights import fingerprint
from ..report.results import WEIGHT_FILES, DataRecord, ModelRecord, Provenance
from ..secrets import HIDDEN, map_secrets
from ..tasks.target import HostTarget, StageTarget
from ..tasks.task import ROLES, Task
from ..version import __version__
from .evaluate import Evaluator

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "datasets")
#: The settings that are named even at their defaults: by every report, and by that of a run that trained.
_OF_JUDGING = ("tolerance", "flip_tolerance")
_OF_TRAINING = ("method", "learning_rate", "per_device_train_batch_size", "seed")
#: Settings that say where files and logs go, or that `TrainingArguments` derives. They change no result.
_INCIDENTAL = re.compile(
    r"output_dir|.*cache_dir|overwrite_output_dir|resume_from_checkpoint|run_name|project|report_to|disable_tqdm|debug"
    r"|local_rank|do_eval|fsdp_config|accelerator_config|remove_unused_columns|label_names|include_num_input_tokens_seen"
    r"|(log|logging|hub|push|save|dataloader|trackio)_.*"
)
#: The parts of a URL that may hold a password or a signature.
_CREDENTIALS = re.compile(r"(?<=://)[^/\s]*@|\?\S*")


def provenance(
    evaluator: Evaluator,
    data: Any,
    old: ModelSource | str | None,
    new: ModelSource | ModelRecord | None,
    trained: Any = None,
    tuned: ModelSource | None = None,
) -> Provenance | None:
    """Describe a run that has just been judged. Only the main process does, since it reads the models' files.

    Args:
        data: The run's `RunData`.
        old: The old model as it is saved or, if it was given in memory, its fingerprint.
        new: The model that was judged, unless that was `trained` itself. A server has only its record.
        trained: The trainer's model, if there is a trainer.
        tuned: The model that a repair started from.
    """
    args = evaluator.objective.args
    in_memory = None if new else fingerprint(trained)  # Every process has to ask for sharded weights.
    if args.process_index:
        return None
    after = _saved_model(new) if isinstance(new, ModelSource) else new or ModelRecord("", fingerprint=in_memory)
    if trained is not None and not (new and Path(new.name).resolve() == Path(args.output_dir).resolve()):
        after.name, after.is_local = "the trainer's model", False
    if isinstance(old, ModelSource):
        before = _saved_model(old)
    else:
        origin = origin_of(trained)
        before = ModelRecord(str(origin) or "the trainer's model", bool(origin.path) and origin.is_local, {}, old)
    versions = {"retention-trainer": __version__, **{name: version(name) for name in _LIBRARIES}}
    return Provenance(
        old=before,
        new=after,
        data=[*_target(evaluator, data), *_protected(evaluator.inputs.tasks, data), *_benchmarks(evaluator)],
        settings=_settings(args, data, has_trained=trained is not None),
        versions=versions | {"python": platform.python_version()},
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        tuned=_saved_model(tuned) if tuned else None,
    )


def _saved_model(source: ModelSource) -> ModelRecord:
    record = _files_of(ModelName.of(source.name), source.init_kwargs)
    record.base = _files_of(ModelName.of(source.base), source.init_kwargs) if source.is_adapter else None
    return record


def _files_of(name: ModelName, init_kwargs: dict[str, Any]) -> ModelRecord:
    """Hash the files that loading a model reads. Those of a model on the hub are in its cache by now."""
    folder = Path(name.path)
    if not name.is_local:
        config = name.file(ADAPTER_CONFIG_NAME, init_kwargs) or name.file(CONFIG_NAME, init_kwargs)
        if config is None:
            return ModelRecord(str(name))
        folder = config.parent
    found = named_in(folder, (*MODEL_FILES, "*.safetensors", "*model*.bin"))
    if is_gguf(name.path):
        found, folder = [folder], folder.parent
    paths = sorted({path for path in found if path.is_file() and path.name != TRAINING_ARGS_NAME})
    with ThreadPoolExecutor() as pool:
        hashes = list(pool.map(_sha256, paths, [(stat.st_ino, stat.st_ctime_ns) for stat in map(Path.stat, paths)]))
    names = (path.relative_to(folder).as_posix() for path in paths)
    size = sum(path.stat().st_size for path in paths if path.name.lower().endswith(WEIGHT_FILES))
    return ModelRecord(str(name), name.is_local, dict(zip(names, hashes, strict=True)), size=size)


@lru_cache(maxsize=1024)
def _sha256(path: Path, _stamp: object) -> str:
    """Hash a file. `_stamp` changes whenever the file does, so a model that is judged twice is read once."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _record(name: str, given: Any, counts: Mapping[str, int], keys: Iterable[int]) -> DataRecord:
    """Describe the rows that were taken from a source. Their hash depends on neither their order nor their format."""
    while isinstance(given, Source | HostTarget):
        given = given.rows
    names, is_local = [], False
    if given is not None and is_path(given):
        names = [str(one) for one in (given if isinstance(given, list | tuple) else [given])]
        names = [_CREDENTIALS.sub("", one) if "://" in one else one for one in names]
        is_local = not named_topics(given) and bool(local_files(given))
    ordered = np.sort(np.fromiter(keys, "<u8"))
    digest = hashlib.sha256(ordered.tobytes()).hexdigest() if len(ordered) else None
    return DataRecord(name, names, is_local, {role: count for role, count in counts.items() if count}, digest)


def _target(evaluator: Evaluator, data: Any) -> Iterator[DataRecord]:
    target, train, held_out = evaluator.inputs.target, data.train, data.eval
    if isinstance(train, StageTarget):
        train, held_out = train.spec.path, train.spec.eval or train.spec.path
    if train is not None:
        keys = target.row_keys
        yield _record("target", train, {"training": len(keys)}, keys)
    if target.is_held_out:
        keys = [item.row_key for item in target.items]
        yield _record("target", held_out, {"held_out": len(keys)}, keys)


def _protected(tasks: list[Task], data: Any) -> Iterator[DataRecord]:
    """Yield a record for each source of each protected task. Rows that several tasks share count once."""
    families, names = defaultdict(list), {task.name for task in tasks}
    for task in tasks:
        is_mode = task.own_answers and task.name != task.family and task.name.rpartition("/")[0] in names
        if not task.whole and not is_mode:
            families[task.family].append(task)
    for name, members in families.items():
        given = data.protected.get(name, members[0])
        is_inherited = isinstance(given, Task)
        spec = given if isinstance(given, ProtectedTask) else ProtectedTask([] if is_inherited else given)
        own = {role: rows for role, rows in (("validation", spec.watch), ("held_out", spec.eval)) if rows is not None}
        of_path = [role for role in ROLES if role not in own]
        for rows, roles in [(spec.path, of_path), *((rows, [role]) for role, rows in own.items())]:
            keys = {role: [item.row_key for task in members for item in getattr(task, role)] for role in roles}
            counts = {role: len(found) for role, found in keys.items()}
            record = _record(name, rows, counts, (key for found in keys.values() for key in found))
            record.is_inherited = is_inherited
            is_cut = any(task.is_cut and not task.are_own_words for task in members)
            record.may_be_seen = "held_out" in roles and is_cut and not members[0].was_learnt
            yield record


def _benchmarks(evaluator: Evaluator) -> Iterator[DataRecord]:
    for benchmark in evaluator.benchmarks.all:
        keys = [question.group for question in benchmark.questions]
        yield _record(benchmark.name, benchmark.settings.path, {"benchmark": len(keys)}, keys)


def _settings(args: Any, data: Any, has_trained: bool) -> dict[str, Any]:
    """Return the main settings and those that are not at their defaults, by the names of their flags."""
    found = {name: getattr(args, name) for name in (*_OF_JUDGING, *(_OF_TRAINING if has_trained else ()))}
    found |= {name: value for name, value in _changed(args).items() if not _INCIDENTAL.fullmatch(name)}
    if not has_trained:
        unused = {item.name for item in fields(TrainingArguments)} - {"bf16", "fp16"} | {"method", "rho"}
        found = {name: value for name, value in found.items() if name not in unused}
    for key, specs in (("protect", data.protected), ("benchmarks", data.benchmarks)):
        own = {name: spec for name, spec in specs.items() if is_dataclass(spec) and not isinstance(spec, Task)}
        found[key] = {name: _changed(spec, but=("watch", "eval")) for name, spec in own.items()}
    return dict(_flattened(map_secrets(found, lambda _: HIDDEN)))


def _changed(settings: Any, but: Iterable[str] = ()) -> dict[str, Any]:
    """Return the fields that are not at their defaults. `TrainingArguments` turns some from `None` to `False`."""
    defaults = {item.name: item.default for item in fields(settings) if item.init and item.default is not MISSING}
    values = {name: getattr(settings, name, default) for name, default in defaults.items() if name not in but}
    return {
        name: value
        for name, value in values.items()
        if value != defaults[name] and not (value is False and defaults[name] is None)
    }


def _flattened(settings: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", _plain(value)


def _plain(value: Any) -> Any:
    """Return a setting as a JSON value. An object is only named, since its text could hold anything."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, str | Path) or type(value).__module__ == "torch":
        return _CREDENTIALS.sub("", text) if "://" in (text := str(value)) else text
    if isinstance(value, float):
        return float(value) if np.isfinite(value) else str(value)
    if value is None or isinstance(value, int):
        return value
    return str(getattr(value, "__name__", type(value).__name__))
