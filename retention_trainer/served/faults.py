"""What is wrong in how a server serves its model. Faults explain a verdict, which only the answers decide."""

from collections.abc import Iterator, Sequence

from ..data.examples import Example
from ..objectives.base import Objective
from ..objectives.chat.calls import read_calls
from .client import Server
from .prompts import Prompt
from .transcripts import Transcriber, Transcript

#: A written token is not the server's likeliest if that has this much more log-probability.
_BEYOND_A_TIE = 0.01
_WORD = " a"


def context_limit(server: Server, longest: Prompt | None, objective: Objective) -> int | None:
    """Return the length to which the server cuts a prompt as long as `longest`, or `None` if it reads one whole.

    Two made-up prompts differ only in their length. The server counts as many more tokens in the long one as the old
    model does, whatever its template is, unless it has cut that one.
    """
    is_chat = longest is not None and longest.is_chat

    def made_up(place: str, words: int) -> Prompt:
        turn = {"role": "user", "content": "a" + _WORD * words}
        return Prompt.of(Example(place, [turn], 1, from_strings=not is_chat), objective)

    short = made_up("a first request", 0)
    least = server.first_reply(short).prompt_tokens
    if longest is None:
        return None
    words = max(len(longest.row) - len(short.row), 0) // (len(made_up("", 1).row) - len(short.row))
    long = made_up(f"a prompt as long as that of {longest.place}, {len(longest.row):,} tokens", words)
    assert objective.writer is not None
    most = server.reply(long, objective.writer.answer_room(long.row)).prompt_tokens
    return most if least and most and most - least < len(long.row) - len(short.row) else None


def faults(transcripts: Sequence[Transcript], limit: int | None, transcriber: Transcriber) -> list[str]:
    """Name each fault, with its evidence and its fix. `limit` is the server's `context_limit`."""
    return [
        *_of_prompts([one for one in transcripts if one.reply.prompt_tokens], limit),
        *_of_endings(transcripts, transcriber),
        *_of_decoding(transcripts),
    ]


def _of_prompts(counted: list[Transcript], limit: int | None) -> Iterator[str]:
    whole = [one for one in counted if limit is None or len(one.prompt.row) <= limit]
    if limit is not None:
        yield (
            f"Its context cuts prompts: it read {limit:,} tokens of a long one, and {len(counted) - len(whole):,} of "
            f"the {len(counted):,} prompts have more. Give it a larger context."
        )
    if other := [one for one in whole if one.reply.prompt_tokens != len(one.prompt.row)]:
        first = other[0]
        what = "chat template" if first.prompt.is_chat else "tokenizer"
        is_one_more = all(one.reply.prompt_tokens == len(one.prompt.row) + 1 for one in other)
        yield (
            f"Its {what} is not the old model's: {len(other):,} of {len(whole):,} prompts have another length there, "
            f"such as {first.reply.prompt_tokens:,} tokens for {len(first.prompt.row):,} ({first.prompt.place}). "
            + ("It may add a second BOS token. " if is_one_more else "")
            + f"Serve the model with its own {what}."
        )


def _of_endings(transcripts: Sequence[Transcript], transcriber: Transcriber) -> Iterator[str]:
    if short := [one for one in transcripts if one.is_cut_short]:
        yield (
            f"Its context cuts answers: {len(short):,} of {len(transcripts):,} ran out of room, such as after "
            f"{short[0].reply.answer_tokens:,} of {short[0].room:,} tokens. Give it a larger context."
        )
    # The answers that have all of the old model's text, and so come to the place where that stopped.
    ended = [one for one in transcripts if one.old and one.old[-1] in transcriber.stops]
    reached = [one for one in ended if one.ids[: len(one.old) - 1] == one.old[:-1]]
    if (past := sum(one.ids != one.old for one in reached)) > max(len(reached) / 2, 1):
        stop = transcriber.tokenizer.convert_ids_to_tokens(reached[0].old[-1])
        yield (
            f"It has lost its stop token: {past:,} of the {len(reached):,} answers that repeat an old one go on past "
            f"its end. Have it stop at {stop}. If it does, the weights no longer write that token."
        )


def _of_decoding(transcripts: Sequence[Transcript]) -> Iterator[str]:
    unparsed = [one for one in transcripts if "tools" in one.prompt.body and one.reply.has_stopped]
    if unparsed := [one for one in unparsed if not one.reply.calls and read_calls(one.reply.text)]:
        yield (
            f"It returns calls as text in {len(unparsed):,} answers, where a client finds no tool_calls. Start it "
            "with a tool parser for this model."
        )
    if count := sum(map(_passes_over_the_likeliest, transcripts)):
        yield (
            f"It does not decode greedily at temperature 0: {count:,} of {len(transcripts):,} answers pass over its "
            "own likeliest token. Turn off its repetition penalty, unless users are meant to get it."
        )


def _passes_over_the_likeliest(found: Transcript) -> bool:
    tokens = found.reply.tokens
    return any(listed[text] < max(listed.values()) - _BEYOND_A_TIE for text, listed in tokens if text in listed)
