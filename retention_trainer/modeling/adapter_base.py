"""The model that an adapter goes on: what the adapter records of it, and what stands in if that is gone."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from peft import PeftConfig, PeftModel
from transformers.utils import CONFIG_NAME

from ..errors import InputError, require_format
from .names import ModelName, locate_model

#: Beside an adapter: the subfolder of its base on the hub, for which `adapter_config.json` has no key.
BASE_NAME = "base_model.json"


def recorded_base(config: PeftConfig, extra: Path | None) -> ModelName | None:
    """Return the base that an adapter's config and its `BASE_NAME` file name."""
    if not (name := config.base_model_name_or_path):
        return None
    saved = {} if extra is None else json.loads(extra.read_bytes())
    if extra is not None:
        require_format(saved.get("format_version"), 1, str(extra))
    base = ModelName.of(name, {"revision": config.revision, "subfolder": saved.get("subfolder")})
    return ModelName(locate_model(base.path, Path())) if Path(base.path).expanduser().is_dir() else base


def choose_base(
    adapter: str, recorded: ModelName | None, old: ModelName | None, init_kwargs: dict[str, Any]
) -> tuple[ModelName, str | None]:
    """Return the model to put an adapter on, and what a report has to say of it. `old` is the old model's base."""
    if recorded and old and recorded.path == old.path:
        # Most trainers record neither, so an adapter without them is no sign that it was trained on `main`.
        filled = replace(
            old, subfolder=recorded.subfolder or old.subfolder, revision=recorded.revision or old.revision
        )
        if filled == old:
            note = f"The adapter records its base only as {recorded}, so it was put on {old}."
            return old, None if recorded == old else note
    cause = "is not there"
    try:
        found = recorded.file(CONFIG_NAME, init_kwargs) if recorded else None
    except (OSError, ValueError) as error:
        found, cause = None, f"cannot be read ({str(error).splitlines()[0].rstrip('.')})"
    if recorded and found:
        # A revision has several names, and all of them lead to one folder of the hub's cache.
        other = old.file(CONFIG_NAME, init_kwargs) if old else None
        if other is None or other.parent.samefile(found.parent):
            return recorded, None
        return (
            recorded,
            f"The adapter was put on the base that it records, {recorded}. The old model has another, {old}.",
        )
    fault = f"its base, {recorded}, {cause}" if recorded else "it records no base"
    if old is None:
        raise InputError(
            f"{adapter}: {fault}. Set base_model_name_or_path in its adapter_config.json or, to check or repair it, "
            "name the base with --old."
        )
    return old, f"The adapter was put on {old}, since {fault}. The verdict holds only if it was trained on that model."


def origin_of(model: Any, init_kwargs: dict[str, Any] | None = None) -> ModelName:
    """Return where a model, or the one under its adapter, was loaded from. Its path is empty if it was not."""
    if (known := getattr(model, "loaded_from", None)) is not None:
        return known
    name = getattr(model, "name_or_path", "")
    return ModelName.of(name, init_kwargs) if name else ModelName("")


def record_base(model: PeftModel, init_kwargs: dict[str, Any] | None = None) -> None:
    """Have an adapter's config name the model that is under it.

    A loaded model does not know its revision. If another trainer has loaded it, `init_kwargs` tell.
    """
    config, base = model.active_peft_config, origin_of(model, init_kwargs)
    if hasattr(model, "loaded_from"):
        config.base_model_name_or_path, config.revision = base.path, base.revision
    elif base.path and config.revision is None and base != ModelName(model.name_or_path):
        model.get_base_model().loaded_from = base
        record_base(model)


def save_base(model: Any, folder: Path) -> None:
    """Write what an adapter's config cannot say of its base."""
    if isinstance(model, PeftModel) and (subfolder := origin_of(model).subfolder):
        text = json.dumps({"format_version": 1, "subfolder": subfolder}, indent=2)
        (folder / BASE_NAME).write_text(text + "\n", encoding="utf-8")
