"""Rows of a recording, and what is said in it."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, UnusableRow, ignoring
from ..examples import AUDIO, Cells, Example, as_text
from ..files.paths import exists, listed_path
from .segments import Segment

TRANSCRIPTS = ("text", "sentence", "transcription", "transcript", "completion")
MAX_AUDIO_BYTES = 2**27
_FILES = ("audio", "file_name", "path", "audio_filepath", "audio_path", "wav")
_LANGUAGES = ("language", "lang", "source_lang", "locale")
#: Common Voice's columns about the speaker and the review, which change nothing that is said.
_ABOUT_THE_CLIP = ("up_votes", "down_votes", "age", "gender", "accent", "accents", "variant", "sentence_domain")


def recording(cells: Cells) -> Example:
    """Read a row into an audio file's bytes as the payload, with any `language` in `template_kwargs`."""
    file = _audio_file(_audio_cell(cells), cells.values.get("sampling_rate"), cells.folder)
    payload = _cut(file, Segment.of(cells)) or _whole(file)
    cells.values.asked.update(_ABOUT_THE_CLIP)
    messages = [{"role": "user", "content": AUDIO}]
    if cells.has_column(*TRANSCRIPTS):
        if not (text := as_text(cells.first(*TRANSCRIPTS), "text").strip()):
            raise UnusableRow('"text" is empty. Fill it in, or remove the row.')
        messages.append({"role": "assistant", "content": text})
    language = next(filter(None, (as_text(cells.values.get(name), name).strip() for name in _LANGUAGES)), "")
    if cells.values.get("target_lang") not in (None, "", language):
        cells.refuse(["target_lang"], "Only transcripts are learnt. Remove the rows that are translations.")
    return cells.example(
        messages=messages, payload=payload, template_kwargs={"language": language} if language else {}
    )


def _audio_cell(cells: Cells) -> Any:
    """Return the row's audio. In an `audiofolder`, its column may have any name that ends in `_file_name`."""
    own = [] if cells.has_column(*_FILES) else [name for name in cells.values if name.endswith("_file_name")]
    if len(own) > 1 and "audio_file_name" not in own:
        raise InputError(f"{' and '.join(own)} each name a file. Choose one, as in columns: {{audio: {own[0]}}}.")
    return cells.first(*_FILES, "audio_file_name", *own)


def _audio_file(cell: Any, rate: Any, folder: Path) -> bytes | Path:
    if hasattr(cell, "get_all_samples"):  # What `datasets` decodes a cell to.
        cell = {"array": cell["array"], "sampling_rate": cell["sampling_rate"]}
    if isinstance(cell, dict):
        rate = cell.get("sampling_rate", rate)
        cell = next((cell[key] for key in ("array", "bytes", "path") if cell.get(key) is not None), None)
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str | os.PathLike):
        return _as_wav(cell, rate)
    # Common Voice's tables give only the name of a file in `clips`.
    paths = (listed_path(start, cell) for start in (folder, folder / "clips"))
    if (path := next(filter(exists, paths), None)) is None:
        raise InputError(f"cannot read the audio (no {folder / cell}). Correct its path, relative to the data file.")
    return path


def _whole(file: bytes | Path) -> bytes:
    if isinstance(file, bytes):
        return file
    try:
        if (size := file.stat().st_size) <= MAX_AUDIO_BYTES:
            return file.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the audio ({error}). Correct its path, relative to the data file.") from error
    raise InputError(
        f"the audio has {size:,} bytes, and the most is {MAX_AUDIO_BYTES:,}. Cut it into shorter clips, or give each "
        'row an "offset" and a "duration".'
    )


def _cut(file: bytes | Path, segment: Segment) -> bytes | None:
    """Return a segment as a file of its own, without reading the rest. `None` means that it is the whole file."""
    if segment == Segment():
        return None
    with _opened(file) as sound:
        span = segment.span_in(seconds := sound.frames / sound.samplerate)
        channels = segment.channels if sound.channels > 1 else None
        if span is None and channels is None:
            return None
        if channels and max(channels) >= sound.channels:
            raise InputError(f'"channel" is {max(channels)}, and the audio has {sound.channels}. Count them from 0.')
        first, last = (round(time * sound.samplerate) for time in span or (0, seconds))
        if (last - first) * sound.channels * np.float32().nbytes > MAX_AUDIO_BYTES:
            raise UnusableRow(f"the segment lasts {(last - first) / sound.samplerate:.0f} s. Cut it, or remove it.")
        # An MP3's frame depends on those before it, so decoding starts a second early.
        start = sound.seek(max(first - sound.samplerate, 0))
        samples = sound.read(last - start, dtype="float32", always_2d=True)[first - start :]
        return _as_wav(samples[:, channels or slice(None)].mean(1), sound.samplerate)


def _as_wav(cell: Any, rate: Any) -> bytes:
    from scipy.io import wavfile

    is_sound = False
    with ignoring(TypeError, ValueError):
        samples, rate = np.asarray(cell), int(rate)
        is_sound = samples.ndim in (1, 2) and samples.dtype.kind in "if" and rate > 0
    if not is_sound:
        raise InputError('"audio" is not a path, a file\'s bytes, or {"array": SAMPLES, "sampling_rate": RATE}.')
    # Whole numbers are 16-bit samples, unless their own type says 32.
    kind = np.float32 if samples.dtype.kind == "f" else np.int32 if samples.dtype == np.int32 else np.int16
    is_by_channel = samples.ndim == 2 and len(samples) < samples.shape[1]
    wavfile.write(file := io.BytesIO(), rate, (samples.T if is_by_channel else samples).astype(kind))
    return file.getvalue()


def seconds_of(file: bytes) -> float:
    with _opened(file) as sound:
        return float(sound.frames / sound.samplerate)


def samples_of(file: bytes, rate: int) -> np.ndarray:
    """Return the sound in one channel, at this rate."""
    from scipy.signal import resample_poly

    with _opened(file) as sound:
        return resample_poly(sound.read(dtype="float32", always_2d=True).mean(1), rate, sound.samplerate)


@contextmanager
def _opened(file: bytes | Path) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(file) if isinstance(file, bytes) else file) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        raise InputError("the audio is damaged, or of an unknown kind. Save it as WAV, FLAC, Ogg or MP3.") from error
