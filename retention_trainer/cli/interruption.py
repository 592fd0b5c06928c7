"""Ctrl-C and SIGTERM: training saves a checkpoint first, and the command then says how to go on."""

import os
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType

from ..errors import Interrupted
from ..secrets import without_secrets


class Interruption:
    """Holds a signal back while `is_deferred`, for the training loop to act on. A second signal always acts at once.

    Attributes:
        signal: The one that has come, or 0.
        resume_flags: What to add to the command so that it goes on. `None` while there is nothing to go on from.
    """

    def __init__(self) -> None:
        self.signal, self.is_deferred = 0, False
        self.resume_flags: list[str] | None = None
        self._signalled_at = 0.0

    @contextmanager
    def handling_signals(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(setattr, self, "is_deferred", False)
            if threading.current_thread() is threading.main_thread():  # Only the main thread may set a signal handler.
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            yield

    def _handle(self, number: int, _: FrameType | None) -> None:
        # A launcher passes on the Ctrl-C that this process has had already, so a repeat within a second is ignored.
        if self.signal and time.monotonic() - self._signalled_at < 1:
            return
        is_first, self.signal, self._signalled_at = not self.signal, number, time.monotonic()
        if not (is_first and self.is_deferred):
            raise Interrupted(number)
        os.write(2, b"\nSaving the work so far, and then stopping. Interrupt again to stop at once.\n")

    def advice(self, words: list[str]) -> str:
        """Say how to go on with the command that `words` gave."""
        if self.resume_flags is None:
            return "Interrupted, with no checkpoint to resume from."
        command = shlex.join(["retention-trainer", *without_secrets(words), *self.resume_flags])
        launcher = ", under the same launcher" * ("LOCAL_RANK" in os.environ)
        return f"Interrupted. To go on{launcher}:\n  {command}"
