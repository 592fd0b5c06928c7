"""The objective. It trains the backbone, and takes the pooling and any later layers from sentence-transformers."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, normalize
from transformers import AutoModel
from transformers.models.auto import modeling_auto

from ...config import RetentionConfig
from ...data.columns.pairs import query_and_passages
from ...data.examples import Example, digest
from ...data.files.lines import Record
from ...errors import InputError, require_extra
from ...modeling.loading import ModelSource, pretrained
from ...modeling.sentence_transformers import is_sentence_transformer, later_modules, settings_in, stored_files
from ..model_hooks import incomparable
from ..rows import Output, Row, ScoredRow, pad, to_device
from ..values import Compared, PredictsValues, ValueOutput, old_values
from .retrieval import SCALE, Search, ndcg, texts_of
from .saving import KeepsSentenceFiles

#: A pass is split in two where its texts become this many times shorter, as queries are than passages.
SHORTER = 3


class Embedding(KeepsSentenceFiles, PredictsValues):
    name = "embedding"
    model_class = AutoModel
    model_types = modeling_auto.MODEL_MAPPING_NAMES
    needs_naming = True
    can_be_sharded = False
    has_labels = False
    read_columns = staticmethod(query_and_passages)
    metrics: ClassVar = {"ndcg@10": ndcg}
    probes_distance = True

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        require_extra("embedding", "sentence_transformers")
        super().__init__(processor, model_config, args, collator)
        self._width = model_config.get_text_config().hidden_size
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # BERT's own pooler is never used.

    def meet(self, model: Any) -> None:
        super().meet(model)
        self._most_tokens = self.max_length
        if is_sentence_transformer(model):
            self._use(
                {name: getattr(model, name) for name in ("max_seq_length", "prompts", "default_prompt_name")}, []
            )
        else:
            self._use(settings_in(self.sentence_files), later_modules(self.sentence_files, self._width))
        self._modules_key = digest(_described(self._later or list(model)[1:]))

    def _use(self, settings: dict[str, Any], later: list[Any]) -> None:
        """`later` has the modules after the backbone, or none if the model runs them itself."""
        longest = settings.get("max_seq_length") or getattr(self.processor, "model_max_length", self._most_tokens)
        self.max_length, self._is_lower_case = min(self._most_tokens, longest), settings.get("do_lower_case", False)
        self._prompt = (settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or ""
        self._later = later
        if self._prompt and not all(getattr(module, "include_prompt", True) for module in later):
            raise InputError("the model's pooling leaves its default prompt out, which is not supported. Unset one.")

    def compare_with(self, new: ModelSource, old_name: str) -> None:
        super().compare_with(new, old_name)
        self._new_files = stored_files(new, self.args.model_init_kwargs)
        shipped = self.with_processor(new.processor(self.processor_class) or self.processor)
        if _size(shipped._later) != _size(self._later):
            raise incomparable(new, "vectors' size is not that", old_name)
        parts = {"max_seq_length": "max_length", "default prompt": "_prompt", "do_lower_case": "_is_lower_case"}
        changed = [name for name, own in parts.items() if getattr(self, own) != getattr(shipped, own)]
        changed += ["pooling, Dense or Normalize"] * (_described(self._later) != _described(shipped._later))
        self.new_differences = [f"sentence-transformers: another {name}" for name in changed]

    def with_processor(self, processor: Any) -> Self:
        other = super().with_processor(processor)
        other._use(settings_in(self._new_files), later_modules(self._new_files, self._width))
        return other

    def load(self, source: ModelSource) -> Any:
        torch.manual_seed(self.args.seed)  # BERT's unused pooler may be drawn at random.
        return source.with_adapter(source.load_backbone(self.model_class)[0])

    def add_context(self, examples: list[Example], source: list[Example] | None) -> None:
        """A pair gets another's passage as a negative for good, so that its loss does not depend on its batch."""
        pairs = [example for example in examples if len(example.parts) > 1]
        passages = list(dict.fromkeys(example.parts[1] for example in pairs))
        matches = {tuple(example.parts[:2]) for example in pairs}
        for example in pairs:
            turns = (passages[(example.input_key + step) % len(passages)] for step in range(len(passages)))
            wrong = (text for text in turns if (example.parts[0], text) not in matches)
            example.context = next(wrong, None) if len(example.parts) == 2 else None

    def encode(self, example: Example) -> Row:
        texts = example.parts[:1] if example.is_unlabelled else [*example.parts, *filter(None, [example.context])]
        texts = [(self._prompt + text).lower() if self._is_lower_case else self._prompt + text for text in texts]
        tokens = self.require_tokenizer()(texts, truncation=True, max_length=self.max_length)
        if any(one.overflowing for one in (tokens.encodings or ())[: len(example.parts)]):
            example.remarks.add(f"a text is cut to {self.max_length:,} tokens, by max_length or the model's limit.")
        if not all(tokens["input_ids"]):
            raise InputError("a text has no tokens. Fill it in, or remove the row.")
        return Row.of([id_ for ids in tokens["input_ids"] for id_ in ids], list(map(len, tokens["input_ids"])))

    def _inputs(self, texts: Sequence[np.ndarray]) -> dict[str, Tensor]:
        ids = pad(texts, getattr(self.tokenizer, "pad_token_id", None) or 0)
        return {"input_ids": ids, "attention_mask": pad([[1] * len(text) for text in texts], 0)}

    def _vectors(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        """Return vectors of length 1. `model` may be wrapped for DDP."""
        if not self._later:
            return normalize(model(dict(inputs))["sentence_embedding"].float())
        features = {"token_embeddings": model(**inputs).last_hidden_state.float(), **inputs}
        for module in self._later:
            features = module.to(features["token_embeddings"].device)(features)
        return normalize(features["sentence_embedding"].float())

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        texts = [text for row in rows for text in texts_of(row)]
        longest, device, vectors = max(map(len, texts)), pretrained(model).device, dict[int, Tensor]()
        for are_short in (False, True):
            if chosen := [n for n, text in enumerate(texts) if (SHORTER * len(text) < longest) == are_short]:
                inputs = {
                    name: to_device(ids, device) for name, ids in self._inputs([texts[n] for n in chosen]).items()
                }
                vectors.update(zip(chosen, self._vectors(model, inputs), strict=True))
        in_order = torch.stack([vectors[number] for number in range(len(texts))])
        return list(map(_output, rows, in_order.split([len(row.labels) for row in rows])))

    def compare(self, rows: Sequence[ScoredRow], values: list[np.ndarray], class_name: str | None) -> list[Compared]:
        return Search(rows).compare(_stored(rows), values)

    def figures(self, rows: Sequence[ScoredRow], values: list[np.ndarray]) -> dict[str, float]:
        old, search = _stored(rows), Search(rows)
        cosine = np.concatenate(old) @ np.concatenate(values) / sum(len(row.labels) for row in rows)
        figures = {"cosine_to_old": float(cosine)} if np.isfinite(cosine) else {}
        if all(search.right):
            figures["ndcg_on_old_index"] = ndcg(list(map(list, search.rankings(values, old))), search.right)
        return figures

    def example_predictions(self) -> list[Any]:
        return [[0], [1]]

    def prediction_name(self, prediction: Any) -> str:
        return f"passage {prediction[0] + 1}"

    def collate(self, records: list[Record]) -> dict[str, Tensor]:
        """The queries come first, and then each passage once. `positives` has each query's place among those."""
        texts = [texts_of(Row.of(record["input_ids"], record["labels"])) for record in records]
        passages = {text.tobytes(): text for own in texts for text in own[1:] or own}
        positives = [list(passages).index(own[:2][-1].tobytes()) for own in texts]
        return self._inputs([*(own[0] for own in texts), *passages.values()]) | {"positives": torch.tensor(positives)}

    def adapt(self, model: Any) -> None:
        self.args.remove_unused_columns = False  # The collator reads `labels`, which the model does not.

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        """As in `MultipleNegativesRankingLoss`, each query picks its passage from among all the batch's."""
        vectors = self._vectors(model, {name: batch[name] for name in ("input_ids", "attention_mask")})
        count = len(batch["positives"])
        return cross_entropy(SCALE * vectors[:count] @ vectors[count:].T, batch["positives"]), {}

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        return [self.name, self._modules_key]

    def show(self, row: Row) -> str:
        query, *passages = (self.tokenizer.decode(ids.tolist(), skip_special_tokens=True) for ids in texts_of(row))
        others = "".join(f" and not {text}" for text in passages[1:])
        return f"{query} «{passages[0] if passages else 'its old vector'}»{others}"


def _output(row: Row, vectors: Tensor) -> ValueOutput:
    """The distance is 1 minus the cosine to the old vector. It is also the loss of a text alone."""
    distance = (vectors - old_values(row, vectors).reshape(vectors.shape)).square().sum(-1).mean() / 2
    if len(vectors) == 1:
        return ValueOutput.of_row(distance, vectors, distance)
    # An unrelated passage, with a cosine of 0, is always among the negatives.
    logits = torch.cat([SCALE * vectors[1:] @ vectors[0], vectors.new_zeros(1)])
    return ValueOutput.of_row(-logits.log_softmax(-1)[0], vectors, distance)


def _stored(rows: Sequence[ScoredRow]) -> list[np.ndarray]:
    return [row.old_values for row in rows if row.old_values is not None]


def _described(modules: list[Any]) -> list[object]:
    return [[repr(module), [weight.float().sum().item() for weight in module.parameters()]] for module in modules]


def _size(modules: list[Any]) -> int:
    return [module.get_embedding_dimension() for module in modules if hasattr(module, "get_embedding_dimension")][-1]
