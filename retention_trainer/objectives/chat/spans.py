"""Which parts of a rendered conversation carry the loss, and the check that the template wrote all of them.

An assistant turn's span runs from where the model would begin to write to the token that stops it. It is broken
wherever the template puts another turn's words, as Gemma 4 does with a tool's result.
"""

import re
from collections import defaultdict
from itertools import accumulate
from os.path import commonprefix
from typing import Any, NamedTuple

from ...data.examples import Example
from ...errors import InputError, ignoring
from .pieces import CALL, MARKER, TEXT, Marked, Piece
from .template import OTHER_TEMPLATE, PLACEHOLDER, PLACEHOLDER_TURN, ChatTemplate
from .turns import as_object, function_of, split_thought, turns_to_learn

Span = tuple[int, int]
NO_STOP = "the chat template ends an earlier answer with no token that stops generation"
_WORDS_SOUGHT = 200


class _Place(NamedTuple):
    start: int
    end: int
    piece: Piece


def supervised_spans(chat: ChatTemplate, text: str, example: Example, cut: int) -> list[Span]:
    """Return the supervised parts of `text`, the rendered example. Turns that begin past `cut` are left out."""
    wanted = turns_to_learn(example)
    return _plain_spans(chat, text, example, wanted) or _marked_spans(chat, text, example, wanted, cut)


def _plain_spans(chat: ChatTemplate, text: str, example: Example, wanted: list[int]) -> list[Span]:
    """Return the spans without rendering again, if the turns are just words that `text` has in the usual frames."""
    turns = example.messages
    if example.template_inputs or any(len(turn) > 2 for turn in turns):
        return []
    frames, contents = chat.frames(tuple(turn["role"] for turn in turns)), [turn["content"] for turn in turns]
    parts = [part for pair in zip(frames, [*contents, ""], strict=False) for part in pair]
    if len(frames) != len(turns) + 1 or "".join(parts) != text:
        return []
    ends, spans = list(accumulate(map(len, parts))), []
    for index in wanted:
        answer, closing = contents[index], _through_first_stop(chat, frames[index + 1])
        if not closing or answer != answer.strip() or split_thought(answer)[2]:
            return []
        spans.append((ends[2 * index], ends[2 * index + 1] + closing))
    return spans


def _through_first_stop(chat: ChatTemplate, text: str) -> int:
    """Return where the first stop token in `text` ends, or 0 if it has none."""
    return sum(min(((text.index(token), len(token)) for token in chat.stops if token in text), default=()))


def _marked_spans(chat: ChatTemplate, text: str, example: Example, wanted: list[int], cut: int) -> list[Span]:
    conversation = _Conversation(chat, text, example)
    spans: list[Span] = []
    for index in wanted:
        if spans and spans[-1][1] >= cut:
            break
        spans += conversation.spans(index, spans[-1][1] if spans else 0)
    return spans


class _Conversation:
    def __init__(self, chat: ChatTemplate, text: str, example: Example) -> None:
        self.chat, self.text, self.example, self.inputs = chat, text, example, example.template_inputs
        self.marked = Marked(example.messages)
        if (unmarked := self.marked.locate(chat.render(self.marked.messages, self.inputs))) != text:
            self.marked.move(unmarked, text)
        self.pieces: dict[int, list[Piece]] = defaultdict(list)
        for piece in self.marked.pieces:
            self.pieces[piece.turn].append(piece)
            if not piece.words and not piece.places and piece.kind != CALL:
                example.remarks.add(f"the chat template leaves out a {piece.kind} turn")
        # A call's name may come again above its result, so only the first counts.
        places = (_Place(*at, p) for p in self.marked.pieces for at in p.places[: 1 if p.kind == CALL else None])
        self.places = sorted(places, key=lambda place: place[:2])
        self.positions: dict[int, list[int]] = defaultdict(list)
        for position, place in enumerate(self.places):
            self.positions[place.piece.turn].append(position)

    def spans(self, index: int, floor: int) -> list[Span]:
        """Return a turn's spans, none of which begins before `floor`."""
        for piece in self.pieces[index]:
            self._check_written(piece)
        spans: list[Span] = []
        for position in self.positions[index]:
            if not spans:
                start = max(self._start(index, position), floor)
            elif self._follows_a_break(position):
                start = self.places[position].start
            else:
                start = spans.pop()[0]
            is_last = position + 1 not in self.positions[index] or self._follows_a_break(position + 1)
            spans.append((start, self._end(index, position) if is_last else start))
        self._check_arguments(index, "".join(self.text[start:end] for start, end in spans))
        return spans

    def _follows_a_break(self, position: int) -> bool:
        """Whether another turn's words, or a call's stop token and so its result, come before this piece."""
        previous, place = self.places[position - 1 : position + 1]
        has_stopped = any(token in self.text[previous.end : place.start] for token in self.chat.stops)
        return previous.piece.turn != place.piece.turn or (
            has_stopped and previous.piece.kind == CALL != place.piece.kind
        )

    def _check_written(self, piece: Piece) -> None:
        if not piece.places:
            remark = f"the chat template leaves out the {piece.kind} of earlier turns by design, so it is not learnt"
            if piece.kind == CALL or not (remark in self.example.remarks or self._is_written_when_last(piece)):
                raise _fault("leaves out", piece.kind, piece.turn)
            self.example.remarks.add(remark)
        elif piece.kind != CALL:
            if len(piece.places) > 1:
                raise _fault("repeats", piece.kind, piece.turn)
            written = self.text[slice(*piece.places[0])]
            if written != piece.words and "".join(written.split()) != "".join(piece.words.split()):
                raise _fault("escapes or changes", piece.kind, piece.turn)

    def _is_written_when_last(self, piece: Piece) -> bool:
        return piece.marker in self.chat.render(self.marked.messages[: piece.turn + 1], self.inputs)

    def _check_arguments(self, index: int, supervised: str) -> None:
        """Refuse a rendering that lacks the words of a call's arguments. Their syntax is each template's own."""
        for call in self.example.messages[index].get("tool_calls") or ():
            arguments = function_of(call).get("arguments")
            arguments = as_object(arguments) or arguments if isinstance(arguments, str) else arguments
            is_escaped = arguments and not (self.chat.forms.takes_object or self.chat.forms.takes_string)
            words = list(dict.fromkeys(_words(arguments)))[:_WORDS_SOUGHT]
            if not all(word in supervised for word in words) or (is_escaped and '{\\"' in supervised):
                raise _fault("leaves out or escapes", "call's arguments", index)

    def _start(self, index: int, position: int) -> int:
        """Return where the model begins to write: after what the template puts before any plain answer."""
        first, turn = self.places[position], self.example.messages[index]
        if [piece.kind for piece in self.pieces[index]] == [TEXT] and turn["content"].startswith(first.piece.words):
            return first.start
        # Only what follows the previous piece is compared, since templates rewrite earlier turns.
        previous = self.places[position - 1] if position else None
        floor = previous.end if previous else 0
        own = self.text[floor : first.end]

        def since_previous(rendered: str) -> str:
            if previous and previous.piece.marker in rendered:
                return MARKER.sub("", rendered.partition(previous.piece.marker)[2])
            return MARKER.sub("", rendered)[floor:]

        header = since_previous(self._swapped(index)[0])
        length = len(commonprefix([header, own]))
        if length < len(header) and index > 0:
            # The placeholder got an empty thinking block where the real turn thinks; the tags are the model's.
            prompt = since_previous(self.chat.render(self.marked.messages[:index], self.inputs, open_turn=True))
            length = min(length, len(prompt)) if own.startswith(prompt) else length
        name = len(first.piece.words) if first.piece.kind == CALL else 0
        return min(floor + length, first.start - name)

    def _swapped(self, index: int) -> tuple[str, str]:
        """Return what is rendered before and after a plain answer in this turn's place."""
        before, after = self.marked.messages[:index], self.marked.messages[index + 1 :]
        with ignoring(InputError):
            rendered = self.chat.render([*before, PLACEHOLDER_TURN, *after], self.inputs)
            return rendered.partition(PLACEHOLDER)[::2]
        # Some templates refuse a tool's result that follows no call.
        return self.chat.render([*before, PLACEHOLDER_TURN], self.inputs).partition(PLACEHOLDER)[::2]

    def _end(self, index: int, position: int) -> int:
        """Return where the first stop token after a piece ends, or else where the template closes the turn."""
        last, following = self.places[position], self.places[position + 1 : position + 2]
        gap = self.text[last.end : following[0].start if following else None]
        if length := _through_first_stop(self.chat, gap):
            return last.end + length
        if not following or self.example.messages[following[0].piece.turn]["role"] != "assistant":
            self.example.remarks.add(NO_STOP)
        elif last.piece.kind != CALL:  # The template joins this answer to the next one.
            return last.end
        if last.piece.kind == CALL:
            tail = MARKER.sub("", self._swapped(index)[1]).removeprefix(self.chat.turn_end)
            return min(len(self.text) - len(commonprefix([tail[::-1], self.text[::-1]])), last.end + len(gap))
        closing = next(iter(self.chat.added_tokens(gap)), self.chat.turn_end)
        match = re.match(rf"\s*{re.escape(closing)}", gap)
        return last.end + (match.end() if match else 0)


def _words(value: Any) -> list[str]:
    if isinstance(value, dict):
        return _words([*value, *value.values()])
    if isinstance(value, list):
        return [word for item in value for word in _words(item)]
    return re.findall("[A-Za-z0-9]+", str(value)) if type(value) in (str, int) else []


def _fault(verb: str, piece: str, index: int) -> InputError:
    return InputError(
        f"the chat template {verb} the {piece} of turn {index + 1}, so the model would not learn it as written. "
        f"Remove it from the row, or {OTHER_TEMPLATE}."
    )
