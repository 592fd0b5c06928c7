"""Token classification as a `row_loss`: a row's loss is the mean over its words' first tokens."""

from typing import Any

import torch
from accelerate.utils import extract_model_from_parallel
from torch import Tensor


def token_loss(model: Any, rows: list[dict[str, Any]], tokenizer: Any) -> tuple[Tensor, list[Tensor]]:
    numbers = extract_model_from_parallel(model).config.label2id
    words = [row["tokens"] for row in rows]
    batch = tokenizer(words, is_split_into_words=True, padding=True, truncation=True, return_tensors="pt")
    all_logits = model(**batch.to(model.device)).logits

    losses, logits = [], []
    for index, row in enumerate(rows):
        # Backwards, so that each word ends up with its first token.
        first_token = {word: token for token, word in reversed(list(enumerate(batch.word_ids(index))))}
        tagged = sorted(word for word in first_token if word is not None)
        logits.append(all_logits[index, [first_token[word] for word in tagged]])
        tags = torch.tensor([numbers[row["tags"][word]] for word in tagged], device=all_logits.device)
        losses.append(torch.nn.functional.cross_entropy(logits[-1], tags))
    return torch.stack(losses), logits
