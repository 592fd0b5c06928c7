"""Which rows count as one: those with the same text but for spaces, case and end punctuation, or the same tokens."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, groupby

import numpy as np
import xxhash
from scipy.cluster.hierarchy import DisjointSet

from ..data.examples import digest
from ..data.folding import squeezed, without_end_punctuation
from ..objectives.base import Objective
from .task import Item

WHAT_COUNTS_AS_ONE = (
    "Rows count as one if they differ only in spaces, letter case or end punctuation, become the same tokens, share "
    "a group_by value, or are cut from one long text."
)


class Clusters:
    """Some rows, joined through any chain of near-duplicates. A cluster is named by its smallest `input_key`.

    A row that has no text, because it was given as tokens or stored without a `text_key`, is also compared with the
    others by what their tokens decode to.
    """

    def __init__(self, items: list[Item], objective: Objective) -> None:
        self._items, self._tokenizer = items, objective.tokenizer
        self.has_textless = any(item.text_key is None for item in items)
        #: For each key, the `input_key` of one row that has it.
        self._owners: dict[int, int] = {}
        links: Iterator[tuple[int, int]] = ((key, item.input_key) for item in items for key in self._keys(item))
        if self.has_textless:
            textless = {key for item, key in zip(items, self._decoded_keys, strict=True) if item.text_key is None}
            decoded = ((key, one) for key, ones in self._by_decoded_key.items() if key in textless for one in ones)
            links = chain(links, decoded)
        joined = DisjointSet(item.input_key for item in items)
        for key, input_key in links:
            joined.merge(self._owners.setdefault(key, input_key), input_key)
        self._names = _smallest(joined)

    def of(self, item: Item) -> int:
        return self._names[item.input_key]

    def near(self, other: Item) -> set[int]:
        """Return the clusters that have a near-duplicate of a row from elsewhere."""
        keys = self.keys(other)
        found = self._by_decoded_key.get(keys[-1], []) if other.text_key is None else []
        return {self._names[one] for one in found + [self._owners[key] for key in keys if key in self._owners]}

    def keys(self, other: Item) -> list[int]:
        """Return the hashes that `near` looks up. That of the decoded tokens, if it is needed, comes last."""
        decoded = self._decoded_key(other) if self.has_textless or other.text_key is None else None
        return [*self._keys(other), *([] if decoded is None else [decoded])]

    def known_keys(self, for_textless: bool) -> list[int]:
        """Return the hashes by which `near` can find anything: for rows that have a text, or `for_textless` too."""
        return [*self._owners, *(self._by_decoded_key if for_textless else ())]

    def merge_groups(self, items: list[Item]) -> None:
        """Make one group of the groups that have rows of one cluster among `items`."""
        joined, first = DisjointSet(item.group for item in items), dict[int, int]()
        for item in items:
            joined.merge(first.setdefault(self.of(item), item.group), item.group)
        names = _smallest(joined)
        for item in items:
            item.group = names[item.group]

    def _keys(self, item: Item) -> Iterator[int]:
        """Yield hashes, any one of which makes two rows near-duplicates if they share it."""
        yield item.input_key
        if item.text_key is not None:
            yield item.text_key
        if len(item.row.input_ids) or item.row.payload:
            seed = xxhash.xxh3_64_intdigest(_other_inputs(item))
            for ids in (self._input_ids(item), item.row.input_ids):
                yield xxhash.xxh3_64_intdigest(ids.tobytes(), seed)

    def _input_ids(self, item: Item) -> np.ndarray:
        """Return the tokens of the prompt, or of the whole row if it has none."""
        row = item.row
        # A plain text that opens with several special tokens would seem to have them as its prompt.
        if not row.has_prompt or (item.question is None and item.input_key != digest(row.prompt_ids)):
            return row.input_ids
        end = row.answer_start
        return row.input_ids[: end + self._splits_a_token(item, end)]

    def _splits_a_token(self, item: Item, end: int) -> bool:
        """Whether the answer's first token holds the end of the question, as it may where no template parts them."""
        if not item.question or end == len(item.row) or self._tokenizer is None:
            return False
        ids = item.row.input_ids
        first = self._tokenizer.decode(ids[end : end + 1].tolist()).strip()
        if not item.question.endswith(tuple(first[:size] for size in range(1, len(first) + 1))):
            return False
        before, question = (
            self._tokenizer.decode(ids[:end].tolist(), skip_special_tokens=True),
            squeezed(item.question),
        )
        return squeezed(before) != question and squeezed(before + first).startswith(question)

    @cached_property
    def _decoded_keys(self) -> list[int | None]:
        return list(map(self._decoded_key, self._items))

    @cached_property
    def _by_decoded_key(self) -> dict[int, list[int]]:
        input_keys = defaultdict(list)
        for item, key in zip(self._items, self._decoded_keys, strict=True):
            if key is not None:
                input_keys[key].append(item.input_key)
        return input_keys

    @cached_property
    def _special_ids(self) -> set[int]:
        return {id_ for id_, token in self._tokenizer.added_tokens_decoder.items() if token.special}

    @cached_property
    def _vocabulary_size(self) -> int:
        return len(self._tokenizer) if hasattr(self._tokenizer, "added_tokens_decoder") else 0

    def _decoded_key(self, item: Item) -> int | None:
        """Return the `text_key` of the decoded tokens, or `None` if they do not decode to a text."""
        ids = self._input_ids(item).tolist()
        if not ids or min(ids) < 0 or max(ids) >= self._vocabulary_size:
            return None
        question, parts = squeezed(item.question or ""), list[object]()
        for is_special, run in groupby(ids, self._special_ids.__contains__):
            if is_special:
                parts += run
            elif "\ufffd" in (text := squeezed(self._tokenizer.decode(list(run)))):
                return None
            elif text:
                # The question's end is not the text's, if the template closes a turn with ordinary words.
                pieces = text.rsplit(question, 1) if question else [text]
                parts.append(without_end_punctuation(without_end_punctuation(question).join(pieces)))
        return digest(["decoded", parts, xxhash.xxh3_64_intdigest(_other_inputs(item))])


def _smallest(joined: DisjointSet) -> dict[int, int]:
    return {key: name for subset in joined.subsets() for name in [min(subset)] for key in subset}


def _other_inputs(item: Item) -> bytes:
    """Return the payload, unless it is just the tokens' types, a byte for each."""
    return b"" if len(item.row.payload) == len(item.row.input_ids) else item.row.payload
