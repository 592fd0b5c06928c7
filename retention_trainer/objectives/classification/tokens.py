"""Taggers, such as for named entities. `Row.labels` has a word's tag at its first token.

A file speaks only of the types that it has. Its `O` may stand for any other type of the old model's, and the old
model says which. A protected row's payload lists the classes of its file's types.
"""

from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import accumulate
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForTokenClassification
from transformers.models.auto import modeling_auto

from ...config import RetentionConfig
from ...data.columns.spans import SPANS
from ...data.columns.tagged import TAGS, tagged_words
from ...data.examples import Cells, Example
from ...data.files.lines import Record
from ...errors import InputError, require_extra
from ..rows import CUT, IGNORED, Output, Row, ScoredRow, pad, to_device
from ..values import Compared, PredictsValues, ValueOutput, old_values
from .entities import BIO, IOB1, OUTSIDE, entities, f1, in_scheme, only_types, scheme_of, type_of
from .growing import GrowingHead

#: In `Row.labels`: a token that begins no word, and a word whose tag only the old model gives.
NO_WORD, UNTAGGED = -1, -2


class TokenClassification(GrowingHead, PredictsValues):
    name = "token_classification"
    model_class = AutoModelForTokenClassification
    model_types = modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES
    architecture = "ForTokenClassification"
    peft_task = "TOKEN_CLS"
    metrics: ClassVar = {"f1": f1}
    class_columns = (*TAGS, *SPANS)

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        require_extra("token-classification", "seqeval")
        super().__init__(processor, model_config, args, collator)
        self.max_length = min(self.max_length, getattr(processor, "model_max_length", self.max_length))
        self._target_classes: list[int] | None = None

    def read_columns(self, cells: Cells) -> Example:
        return tagged_words(cells, self._offsets)

    def _offsets(self, text: str) -> list[tuple[int, int]]:
        return self.require_tokenizer()(text, return_offsets_mapping=True, verbose=False)["offset_mapping"]

    def _tags(self, example: Example, scheme: str | None = None) -> list[str]:
        """Return the row's tags, by default in the model's scheme."""
        tags = example.label if isinstance(example.label, list) else []
        if example.tokenised:
            return [self.classes.names[self.classes.number(tag, old_only=False)] for tag in tags if tag != IGNORED]
        names = self.classes.names[: self.classes.old_count] or self.classes.names
        return in_scheme(tags, scheme or scheme_of(names), names)

    def _classes_of(self, tags: Iterable[str]) -> list[int]:
        """Return `O`, and every class of the types of these tags."""
        types = {type_of(self.classes.names[n]) for tag in tags if (n := self.classes.find(tag)) is not None}
        return [number for number, name in enumerate(self.classes.names) if type_of(name) in types | {OUTSIDE}]

    def survey(self, target: Iterable[Example]) -> list[str]:
        places: dict[str, str] = {}
        scheme = None
        if not self.classes.names:  # A backbone takes the target's scheme.
            target = list(target)
            scheme = scheme_of({str(tag) for one in target if isinstance(one.label, list) for tag in one.label})
        for example in target:
            places = dict.fromkeys(self._tags(example, BIO if scheme == IOB1 else scheme), example.place) | places
        messages = self.add_classes(places.items())
        self._target_classes = self._classes_of(places)
        self.names_old_classes = set(self._target_classes) >= set(range(self.classes.old_count))
        return messages

    def add_context(self, examples: list[Example], source: list[Example] | None) -> None:
        classes = source and self._classes_of({tag for one in source for tag in self._tags(one)})
        for example in examples:
            example.context = classes

    def encode(self, example: Example, old_only: bool = False) -> Row:
        ids, labels = self._given_tokens(example) if example.tokenised else self._tokenise(example, old_only)
        if all(label == NO_WORD for label in labels):
            raise InputError("no word of the row has a token. Fill it in, or remove the row.")
        row = Row.of(ids, [UNTAGGED if example.is_unlabelled and n != NO_WORD else n for n in labels])
        return row if example.context is None else row.with_tensors({"classes": torch.tensor(example.context)})

    def encode_protected(self, example: Example) -> Row:
        return self.encode(example, old_only=True)

    def _given_tokens(self, example: Example) -> tuple[list[int], list[int]]:
        assert example.tokenised and isinstance(example.label, list)
        real = np.flatnonzero(example.tokenised.get("attention_mask") or np.ones(len(example.label)))
        if len(real) > self.max_length:
            example.remarks.add(CUT)
        ids, labels = (
            np.array(own)[real[: self.max_length]] for own in (example.tokenised["input_ids"], example.label)
        )
        return ids.tolist(), np.where(labels == IGNORED, NO_WORD, labels).tolist()

    def _tokenise(self, example: Example, old_only: bool) -> tuple[list[int], list[int]]:
        tokenizer, words, text = self.require_tokenizer(), example.parts, example.text or ""
        if text == " ".join(words):
            if not getattr(tokenizer, "add_prefix_space", True):  # It would join the words, with no space between.
                words = [" " * bool(index) + word for index, word in enumerate(words)]
            tokens = tokenizer(words, is_split_into_words=True, truncation=True, max_length=self.max_length)
            owners = tokens.word_ids()
        else:  # A text with spans keeps its own spacing, as the model will meet it.
            tokens = tokenizer(text, truncation=True, max_length=self.max_length)
            ends = list(accumulate(words, lambda end, word: text.index(word, end) + len(word), initial=0))[1:]
            owners = [
                None if word is None or start >= ends[-1] else bisect_right(ends, start)
                for word, (start, _) in zip(tokens.word_ids(), tokens.encodings[0].offsets, strict=True)
            ]
        if tokens.encodings[0].overflowing:
            example.remarks.add(CUT)
        tags = [] if example.is_unlabelled else self._tags(example)
        numbers = [self.classes.number(tag, old_only) for tag in tags] or [UNTAGGED] * len(words)
        pairs = zip(owners, [None, *owners], strict=False)
        return tokens["input_ids"], [NO_WORD if word in (None, before) else numbers[word] for word, before in pairs]

    def _spoken_of(self, row: Row, stray: Collection[str]) -> list[int]:
        """Return the classes that the row's file has; for the target, without its `stray` types."""
        if row.payload:
            return row.tensors["classes"].tolist()
        names = self.classes.names
        return [number for number in self._target_classes or range(len(names)) if type_of(names[number]) not in stray]

    def _fitting(self, row: Row, old_count: int, stray: Collection[str] = ()) -> np.ndarray:
        """Return which classes each token's tag allows, in shape (tokens, classes)."""
        numbers = np.arange(len(self.classes.names))
        is_open = (numbers < old_count) & ~np.isin(numbers, self._spoken_of(row, stray))
        labels = row.labels[:, None]
        return (labels == numbers) | (is_open & (labels == self.classes.find(OUTSIDE)))

    def _inputs(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        ids = pad([row.input_ids for row in rows], getattr(self.tokenizer, "pad_token_id", None) or 0)
        return {"input_ids": ids, "attention_mask": pad([[1] * len(row) for row in rows], 0)}

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        inputs = {name: to_device(value, model.device) for name, value in self._inputs(rows).items()}
        logits = model(**inputs).logits.float()
        return [self._output(row, own[: len(row)], as_old) for row, own in zip(rows, logits, strict=True)]

    def _output(self, row: Row, logits: Tensor, as_old: bool) -> ValueOutput:
        """Return a row's loss and KL. Half of each is from its entities, which a mean over its words would drown."""
        count, device = self.scored_classes(row, len(row), as_old), logits.device
        log_probs = (logits[:, :count] if as_old else logits).log_softmax(-1)
        old = old_values(row, log_probs[:, :count]).reshape(len(row), count)
        is_word, outside = to_device(row.labels != NO_WORD, device), self.classes.find(OUTSIDE)
        if (row.labels == UNTAGGED).any():
            tags = old.argmax(-1)
            losses = -log_probs.gather(-1, tags[:, None]).squeeze(-1)
        else:
            tags = to_device(row.labels.astype(np.int64), device)
            fitting = self._fitting(row, count if row.payload else self.classes.old_count)
            allowed = to_device(fitting[:, : log_probs.shape[1]], device)
            losses = _loss_of_any(log_probs, self._with_iob1_starts(row, old.argmax(-1), allowed))
        in_entity = is_word if outside is None else is_word & (tags != outside)
        kls = (old.exp() * (old - log_probs[:, :count])).sum(-1)
        loss, kl = _mean(losses, is_word, in_entity), _mean(kls, torch.ones_like(is_word), in_entity)
        # The report needs the new classes too, to tell where they have taken a word.
        return ValueOutput.of_row(loss, log_probs, kl)

    def on_old_classes(self, row: ScoredRow, output: Output) -> Output | None:
        assert isinstance(output, ValueOutput)
        has_grown = row.old_values is not None and len(row.old_values) < len(output.values)
        return self._output(row, output.values.view(len(row), -1), as_old=True) if has_grown else None

    def _with_iob1_starts(self, row: Row, old_tags: Tensor, allowed: Tensor) -> Tensor:
        """Also allow `I-` for `B-` where the old model begins that entity so. Classes do not tell IOB1 from BIO."""
        names, words = self.classes.names, np.flatnonzero(row.labels != NO_WORD)
        starts = []  # Of each such entity: its token, the token of the word before, and its `I-` and `B-` classes.
        for earlier, word in zip([words[0], *words], words, strict=False):
            name = names[row.labels[word]]
            other = self.classes.find(f"I-{name[2:]}") if name.startswith("B-") else None
            is_apart = earlier == word or type_of(names[row.labels[earlier]]) != name[2:]
            if other is not None and other < allowed.shape[1] and is_apart:
                starts.append([word, earlier, other, row.labels[word]])
        if not starts:
            return allowed
        at, before, inside, begin = to_device(np.array(starts, np.int64), allowed.device).T
        continues = (before != at) & ((old_tags[before] == inside) | (old_tags[before] == begin))
        return allowed.index_put((at, inside), (old_tags[at] == inside) & ~continues)

    def compare(self, rows: Sequence[ScoredRow], values: list[np.ndarray], class_name: str | None) -> list[Compared]:
        names, compared = self.classes.names, []
        # Counted on these rows, so that a model that is only checked gets the same figures.
        stray = self.count_labels((row, row.old_values) for row in rows if not row.payload).stray
        for row, own in zip(rows, values, strict=True):
            is_word, is_tagged = row.labels != NO_WORD, not (row.labels == UNTAGGED).any()
            before, after = (np.array(one).reshape(len(row), -1)[is_word] for one in (row.old_values, own))
            classes = self._spoken_of(row, stray) if is_tagged else range(before.shape[1])
            spoken_of = {type_of(names[n]) for n in classes}
            numbers = (row.labels[is_word] if is_tagged else before.argmax(-1), before.argmax(-1), after.argmax(-1))
            tags = [only_types([names[n] for n in one], {class_name} if class_name else spoken_of) for one in numbers]
            right, old, new = map(entities, tags)
            sure = {span: float(np.exp(before[span[1] : span[2] + 1].max(-1).min())) for span in old}
            # What the new model gives the old one's tags.
            kept = np.exp(after[np.arange(len(after)), numbers[1]])
            now = {span: float(kept[span[1] : span[2] + 1].min()) for span in old}
            compared.append(Compared(tags[0], tags[1], tags[2]).by_findings(right, sure, new, now.__getitem__))
        return compared

    def classes_in(self, row: Row) -> Collection[str]:
        return {type_of(self.classes.names[number]) for number in row.labels if number >= 0} - {OUTSIDE}

    def example_predictions(self) -> list[Any]:
        return [[OUTSIDE, name] for name in self.classes.names]

    def prediction_name(self, prediction: Any) -> str:
        spans = (
            (kind, f"word {first + 1}" if first == last else f"words {first + 1} to {last + 1}")
            for kind, first, last in entities(prediction)
        )
        return ", ".join(f"{kind} at {where}" for kind, where in spans) or "no entity"

    def _row_of(self, record: Record) -> Row:
        real = np.flatnonzero(record.get("attention_mask", np.ones(len(record["input_ids"]))))
        ids, labels = (np.asarray(record[name])[real] for name in ("input_ids", "labels"))
        return Row.of(ids.tolist(), np.where(labels == IGNORED, NO_WORD, labels).tolist())

    def record(self, row: Row, training: bool) -> Record:
        labels = np.where(row.labels == NO_WORD, IGNORED, row.labels.clip(min=0))
        return {"input_ids": row.input_ids.tolist(), "labels": labels.tolist()}

    def check_collator(self) -> None:
        """Accept any collator, since the records are those of `DataCollatorForTokenClassification`."""

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        labels = pad([record["labels"] for record in records], IGNORED)
        return self._inputs(list(map(self._row_of, records))) | {"labels": labels}

    @property
    def _may_leave_out_classes(self) -> bool:
        return self.classes.old_count > 0 and self.classes.find(OUTSIDE) is not None

    def unlabelled_rows(self, target: Iterable[Record]) -> Iterable[Row] | None:
        return map(self._row_of, target) if self._may_leave_out_classes else None

    def missed_in(self, row: Row, old: np.ndarray) -> Collection[str]:
        found = np.reshape(old, (len(row.labels), -1)).argmax(-1)[row.labels == self.classes.find(OUTSIDE)]
        return {type_of(self.classes.names[number]) for number in found} - {OUTSIDE}

    def batch_rows(self, labels: Tensor, old: Any) -> list[tuple[Row, np.ndarray]]:
        pairs = zip(labels.tolist(), old["logits"].float().cpu().numpy(), strict=True)
        return [(Row.of(labels=own), logits) for own, logits in pairs]

    def batch_labels(self, labels: Tensor, old: Any, spoken_of: Collection[str]) -> Tensor:
        is_given = torch.tensor([type_of(name) in spoken_of for name in self.classes.names], device=labels.device)
        found = old["logits"].to(labels.device).masked_fill(is_given, -torch.inf).argmax(-1)
        return found.where(labels == self.classes.find(OUTSIDE), labels)

    @property
    def collator(self) -> Callable[..., Any]:
        adds_tags = self._may_leave_out_classes and self.args.uses_kl
        return self._collate_with_old_tags if adds_tags else super().collator

    def _collate_with_old_tags(self, records: list[Record]) -> dict[str, Tensor]:
        """Add `tag_shares`: for each word, how the old model shares it among the classes that its tag allows.

        Where that is not known, each of those classes has a 1.
        """
        batch = dict((self.user_collator or self.collate)(records))
        if self._target_classes is None or (self.names_old_classes and not self.stray_classes):
            return batch
        shares = torch.zeros(*batch["labels"].shape, len(self.classes.names))
        for own, mask, row in zip(shares, batch["attention_mask"], map(self._row_of, records), strict=True):
            fitting = torch.from_numpy(self._fitting(row, self.classes.old_count, self.stray_classes)).float()
            if (old := self.old_target_values(row)) is not None:
                log_probs = torch.tensor(old).reshape(len(row), -1)
                log_probs = torch.nn.functional.pad(log_probs, (0, fitting.shape[1] - log_probs.shape[1]))
                fitting = log_probs.masked_fill(fitting == 0, -1e9).softmax(-1) * fitting
            own[mask.bool()] = fitting
        return batch | {"tag_shares": shares}

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        if "tag_shares" not in batch:
            return super().target_loss(model, batch)
        outputs = model(**{name: value for name, value in batch.items() if name not in ("labels", "tag_shares")})
        log_probs, shares = outputs["logits"].float().log_softmax(-1), batch["tag_shares"].float()
        by_shares = (torch.special.xlogy(shares, shares) - shares * log_probs).sum(-1)
        losses = torch.where(shares.sum(-1) > 1.5, _loss_of_any(log_probs, shares > 0), by_shares)
        return losses.sum() / (batch["labels"] != IGNORED).sum().clamp(min=1), outputs

    def for_outside_loss(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """Return the batch with one tag for each word: the old model's likeliest of those that are allowed."""
        if "tag_shares" not in batch:
            return batch
        shares, labels = (batch := dict(batch)).pop("tag_shares"), batch["labels"]
        is_known = (labels != IGNORED) & (shares.sum(-1) <= 1.5)
        if model.training and (shares.sum(-1) > 1.5).any():
            raise InputError(
                "label smoothing and compute_loss_func would teach the old types as O, since the old model has not "
                "read the target. Remove them, or give the target as a file, a list or a Dataset of raw rows."
            )
        return batch | {"labels": shares.argmax(-1).where(is_known, labels)}

    def show(self, row: Row) -> str:
        ids = row.input_ids.tolist()
        tokens = self.tokenizer.convert_ids_to_tokens(ids) if self.tokenizer else map(str, ids)
        tags = (self.classes.names[number] if number >= 0 else OUTSIDE for number in row.labels)
        text = " ".join(token + f" «{tag}»" * (tag != OUTSIDE) for token, tag in zip(tokens, tags, strict=True))
        return text + " «the old model's tags»" * bool((row.labels == UNTAGGED).any())


def _loss_of_any(log_probs: Tensor, is_allowed: Tensor) -> Tensor:
    """Return minus the log of the probability that a token has one of its allowed classes."""
    return -log_probs.masked_fill(~is_allowed, -1e9).logsumexp(-1)


def _mean(values: Tensor, counted: Tensor, stressed: Tensor) -> Tensor:
    """Return the mean of two means: over the `counted` values, and over the `stressed` ones if there are any."""
    weights = counted / counted.sum() + stressed / stressed.sum().clamp(min=1)
    return (values.where(counted, 0) * weights).sum() / weights.sum()
