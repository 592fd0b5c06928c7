"""Keeping access tokens out of `training_args.bin`, out of what loggers get, and off the terminal."""

import re
from collections.abc import Callable
from copy import copy
from typing import Any, Self

#: The keys, at any depth of a run's settings, whose values are secret.
SECRET_KEYS = ("token", "hub_token", "use_auth_token", "proxies")
HIDDEN = "<HIDDEN>"


class Secret(str):
    """Text that works as it is, is shown as `HIDDEN`, and is pickled as `None`."""

    def __repr__(self) -> str:
        return repr(HIDDEN)

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return type(None), ()

    def __deepcopy__(self, _: object) -> Self:
        return self


def map_secrets(settings: Any, replace: Callable[[str], Any], is_secret: bool = False) -> Any:
    """Return a copy of nested dicts with `replace` applied to each secret."""
    if type(settings) is dict:
        return {key: map_secrets(value, replace, is_secret or key in SECRET_KEYS) for key, value in settings.items()}
    return replace(settings) if is_secret and isinstance(settings, str) else settings


def mark_secrets(args: Any) -> None:
    """Make each secret of some `TrainingArguments` a `Secret`, in place."""
    for name, value in vars(args).items():
        if name in ("hub_token", "model_init_kwargs", "processor_kwargs"):
            setattr(args, name, map_secrets(value, Secret, name in SECRET_KEYS))


def without_model_token(args: Any) -> Any:
    """Return another trainer's `args` with no token in `model_init_kwargs`, which its `to_dict` gives to loggers."""
    mark_secrets(args)
    if (public := map_secrets(given := getattr(args, "model_init_kwargs", None), lambda _: None)) != given:
        args = copy(args)  # The user may load another model with the original.
        args.model_init_kwargs = public
    return args


def without_secrets(words: list[str]) -> list[str]:
    """Return a command line with `HIDDEN` for the value of each flag that may hold a secret."""
    keys = rf"\b({'|'.join(SECRET_KEYS)})\b"
    shown = []
    for before, word in zip(["", *words], words, strict=False):
        flag, _, value = word.partition("=") if word.startswith("--") else (before, "", word)
        is_secret = re.search(keys, flag) or (flag.endswith("kwargs") and re.search(keys, value))
        is_value = value and flag.startswith("--") and "=" not in flag
        shown.append(word.removesuffix(value) + HIDDEN if is_secret and is_value else word)
    return shown
