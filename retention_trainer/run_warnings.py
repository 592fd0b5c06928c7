"""Warnings that are shown when they arise, and again in the report."""

import logging
from collections import Counter, defaultdict

from .text import printable

logger = logging.getLogger("retention_trainer")
#: Ends a warning whose remedy depends on how the run ends.
SEE_THE_REPORT = "The report says what to try."
#: How often one piece of advice is logged, as more tasks come to need it.
MOST_REPEATS = 3
#: The most warnings that are logged, since thousands of tasks may each have one. The report has them all.
MOST_LOGGED = 50


class RunWarnings:
    """Logs each warning once, on the main process, and keeps it in `messages`."""

    def __init__(self, is_main_process: bool) -> None:
        self.is_main_process = is_main_process
        self.messages: list[str] = []
        #: For each task, why it may not be held.
        self.advice: dict[str, list[str]] = defaultdict(list)
        self._warned: set[str] = set()
        self._times_advised: Counter[str] = Counter()

    def advise(self, names: list[str], message: str) -> None:
        """Keep a message for each task's part of the report, and warn of it the first few times."""
        names = [name for name in names if message not in self.advice[name]]
        for name in names:
            self.advice[name].append(message)
        if names and self._times_advised[message] < MOST_REPEATS:
            self._times_advised[message] += 1
            self.warn_about(names, message)

    def say(self, message: str) -> None:
        """Warn once of something about this launch, which is no part of the report."""
        if self.is_main_process and message not in self._warned:
            logger.warning("Warning: %s", printable(message))
        self._warned.add(message)

    def warn(self, message: str) -> None:
        if message in self._warned:
            return
        self._warned.add(message)
        self.messages.append(message)
        if self.is_main_process and len(self.messages) <= MOST_LOGGED:
            logger.warning("Warning: %s", printable(message))
        elif self.is_main_process and len(self.messages) == MOST_LOGGED + 1:
            logger.warning("Warning: there are more. The report has them all.")

    def warn_about(self, names: list[str], message: str) -> None:
        """Warn once for all the tasks that share a problem."""
        if names:
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            self.warn(f"{', '.join(names[:8])}{more}: {message}")
