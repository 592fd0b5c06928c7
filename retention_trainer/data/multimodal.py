"""Conversations that may show images."""

from typing import Any

import pyarrow as pa

from ..errors import InputError
from .conversations import IMAGE_COLUMNS, conversation_or_text
from .dialects import CALLS, TEXT_PARTS, THOUGHT_PARTS, words_of
from .examples import Cells, Example
from .nested import parsed
from .urls import linked_image

#: Stands for an image in a turn's text: Unicode's object replacement character.
IMAGE = "\ufffc"
_TURN_COLUMNS = ("messages", "conversations", "prompt", "completion")
_IMAGE_PARTS = ("image", "image_url", "input_image", "image_path")
_IMAGE_KEYS = ("image", "path", "url", "image_url", "value", "content")
_FILES = pa.schema({"file": pa.large_binary()})


def multimodal_conversation(cells: Cells) -> Example:
    """Read a row whose images are in a column or in its turns. Unplaced images begin the first user turn."""
    columns = [cells.values.pop(name) for name in IMAGE_COLUMNS if name in cells.values]
    given, *others = [cell for cell in columns if not isinstance(cell, list | str) or cell] or [[]]
    if others:
        raise InputError('the row has both "image" and "images". Put them all in one.')
    if isinstance(given, str) and given.startswith("["):
        given = parsed(given, "images")
    listed = given if isinstance(given, list) else [given]
    parts: list[Any] = []
    for name in filter(cells.values.__contains__, _TURN_COLUMNS):
        turns = parsed(cells.values[name] or [], name) if name in _TURN_COLUMNS[:2] else cells.values.peek(name)
        cells.values[name] = [_with_places(turn, parts) for turn in turns] if isinstance(turns, list) else turns
    example = conversation_or_text(cells)

    if listed and not parts:
        if not (asked := [turn for turn in example.messages if turn["role"] == "user"]):
            raise InputError('the row has an image and no question about it. Add a "prompt" or a user turn.')
        parts = [None] * len(listed)
        # LLaVA's data marks the place in the text.
        for turn in asked:
            turn["content"] = turn["content"].replace("<image>", IMAGE)
        if not any(IMAGE in turn["content"] for turn in asked):
            asked[0]["content"] = IMAGE * len(listed) + asked[0]["content"]
    places = sum(turn["content"].count(IMAGE) for turn in example.messages)
    if places != len(parts) or parts.count(None) != len(listed):
        count = len(listed) + len(parts) - parts.count(None)
        raise InputError(f"the row has {count} images, and its turns have places for {places}. Make them agree.")
    if any(IMAGE in turn["content"] for turn in example.messages if turn["role"] == "assistant"):
        raise InputError("an assistant turn has an image, and the model writes text alone. Move it to a user turn.")
    if parts:
        rest = iter(listed)
        files = [linked_image(next(rest) if part is None else part, cells.folder) for part in parts]
        example.payload = pa.record_batch([pa.array(files, pa.large_binary())], schema=_FILES).serialize().to_pybytes()
    return example


def image_files(payload: bytes) -> list[bytes]:
    return pa.ipc.read_record_batch(pa.py_buffer(payload), _FILES)["file"].to_pylist() if payload else []


def _with_places(turn: Any, images: list[Any]) -> Any:
    """Return the turn with `IMAGE` for each image part. Append each to `images`, as `None` if a column has it."""
    if not isinstance(turn, dict) or not isinstance(turn.get("content"), list):
        return turn
    parts = []
    for part in turn["content"]:
        kind = part.get("type") if isinstance(part, dict) else "text"
        if kind in _IMAGE_PARTS:
            images.append(next(filter(None, map(part.get, _IMAGE_KEYS)), None))
            parts.append({"type": "text", "text": IMAGE})
        elif kind in TEXT_PARTS:
            words = words_of(part)
            parts.append({"type": "text", "text": words.replace(IMAGE, "")})
        elif kind in (*THOUGHT_PARTS, *CALLS):
            parts.append(part)
        else:
            raise InputError('a turn has a part whose "type" is neither "text" nor "image". Change or remove it.')
    return turn | {"content": parts}
