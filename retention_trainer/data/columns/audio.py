"""Rows of a recording, and what is said in it."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError, UnusableRow
from ..examples import AUDIO, Cells, Example, as_text

TRANSCRIPTS = ("text", "sentence", "transcription", "transcript", "completion")
MAX_AUDIO_BYTES = 2**27


def recording(cells: Cells) -> Example:
    """The payload is an audio file's bytes. `template_kwargs` has the row's `language`, if it names one."""
    payload = _audio_file(cells.first("audio", "file_name", "path"), cells.values.get("sampling_rate"), cells.folder)
    messages = [{"role": "user", "content": AUDIO}]
    if cells.has_column(*TRANSCRIPTS):
        if not (text := as_text(cells.first(*TRANSCRIPTS), "text").strip()):
            raise UnusableRow('"text" is empty. Fill it in, or remove the row.')
        messages.append({"role": "assistant", "content": text})
    language = as_text(cells.values.get("language"), "language").strip()
    return cells.example(
        messages=messages, payload=payload, template_kwargs={"language": language} if language else {}
    )


def _audio_file(cell: Any, rate: Any, folder: Path) -> bytes:
    if hasattr(cell, "get_all_samples"):  # What `datasets` decodes a cell to.
        cell = {"array": cell["array"], "sampling_rate": cell["sampling_rate"]}
    if isinstance(cell, dict):
        rate = cell.get("sampling_rate", rate)
        cell = next((cell[key] for key in ("array", "bytes", "path") if cell.get(key) is not None), None)
    if isinstance(cell, bytes):
        return cell
    if not isinstance(cell, str | os.PathLike):
        return _as_wav(cell, rate)
    try:
        if (size := (folder / cell).stat().st_size) <= MAX_AUDIO_BYTES:
            return (folder / cell).read_bytes()
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read the audio ({error}). Correct its path, relative to the data file.") from error
    raise InputError(f"the audio has {size:,} bytes, and the most is {MAX_AUDIO_BYTES:,}. Cut it into shorter clips.")


def _as_wav(cell: Any, rate: Any) -> bytes:
    from scipy.io import wavfile

    try:
        samples, rate = np.asarray(cell), int(rate)
        is_sound = samples.ndim in (1, 2) and samples.dtype.kind in "if" and rate > 0
    except (TypeError, ValueError):
        is_sound = False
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
def _opened(file: bytes) -> Iterator[Any]:
    import soundfile

    try:
        with soundfile.SoundFile(io.BytesIO(file)) as sound:
            yield sound
    except soundfile.SoundFileError as error:
        raise InputError("the audio is damaged, or of an unknown kind. Save it as WAV, FLAC, Ogg or MP3.") from error
