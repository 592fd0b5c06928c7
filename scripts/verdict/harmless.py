"""Print how sure a chat model was of the predictions that harmless changes flip, which is what sets a flip's limits.

The model answers prompts of the starter set. Each changed model then reads those answers, with stock Transformers.
"""

from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed

from retention_trainer.data.starter import starter_rows
from retention_trainer.objectives.values import counts_as_flip
from scripts import harness
from scripts.data.public import LORA, SMOLLM2

TOPICS = ["chat", "instructions", "reasoning", "code"]
JUDGED_ROWS, STEPS, BATCH, NEW_TOKENS, LEARNING_RATE = 96, 5, 8, 64, 1e-4
PROBABILITIES = (0.0, 0.5, 0.7, 0.9)
Row = dict[str, list[int]]


def own_answers(model: Any, tokenizer: Any, count: int) -> list[Row]:
    rows = starter_rows(TOPICS)
    chats = [row.get("messages") or [{"role": "user", "content": row["prompt"]}] for row in rows]
    chats = [chats[number] for number in torch.randperm(len(chats))[:count]]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = model.generate(**batch, do_sample=False, max_new_tokens=NEW_TOKENS)[:, batch["input_ids"].shape[1] :]
    prompts = (
        ids[mask.bool()].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
    )
    end = tokenizer.eos_token_id
    ended = (ids[: ids.index(end) + 1] if end in ids else ids for ids in answers.tolist())
    return list(map(harness.token_row, prompts, ended))


def changed_models(old: Any, rows: list[Row]) -> Iterator[tuple[str, Any]]:
    yield "A copy that computes in bf16", deepcopy(old).bfloat16()
    tuned = get_peft_model(deepcopy(old), LoraConfig(**LORA))
    optimizer = torch.optim.AdamW(tuned.parameters(), LEARNING_RATE)
    for number, row in enumerate(rows, 1):
        tuned(**{name: torch.tensor([ids]) for name, ids in row.items()}).loss.backward()
        if number % BATCH == 0:
            optimizer.step()
            optimizer.zero_grad()
    yield f"{STEPS} LoRA steps on its own answers to other prompts", tuned
    yield "That adapter, merged and stored in bf16", tuned.merge_and_unload().bfloat16().float()


@torch.no_grad()
def log_probs(model: Any, row: Row) -> torch.Tensor:
    """Return the model's distribution at each token of the row's answer."""
    length = sum(label != -100 for label in row["labels"])
    return model(torch.tensor([row["input_ids"][:-1]]), logits_to_keep=length).logits[0].float().log_softmax(-1)


def cells(old: list[torch.Tensor], model: Any, rows: list[Row]) -> list[object]:
    surest, flips, kls = [], 0, []
    for before, row in zip(old, rows, strict=True):
        after = log_probs(model, row)
        was, tokens = before.exp().max(-1)
        lost = tokens != after.argmax(-1)
        surest.append((was * lost).max().item())
        flips += bool((lost & counts_as_flip(was, after.exp().gather(-1, tokens[:, None])[:, 0])).any())
        kls.append((before.exp() * (before - after)).sum(-1).mean().item())
    changed = [sum(one > least for one in surest) for least in PROBABILITIES]
    return [*changed, f"{max(surest):.2f}", flips, f"{sum(kls) / len(rows):.4f}"]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--model", default=SMOLLM2)
    name = parser.parse_args().model
    set_seed(0)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    rows = own_answers(model, AutoTokenizer.from_pretrained(name, padding_side="left"), JUDGED_ROWS + STEPS * BATCH)
    judged, trained = rows[:JUDGED_ROWS], rows[JUDGED_ROWS:]
    old = [log_probs(model, row) for row in judged]
    changes = (f"Rows changed at p > {least:g}" for least in PROBABILITIES)
    headings = ["Change", *changes, "Highest p", "Flips", "KL"]
    lines = ([change, *cells(old, changed, judged)] for change, changed in changed_models(model, trained))
    print(harness.table(headings, lines))


if __name__ == "__main__":
    main()
