"""Embedding models. The backbone trains, and the pooling and any later layers come from sentence-transformers."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import datasets
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, softplus
from transformers import AutoModel
from transformers.models.auto import modeling_auto

from ...config import RetentionConfig
from ...data.columns.pairs import Texts, are_all_matches, query_and_passages
from ...data.examples import Example, digest
from ...data.files.lines import Record
from ...errors import InputError, require_extra
from ...modeling.loading import ModelSource, pretrained
from ...modeling.sentence_transformers import is_sentence_transformer, later_modules, settings_in, stored_files
from ..model_hooks import incomparable
from ..rows import Output, Row, ScoredRow, pad, to_device
from ..values import Compared, PredictsValues, ValueOutput, old_values
from .layout import Layout
from .retrieval import SCALE, Search, Vectors, compare_pairs, ndcg, spearman
from .saving import KeepsSentenceFiles
from .settings import Settings, give_prompts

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
    metrics: ClassVar = {"ndcg@10": ndcg, "spearman": spearman}
    features: ClassVar = {**KeepsSentenceFiles.features, "payload": datasets.Value("binary")}
    probes_kl = True

    def __init__(
        self, processor: Any, model_config: Any, args: RetentionConfig, collator: Callable[..., Any] | None = None
    ) -> None:
        require_extra("embedding", "sentence_transformers")
        super().__init__(processor, model_config, args, collator)
        self._width = model_config.get_text_config().hidden_size
        if args.ddp_find_unused_parameters is None:
            args.ddp_find_unused_parameters = True  # BERT's own pooler is never used.
        if args.ddp_broadcast_buffers is None:
            args.ddp_broadcast_buffers = False  # A second pass would overwrite buffers that the first one's graph has.
        #: Whether the target's pairs all have the score 1.
        self._target_matches = False
        #: In a copy that encodes rows for the new model, the old model's objective.
        self._old: Embedding | None = None

    def meet(self, model: Any) -> None:
        super().meet(model)
        self._most_tokens = self.max_length
        if is_sentence_transformer(model):
            self._use(Settings.of_model(model), [], list(model))
        else:
            self._use_files(self.sentence_files)
        #: The `similarity_fn_name` of the old model, and of the new one.
        self.similarities = [self._settings.similarity_fn_name] * 2
        self._modules = self._later or list(model)[1:]
        self._modules_key = digest(_described(self._modules))

    def meet_host(self, trainer: Any) -> None:
        give_prompts(trainer, self._settings)

    def _use_files(self, files: dict[str, bytes]) -> None:
        later = later_modules(files, self._width)
        self._use(Settings.of(settings_in(files)), later, later)

    def _use(self, settings: Settings, later: list[Any], modules: list[Any]) -> None:
        """Take a model's settings and `modules`. `later` has those after the backbone, unless the model runs them."""
        longest = settings.max_seq_length or getattr(self.processor, "model_max_length", self._most_tokens)
        self.max_length = settings.max_seq_length = min(self._most_tokens, longest)
        self._settings, self._later = settings, later
        self._pools_prompt = all(getattr(module, "include_prompt", True) for module in modules)

    def compare_with(self, new: ModelSource, old_name: str) -> None:
        super().compare_with(new, old_name)
        with new.reading("its sentence-transformers files"):
            self._new_files = stored_files(new, self.args.model_init_kwargs)
            shipped = self.with_processor(new.processor(self.processor_class) or self.processor)
            size = _size(shipped._later)
        if size != _size(self._modules):
            raise incomparable(new, "vectors' size is not that", old_name)
        self.similarities[1] = shipped._settings.similarity_fn_name
        changed = self._settings.differences(shipped._settings)
        if _described(self._modules) != _described(shipped._later):
            changed.append("another pooling, Dense or Normalize")
        self.new_differences = [f"sentence-transformers: {change}" for change in changed]

    def with_processor(self, processor: Any) -> Self:
        other = super().with_processor(processor)
        other._use_files(self._new_files)
        other._old = self
        return other

    def load(self, source: ModelSource) -> Any:
        torch.manual_seed(self.args.seed)  # BERT's unused pooler may be drawn at random.
        return source.with_adapter(source.load_backbone(self.model_class)[0])

    def survey(self, target: Iterable[Example]) -> list[str]:
        self._target_matches = are_all_matches(target)
        return []

    def add_context(self, examples: list[Example], source: list[Example] | None) -> None:
        """Fix what each row is ranked against, so that its loss does not depend on its batch.

        A pair that matches gets another's passage as a negative. A scored pair gets a pair with another score.
        """
        pairs = [example for example in examples if isinstance(example, Texts) and len(example.parts) > 1]
        known = [example for example in source or examples if isinstance(example, Texts)]
        all_match = are_all_matches(known) if source else self._target_matches and {1} == {one.score for one in known}
        matches = defaultdict[str, set[str]](set)
        for example in known:
            example.score = None if all_match else example.score
            matches[example.parts[0]].update(example.parts[1 : 1 + example.positives])
        passages = list(dict.fromkeys(example.parts[1] for example in pairs))
        for example in pairs:
            if example.score is not None:
                others = (one for one in _in_turn(pairs, example) if one.score not in (example.score, None))
                example.context = next(((*one.parts, one.query_prompt, one.score) for one in others), None)
                continue
            right, first = matches[example.parts[0]], 1 + example.positives
            example.parts[first:] = [text for text in example.parts[first:] if text not in right]
            wrong = (text for text in _in_turn(passages, example) if text not in right)
            example.context = "" if example.parts[first:] else next(wrong, "")

    def prompt(self, is_document: bool) -> str:
        return self._settings.prompt(is_document)

    def texts_of(self, example: Texts) -> tuple[list[tuple[str, bool, str | None]], int, list[float]]:
        """Return each text with its role and prompt, how many of them are the row's own, and the pairs' scores."""
        query, *passages = example.parts[:1] if example.is_unlabelled else example.parts
        texts = [(query, example.is_document, example.query_prompt), *((text, True, None) for text in passages)]
        own, scores = len(texts), [example.score] if passages and example.score is not None else []
        if scores and example.context:
            query, passage, prompt, score = example.context
            texts, scores = [*texts, (query, False, prompt), (passage, True, None)], [*scores, score]
        elif passages and example.context:
            texts.append((example.context, True, None))
        return texts, own, scores

    def encode(self, example: Example) -> Row:
        assert isinstance(example, Texts)
        texts, own, scores = self.texts_of(example)
        ids, prompt_lengths, cuts = zip(*(self._tokens(*text) for text in texts), strict=True)
        if cut := max(cuts[:own]):
            example.remarks.add(f"a text is cut to {cut:,} tokens, by max_length or the model's limit.")
        if name := self._settings.hidden_prompt:
            example.remarks.add(
                f'the model\'s "{name}" prompt is not used, as by encode_document. Name it "document".'
            )
        left_out = list(prompt_lengths) if any(prompt_lengths) else []
        layout = Layout(ids, example.positives if own > 1 else 1, scores, left_out)
        if self._old and (old_keys := Layout.of(self._old.encode(example)).keys) != layout.keys:
            layout.old_keys = old_keys
        return layout.row()

    def _tokens(self, text: str, is_document: bool, prompt: str | None) -> tuple[np.ndarray, int, int]:
        """Return the tokens with the prompt's, how many the pooling leaves out, and the limit if that cut them."""
        settings, tokenizer = self._settings, self.require_tokenizer()
        prompt = prompt or settings.prompt(is_document)
        own_limit = settings.document_length if is_document else settings.query_length
        limit = min(own_limit or self.max_length, self._most_tokens)

        def tokenised(text: str) -> Any:
            return tokenizer(text.lower() if settings.do_lower_case else text, truncation=True, max_length=limit)

        tokens = tokenised(prompt + text.removeprefix(prompt))  # A prompt that is typed into the row is not doubled.
        if not tokens["input_ids"]:
            raise InputError("a text has no tokens. Fill it in, or remove the row.")
        left_out = tokenised(prompt)["input_ids"] if prompt and not self._pools_prompt else []
        if left_out and left_out[-1] in tokenizer.all_special_ids:
            left_out.pop()
        is_cut = any(one.overflowing for one in tokens.encodings or ())
        return np.array(tokens["input_ids"]), len(left_out), limit if is_cut else 0

    def _inputs(self, prompted: Sequence[tuple[np.ndarray, int]]) -> dict[str, Any]:
        texts, prompt_lengths = zip(*prompted, strict=True)
        ids = pad(texts, getattr(self.tokenizer, "pad_token_id", None) or 0)
        mask = pad([[1] * len(text) for text in texts], 0)
        return {"input_ids": ids, "attention_mask": mask, "prompt_lengths": prompt_lengths}

    def _vectors(self, model: Any, batch: dict[str, Any]) -> Tensor:
        """Return the vectors of `_inputs`. `model` may be wrapped for DDP."""
        lengths, device, vectors = batch["prompt_lengths"], pretrained(model).device, dict[int, Tensor]()
        for length in sorted(set(lengths)):  # `Pooling` takes one prompt length for a whole pass.
            chosen = [number for number, own in enumerate(lengths) if own == length]
            inputs = {name: to_device(batch[name][chosen], device) for name in ("input_ids", "attention_mask")}
            vectors.update(zip(chosen, self._pooled(model, inputs, length), strict=True))
        stacked = torch.stack([vectors[number] for number in range(len(lengths))])
        if kept := self._settings.truncate_dim:  # Zeros, so that a cut vector can be compared with a whole one.
            stacked = stacked * (torch.arange(stacked.shape[1], device=stacked.device) < kept)
        return normalize(stacked) if self._settings.similarity_fn_name == "cosine" else stacked

    def _pooled(self, model: Any, inputs: dict[str, Tensor], prompt_length: int) -> Tensor:
        features: dict[str, Any] = inputs | ({"prompt_length": prompt_length} if prompt_length else {})
        if not self._later:
            return model(features)["sentence_embedding"].float()
        features["token_embeddings"] = model(**inputs).last_hidden_state.float()
        for module in self._later:
            features = module.to(features["token_embeddings"].device)(features)
        return features["sentence_embedding"].float()

    def forward(self, model: Any, rows: Sequence[Row], as_old: bool = False) -> list[Output]:
        layouts = list(map(Layout.of, rows))
        texts = [text for layout in layouts for text in layout.prompted]
        longest, vectors = max(len(ids) for ids, _ in texts), dict[int, Tensor]()
        for are_short in (False, True):
            if chosen := [n for n, (ids, _) in enumerate(texts) if (SHORTER * len(ids) < longest) == are_short]:
                inputs = self._inputs([texts[n] for n in chosen])
                vectors.update(zip(chosen, self._vectors(model, inputs), strict=True))
        in_order = torch.stack([vectors[number] for number in range(len(texts))])
        return list(map(_output, rows, layouts, in_order.split([len(row.labels) for row in rows])))

    def _of_both(self, rows: Sequence[ScoredRow], values: list[np.ndarray]) -> tuple[Vectors, Vectors]:
        old = Vectors.of(rows, [row.old_values for row in rows if row.old_values is not None], self.similarities[0])
        return old, Vectors.of(rows, values, self.similarities[1])

    def compare(self, rows: Sequence[ScoredRow], values: list[np.ndarray], class_name: str | None) -> list[Compared]:
        old, new = self._of_both(rows, values)
        return compare_pairs(rows, old, new) if _are_scored(rows) else Search(rows).compare(old, new)

    def figures(self, rows: Sequence[ScoredRow], values: list[np.ndarray]) -> dict[str, float]:
        old, new = self._of_both(rows, values)
        cosine = torch.cosine_similarity(torch.cat(old.rows), torch.cat(new.rows)).mean().item()
        figures = {"cosine_to_old": cosine} if np.isfinite(cosine) else {}
        if not _are_scored(rows) and all((search := Search(rows)).right):
            figures["ndcg_on_old_index"] = ndcg(list(map(list, search.rankings(new, old))), search.right)
        return figures

    def default_metric_for(self, row: Row) -> str:
        return "spearman" if _are_scored([row]) else "ndcg@10"

    def example_predictions(self) -> list[Any]:
        return [[0], [1]]

    def trial_predictions(self, rows: Sequence[Row]) -> list[Any]:
        return [0.0, 1.0] if _are_scored(rows) else self.example_predictions()

    def prediction_name(self, prediction: Any) -> str:
        return f"passage {prediction[0] + 1}" if isinstance(prediction, list) else f"{prediction:.3g}"

    def record(self, row: Row, training: bool) -> Record:
        return super().record(row, training) | {"payload": row.payload}

    def collate(self, records: list[Record]) -> dict[str, Any]:
        """Batch the queries, then the scored pairs' other texts in the same order, or else each passage once.

        `positives` marks each row's own passages, and `matches` also those that another row gives the same query.
        """
        rows = [Layout.of(Row.of(one["input_ids"], one["labels"], one["payload"])) for one in records]
        queries = [row.prompted[0] for row in rows]
        if any(row.scores and not (self._target_matches and row.scores == [1]) for row in rows):
            scores = torch.tensor([row.scores[0] if row.scores else torch.nan for row in rows])
            return self._inputs([*queries, *(row.prompted[:2][-1] for row in rows)]) | {"scores": scores}
        candidates = [row.prompted[1:] or row.prompted for row in rows]
        passages = {text[0].tobytes(): text for own in candidates for text in own}
        places = {key: place for place, key in enumerate(passages)}
        positives = torch.zeros(len(rows), len(passages), dtype=torch.bool)
        for marks, row, own in zip(positives, rows, candidates, strict=True):
            marks[[places[ids.tobytes()] for ids, _ in own[: row.positives]]] = True
        asked = np.unique([ids.tobytes().hex() for ids, _ in queries], return_inverse=True)[1]
        matches = torch.tensor(asked[:, None] == asked).float() @ positives.float() > 0
        return self._inputs([*queries, *passages.values()]) | {"positives": positives, "matches": matches}

    def adapt(self, model: Any) -> None:
        self.args.remove_unused_columns = False  # The collator reads `labels`, which the model does not.

    def target_loss(self, model: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        """Return `CoSENTLoss` for scored pairs, and otherwise `MultipleNegativesRankingLoss` over every positive."""
        vectors = normalize(self._vectors(model, batch))
        if (scores := batch.get("scores")) is not None:
            logits = SCALE * (vectors[: len(scores)] * vectors[len(scores) :]).sum(-1)
            wrong_way = (logits[:, None] - logits)[scores[:, None] < scores]
            return torch.cat([wrong_way, logits.new_zeros(1)]).logsumexp(0), {}
        positives = batch["positives"]
        logits = (SCALE * vectors[: len(positives)] @ vectors[len(positives) :].T).float()
        negatives = logits.masked_fill(batch["matches"], torch.finfo(logits.dtype).min).logsumexp(1, keepdim=True)
        return ((softplus(negatives - logits) * positives).sum(1) / positives.sum(1)).mean(), {}

    def cache_key(self, sample_losses: Callable[[], list[float]]) -> object:
        shaping = [self._settings.truncate_dim, self._settings.similarity_fn_name]
        return [self.name, self._modules_key, *(value for value in shaping if value not in (None, "cosine"))]

    def show(self, row: Row) -> str:
        layout = Layout.of(row)
        query, *passages = (self.tokenizer.decode(ids.tolist(), skip_special_tokens=True) for ids in layout.texts)
        if layout.scores:
            return f"{query} and {passages[0]} «score {layout.scores[0]:g}»"
        right = " ".join(f"«{text}»" for text in passages[: layout.positives] or ["its old vector"])
        return f"{query} {right}" + "".join(f" and not {text}" for text in passages[layout.positives :])


def _output(row: Row, layout: Layout, values: Tensor) -> ValueOutput:
    """Return a row's output. Its KL is 1 minus the cosine to the old vector, as is its loss with nothing to rank."""
    vectors = normalize(values)
    kl = (vectors - normalize(old_values(row, values).reshape(values.shape))).square().sum(-1).mean() / 2
    if len(vectors) == 1 or len(layout.scores) == 1:
        return ValueOutput.of_row(kl, values, kl)
    if layout.scores:
        own, other = SCALE * (vectors[::2] * vectors[1::2]).sum(-1)
        return ValueOutput.of_row(softplus(layout.order * (other - own)), values, kl)
    # An unrelated passage, with a cosine of 0, is always among the negatives.
    logits = torch.cat([SCALE * vectors[1:] @ vectors[0], vectors.new_zeros(1)])
    losses = softplus(logits[layout.positives :].logsumexp(0) - logits[: layout.positives])
    return ValueOutput.of_row(losses.mean(), values, kl)


def _in_turn(choices: Sequence[Any], example: Example) -> Iterable[Any]:
    """Yield all the choices, from a place that depends on the example alone."""
    return (choices[(example.input_key + step) % len(choices)] for step in range(len(choices)))


def _are_scored(rows: Sequence[Row]) -> bool:
    return bool(rows) and "scores" in rows[0].tensors


def _described(modules: list[Any]) -> list[object]:
    return [[repr(module), [weight.float().sum().item() for weight in module.parameters()]] for module in modules]


def _size(modules: list[Any]) -> int:
    return [module.get_embedding_dimension() for module in modules if hasattr(module, "get_embedding_dimension")][-1]
