"""The part of a recording that a row speaks of: a span of time, and channels."""

import math
import re
from dataclasses import dataclass
from typing import Self

from ...errors import InputError, UnusableRow, ignoring
from ..examples import Cells, as_text

_STARTS = ("offset", "start", "start_time", "begin", "begin_time", "start_ts", "start_sec", "offset_ms", "start_ms")
_ENDS = ("end", "end_time", "stop", "end_ts", "end_sec", "end_ms")
_DURATIONS = ("duration", "duration_sec", "duration_ms")
_IN_SAMPLES = ("start_sample", "end_sample", "start_frame", "end_frame", "frame_offset")
_CHANNEL_NAMES = {"a": "0", "left": "0", "b": "1", "right": "1"}
#: Manifests round their times, so spans that differ by less than these seconds are the same.
_ROUNDING = 0.1
#: A segment may end this many seconds after its file, as one that is padded does.
_MOST_OVERRUN = 0.5


@dataclass
class Segment:
    """Times are in seconds. `None` stands for the file's start, the rest of the file, and all channels."""

    start: float | None = None
    duration: float | None = None
    channels: list[int] | None = None

    @classmethod
    def of(cls, cells: Cells) -> Self:
        cells.refuse(_IN_SAMPLES, 'Give "offset" and "duration" in seconds instead.')
        start, end, duration = (_seconds(cells, names) for names in (_STARTS, _ENDS, _DURATIONS))
        if end is not None and end >= 0:  # Kaldi ends a segment at -1, and NeMo gives it a duration of 0, to read on.
            duration = end - (start := start or 0.0)
            if duration <= 0:
                raise UnusableRow("the segment does not end after its start. Correct its times, or remove the row.")
        return cls(start, duration if duration and duration > 0 else None, _channels(cells))

    def span_in(self, seconds: float) -> tuple[float, float] | None:
        """Return the start and the end in a file that lasts `seconds`, or `None` for all of it."""
        start = self.start or 0.0
        end = seconds if self.duration is None else start + self.duration
        # A duration alone mostly just describes the file, and may be in whole seconds.
        if self.start is None and end > seconds - (1 if end.is_integer() else _ROUNDING):
            return None
        # A corpus that is already cut keeps each clip's times in the recording that it came from.
        if abs(end - start - seconds) < _ROUNDING and (not start or end > seconds + _ROUNDING):
            return None
        if not 0 <= start < seconds or end > seconds + _MOST_OVERRUN:
            raise UnusableRow(
                f"the segment from {start:g} to {end:g} s is not within the audio's {seconds:.1f} s. Give its times "
                "in seconds."
            )
        return start, min(end, seconds)


def _seconds(cells: Cells, names: tuple[str, ...]) -> float | None:
    """Return the time in the first of these columns that has one: a number, or as in `01:02:03.5`."""
    for name in names:
        if text := as_text(cells.values.get(name), name).strip():
            seconds = math.nan
            with ignoring(ValueError):
                parts = reversed(text.replace(",", ".").split(":"))
                seconds = sum(float(part) * 60**power for power, part in enumerate(parts))
            if not math.isfinite(seconds):
                raise InputError(f'"{name}" is "{text}", which is not a time. Give seconds, or rename the column.')
            return seconds / 1000 if name.endswith("_ms") else seconds
    return None


def _channels(cells: Cells) -> list[int] | None:
    """Return the channels' numbers. Other text, such as `average` or a broadcaster's name, chooses none."""
    text = str(cells.values.get("channel", cells.values.get("channel_selector", ""))).strip("[] ").lower()
    names = [_CHANNEL_NAMES.get(name, name.removesuffix(".0")) for name in re.split(r"[,\s]+", text)]
    return list(map(int, names)) if all(map(str.isdecimal, names)) else None
