"""The log-probability of a text after a context, by the rules of lm-evaluation-harness."""

import copy
import inspect
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import torch
from tqdm.auto import tqdm
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from ...errors import InputError, ignoring
from ...modeling.distributed import is_sharded
from ...modeling.loading import pretrained
from ...objectives.base import Objective
from ...objectives.generative.head import chunk_positions, head_at, text_config
from ...objectives.rows import IGNORED, ORDINARY_ROW, Output, Row, pad
from ...reference.scorer import Scorer

#: The harness's limit for a model that states none.
DEFAULT_CONTEXT = 2048
#: A batch of this many tokens is worth a pass, so a row that would be more than a fifth padding starts another.
WORTH_A_PASS = 128
#: A continuation's log-probability, and whether greedy decoding would write it.
Likelihood = tuple[float, bool]


class Pair(NamedTuple):
    context: tuple[int, ...]
    continuation: tuple[int, ...]


def context_limit(scorer: Scorer) -> int:
    """Return how many tokens the model can read. The run's `max_length` would change a benchmark's score."""
    config = text_config(scorer.model)
    limits = [getattr(config, name, None) for name in ("n_positions", "max_position_embeddings", "n_ctx")]
    limits.append(scorer.objective.tokenizer.model_max_length)
    return next((int(limit) for limit in limits if limit and 0 < limit < 2**31), DEFAULT_CONTEXT)


def encode_text(tokenizer: Any, text: str) -> list[int]:
    """Encode a text with the tokenizer's own special tokens, unless it brings its first token itself."""
    first = tokenizer.bos_token or tokenizer.eos_token
    return tokenizer.encode(text, add_special_tokens=not (first and text.startswith(first)), verbose=False)


def encode_pair(objective: Objective, context: str, continuation: str) -> Pair:
    tokenizer = objective.require_tokenizer()
    stripped = context.rstrip()
    context, continuation = stripped, context[len(stripped) :] + continuation
    # Encode the context and its continuation together, as the model would meet them.
    if context and not objective.is_encoder_decoder:
        before = encode_text(tokenizer, context)
        after = encode_text(tokenizer, context + continuation)[len(before) :]
    else:
        after = tokenizer.encode(continuation, add_special_tokens=False, verbose=False)
        first = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        before = encode_text(tokenizer, context) if context else [first]
        after = after[1:] if not context and after[:1] == before else after
    if not after:
        raise InputError(f'the tokenizer gives no token for "{continuation.strip()}". Rewrite it, or remove the row.')
    return Pair(tuple(before), tuple(after))


def truncated(pair: Pair, limit: int, is_encoder_decoder: bool) -> Pair:
    """Drop the start of what is too long. A causal model never has to read the last token."""
    continuation = pair.continuation[-limit:]
    return Pair(pair.context[-(limit if is_encoder_decoder else limit + 1 - len(continuation)) :], continuation)


def likelihoods(scorer: Scorer, pairs: Sequence[Pair], bar: tqdm) -> list[Likelihood]:
    """Return each continuation's likelihood after its context. Equal pairs are scored once, so they tie exactly."""
    distinct = list(dict.fromkeys(pairs))
    bar.update(len(pairs) - len(distinct))
    score = _seq2seq if scorer.objective.is_encoder_decoder else _causal
    found = dict(zip(distinct, score(scorer, distinct, bar), strict=True))
    return [found[pair] for pair in pairs]


def _seq2seq(scorer: Scorer, pairs: list[Pair], bar: tqdm) -> list[Likelihood]:
    def measure(index: int, output: Output) -> Likelihood:
        is_greedy = all(output.likeliest(i) == token for i, token in enumerate(pairs[index].continuation))
        return -output.losses.sum().item(), is_greedy

    rows = [Row.of(before + after, (IGNORED,) * len(before) + after) for before, after in pairs]
    return scorer.score(rows, measure, bar)


def _causal(scorer: Scorer, pairs: list[Pair], bar: tqdm) -> list[Likelihood]:
    model, budget = scorer.model, scorer.objective.args.per_device_eval_batch_size * ORDINARY_ROW
    uses = Counter(pair.context for pair in pairs)
    can_share = len(uses) < len(pairs) and reuses_contexts(scorer)
    shared = {i for i, pair in enumerate(pairs) if can_share and uses[pair.context] > 1 and len(pair.context) > 1}
    alone = [index for index in range(len(pairs)) if index not in shared]

    def run(batch: list[int]) -> list[Likelihood]:
        own = [pairs[index] for index in batch]
        return _after_shared_contexts(model, own, budget) if batch[0] in shared else _one_pass(model, own)

    batches = _by_context(pairs, sorted(shared), budget // 4) + _by_length(model, pairs, alone, budget)
    results = scorer.run_batches(run, batches, bar)
    return [results[index] for index in range(len(pairs))]


def _by_context(pairs: list[Pair], indices: list[int], budget: int) -> list[list[int]]:
    """Batch contexts of one length. With no padding, every kind of position embedding can go on from their end."""
    batches: list[list[int]] = []
    length = tokens = 0
    ordered = sorted(indices, key=lambda index: (-len(pairs[index].context), pairs[index].context))
    for context, group in groupby(ordered, lambda index: pairs[index].context):
        if len(context) != length or tokens + length > budget:
            batches.append([])
            length, tokens = len(context), 0
        batches[-1] += group
        tokens += length
    return batches


def _by_length(model: Any, pairs: list[Pair], indices: Sequence[int], budget: int, cached: int = 0) -> list[list[int]]:
    """Batch pairs with little padding, at most `budget` tokens, and no more logits than are held at once."""
    lengths = {index: len(pairs[index].context) + len(pairs[index].continuation) - 1 - cached for index in indices}
    batches: list[list[int]] = []
    longest = logits = 0
    for index in sorted(indices, key=lambda index: -lengths[index]):
        rows, own = len(batches[-1]) if batches else 0, len(pairs[index].continuation)
        is_full = (rows + 1) * (cached + longest) > budget or logits + own > chunk_positions(model)
        if not rows or is_full or (rows * longest >= WORTH_A_PASS and lengths[index] < 0.8 * longest):
            batches.append([])
            longest, logits = lengths[index], 0
        batches[-1].append(index)
        logits += own
    return batches


def _one_pass(model: Any, pairs: list[Pair], cache: Any = None) -> list[Likelihood]:
    """Score a batch of pairs in one pass. `cache` holds the start of each pair's context."""
    cached = 0 if cache is None else cache.get_seq_length()
    tokens = [(before + after)[:-1] for before, after in pairs]
    labels = pad([(IGNORED,) * (len(before) - 1 - cached) + after for before, after in pairs], IGNORED)
    inputs = {
        "input_ids": pad([ids[cached:] for ids in tokens], 0).to(model.device),
        "attention_mask": pad([[1] * len(ids) for ids in tokens], 0).to(model.device),
    }
    with head_at(model, keep := labels != IGNORED):
        logits = model(**inputs, **{_cache_name(model): cache} if cached else {}, use_cache=bool(cached)).logits[0]
    wanted, counts = labels[keep].to(logits.device), keep.sum(1).tolist()
    chosen = logits.float().log_softmax(-1).gather(1, wanted[:, None])[:, 0].cpu().split(counts)
    greedy = (logits.argmax(-1) == wanted).cpu().split(counts)
    return [(values.sum().item(), bool(flags.all())) for values, flags in zip(chosen, greedy, strict=True)]


def _read_contexts(model: Any, contexts: list[tuple[int, ...]]) -> Any:
    """Return the keys and values of all but each context's last token."""
    ids = torch.tensor(contexts, device=model.device)[:, :-1]
    with head_at(model, torch.ones(len(ids), 1, dtype=torch.bool)):  # No logits are needed, and a model makes some.
        return model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=True)[_cache_name(model)]


def _cache_name(model: Any) -> str:
    """Return the name under which the model takes and returns its keys and values."""
    return "cache" if "cache" in inspect.signature(pretrained(model).forward).parameters else "past_key_values"


def _after_shared_contexts(model: Any, pairs: list[Pair], budget: int) -> list[Likelihood]:
    numbers = {context: number for number, context in enumerate(dict.fromkeys(pair.context for pair in pairs))}
    cache, results = _read_contexts(model, list(numbers)), dict[int, Likelihood]()
    for batch in _by_length(model, pairs, range(len(pairs)), budget, cache.get_seq_length()):
        own = copy.deepcopy(cache)
        own.reorder_cache(torch.tensor([numbers[pairs[index].context] for index in batch], device=model.device))
        results.update(zip(batch, _one_pass(model, [pairs[index] for index in batch], own), strict=True))
    return [results[index] for index in range(len(pairs))]


def reuses_contexts(scorer: Scorer) -> bool:
    """Whether the model can read a question once for all its choices: whether it remembers by attention alone."""
    model = scorer.model
    # Sharded processes have to make equally many passes, and vision models keep positions outside their cache.
    if is_sharded(scorer.accelerator) or hasattr(model.config, "vision_config"):
        return False
    pairs = [Pair(context, after) for context in ((3, 4, 5, 6), (7, 6, 4, 3)) for after in ((5, 7, 3), (4,))]
    tolerance = 1e-3 if scorer.precision == "float32" else 0.25

    def agrees(_: list[int]) -> list[bool]:
        with ignoring(Exception):  # A model with code of its own may do anything with a cache.
            cache = _read_contexts(model, [pairs[0].context])
            kinds = {type(layer) for layer in cache.layers} if type(cache) is DynamicCache else {None}
            if not kinds <= {DynamicLayer, DynamicSlidingWindowLayer} or cache.get_seq_length() != 3:
                return [False]
            both = zip(_after_shared_contexts(model, pairs, ORDINARY_ROW), _one_pass(model, pairs), strict=True)
            return [all(abs(shared[0] - plain[0]) < tolerance for shared, plain in both)]
        return [False]

    return scorer.run_batches(agrees, [[0]], scorer.progress("", 0))[0]
