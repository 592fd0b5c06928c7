"""The error that bad input raises."""

import errno
import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from .text import printable

logger = logging.getLogger("retention_trainer")
LESS_MEMORY = (
    "To train in less memory, lower per_device_train_batch_size and raise gradient_accumulation_steps, set "
    "gradient_checkpointing, use lora, or lower max_length. If the weights alone do not fit, quantize them or set "
    "device_map: auto in model_init_kwargs, or launch with FSDP."
)


class InputError(ValueError):
    """Something the user gave is wrong. The message names the place, the cause and the fix, and is safe to print.

    Args:
        message: As for `ValueError`, which it subclasses.

    Example:
        >>> try:
        ...     ProtectedTask("old.jsonl", tolerance=-1)
        ... except InputError as error:
        ...     print(error)
        tolerance is -1. Set it to a number above 0.
    """

    def __str__(self) -> str:
        return printable(super().__str__())


class UnusableRow(InputError):
    """A row has nothing to learn from, such as an empty answer. A few of these are dropped and counted."""


class Interrupted(KeyboardInterrupt):
    """A signal has ended the command."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class ignoring(suppress):
    """Suppress these errors in a block, and log each at the debug level with the place that ignored it."""

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool:
        if is_ignored := bool(super().__exit__(kind, error, traceback)):
            logger.debug("Ignored at %s:%d: %r", traceback.tb_frame.f_code.co_filename, traceback.tb_lineno, error)
        return is_ignored


@contextmanager
def located(place: str) -> Iterator[None]:
    """Put `place` in front of any `InputError` from code that does not know where its input came from."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{place}: {error}") from error.__cause__


def quoted(error: BaseException | str, kind: str | None = None) -> str:
    """Return the kind and the text of an error that user code or a model raised. The text may hold a row."""
    return f"{kind or type(error).__name__}: «{' '.join(str(error).replace('»', '>').split())}»"


def without_quoted(text: str) -> str:
    """Return `text` with only the kind of each error that is `quoted` in it, whole or clipped."""
    return re.sub(r": «[^»]*»?", "", text)


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the valid choice nearest to `word`, or lists them when they are few."""
    choices = list(choices)
    if nearest := get_close_matches(word, choices, n=1):
        return f'Did you mean "{nearest[0]}"?'
    if len(choices) <= 16:
        return f"Use one of: {', '.join(choices)}."
    return f'Remove it, or correct it (the nearest is "{get_close_matches(word, choices, n=1, cutoff=0)[0]}").'


def require_extra(extra: str, *modules: str) -> None:
    if missing := [name for name in modules if find_spec(name) is None]:
        raise InputError(f'{extra} needs {" and ".join(missing)}. Run: pip install "retention-trainer[{extra}]"')


def is_out_of_space(error: Exception) -> bool:
    """Whether a write found no room. safetensors only quotes the system's message, and `torch.save` drops it."""
    signs = [*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "iostream error", "unexpected pos"]
    return any(sign in str(error) for sign in signs)


def require_format(found: object, supported: int, place: str) -> None:
    if found != supported:
        raise InputError(
            f"{place}: its format is {found}, and this release reads {supported}. Upgrade retention-trainer."
        )


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. On a CPU, on MPS and in some kernels, torch raises a plain `RuntimeError`."""
    is_said = isinstance(error, RuntimeError) and re.search("can't allocate memory|out of memory", str(error))
    return bool(is_said) or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


@contextmanager
def advising_on_memory() -> Iterator[None]:
    """Add to an error of memory what would need less."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error) and LESS_MEMORY not in getattr(error, "__notes__", ()):
            error.add_note(LESS_MEMORY)
        raise


@contextmanager
def unless_unsupported(shortcut: str) -> Iterator[None]:
    """Leave a block that tries a `shortcut` if the model cannot be run that way, and log why."""
    try:
        yield
    except (RuntimeError, ValueError, IndexError, TypeError, KeyError, AttributeError) as error:
        # Out of memory does not mean unsupported, and the ordinary pass would need still more.
        if is_out_of_memory(error):
            raise
        logger.info("This model does not support %s: %r", shortcut, error)
