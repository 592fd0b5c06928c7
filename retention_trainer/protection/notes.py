"""Warnings that are shown when they arise, and again in the report."""

import logging

from ..report.terminal import printable

logger = logging.getLogger("retention_trainer")


class Notes:
    def __init__(self, is_main_process: bool) -> None:
        self.is_main_process = is_main_process
        self.warnings: list[str] = []

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            if self.is_main_process:
                logger.warning("Warning: %s", printable(message))

    def warn_about(self, names: list[str], message: str) -> None:
        """Warn once for all the tasks that share a problem."""
        if names:
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            self.warn(f"{', '.join(names[:8])}{more}: {message}")
