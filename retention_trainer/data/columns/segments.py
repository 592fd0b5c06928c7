"""The part of a recording that a row speaks of: a span of time, and channels."""

import math
import re
from dataclasses import dataclass
from typing import Self

from ...errors import InputError, UnusableRow
from ..examples import Cells, as_text
from ..nested import as_number

#: A column of times, as in `start`, `segment_end`, `startTime`, `offset_ms` and `End (s)`.
_TIME = re.compile(
    r"(?:(?:seg|segment|clip|audio|utt|utterance|time|frame(?=_offset))[ _]?)?"
    r"(?:(?P<start>offset|start|begin)|(?P<end>end|stop)|(?P<duration>duration))(?:[ _]?(?:time(?:stamp)?|ts))?"
    r"[ _(\[]*(?:s|secs?|seconds|(?P<ms>ms|millis|milliseconds)|(?P<samples>samples?|frames?))?[)\]]?"
)
_CHANNEL_NAMES = {"a": "0", "left": "0", "b": "1", "right": "1"}
#: Manifests round their times, so spans that differ by less than these seconds are the same.
_ROUNDING = 0.1
#: A segment may end this many seconds after its file, as one that is padded does.
_MOST_OVERRUN = 0.5


@dataclass
class Segment:
    """A part of a recording, in seconds. `None` stands for the file's start, the rest of it, and all channels."""

    start: float | None = None
    duration: float | None = None
    channels: list[int] | None = None

    @classmethod
    def of(cls, cells: Cells) -> Self:
        start, end, duration = map(_times(cells).get, ("start", "end", "duration"))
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


def _times(cells: Cells) -> dict[str, float]:
    """Return the `start`, `end` and `duration` that a row or its `audio` has: numbers, or as in `01:02:03.5`."""
    inner = audio if isinstance(audio := cells.values.peek("audio"), dict) else {}
    times: dict[str, float] = {}
    for name in sorted([*cells.values, *map(str, inner)], key=lambda name: name not in ("offset", "duration")):
        if not (match := _TIME.fullmatch(name.lower())):
            continue
        kind = next(kind for kind in ("start", "end", "duration") if match[kind])
        if kind in times or not (text := as_text(cells.values.get(name, inner.get(name)), name).strip()):
            continue
        if match["samples"] or name.startswith("frame"):
            raise InputError(f'"{name}" counts samples. Give seconds, or leave it out with columns: {{{name}: null}}.')
        parts = reversed(text.replace(",", ".").split(":"))
        if not math.isfinite(seconds := sum(as_number(part) * 60**power for power, part in enumerate(parts))):
            raise InputError(f'"{name}" is "{text}", which is not a time. Give seconds, or rename the column.')
        times[kind] = seconds / 1000 if match["ms"] else seconds
    return times


def _channels(cells: Cells) -> list[int] | None:
    """Return the channels' numbers. Other text, such as `average` or a broadcaster's name, chooses none."""
    text = str(cells.values.get("channel", cells.values.get("channel_selector", ""))).strip("[] ").lower()
    names = [_CHANNEL_NAMES.get(name, name.removesuffix(".0")) for name in re.split(r"[,\s]+", text)]
    return list(map(int, names)) if all(map(str.isdecimal, names)) else None
