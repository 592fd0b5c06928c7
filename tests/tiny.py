"""A tiny real Llama, a tokenizer and toy skills, with losses computed the plain way for the tests to compare with."""

import json
import random
from collections import defaultdict
from functools import cache
from itertools import product

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import (
    DataCollatorForSeq2Seq,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainingArguments,
    default_data_collator,
    set_seed,
)

#: The kind of device that tests marked `gpu` use.
ACCELERATOR = "sim" if hasattr(torch, "sim") else "cuda"
WORDS = ["red", "blue", "green", "cat", "dog", "owl", "sun", "rain"]
SKILLS = {
    "first": lambda a, b, c: f"{a} comes first",
    "last": lambda a, b, c: f"the end is {c}",
    "middle": lambda a, b, c: f"between them {b}",
    "new": lambda a, b, c: f"{b} {b} {a}",
}
OLD_SKILLS = ["first", "last", "middle"]
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def skill_rows(skill):
    triples = list(product(WORDS, repeat=3))
    random.Random(skill).shuffle(triples)
    return [{"prompt": f"{skill} {' '.join(t)}\n", "completion": SKILLS[skill](*t)} for t in triples]


def wide_rows(count):
    """Rows of the new skill that are longer than any protected row, which therefore has room in their batch."""
    return [row | {"completion": row["completion"] + " red" * 8} for row in skill_rows("new")[:count]]


def unseen_rows(skill, count=None):
    """Rows that the old model was not trained on."""
    return skill_rows(skill)[250:][:count]


@cache
def _trained_bpe():
    bpe = ByteLevelBPETokenizer()
    texts = [row["prompt"] + row["completion"] for skill in SKILLS for row in skill_rows(skill)]
    bpe.train_from_iterator(texts, vocab_size=400, special_tokens=["<|end|>", "<|start|>", "<s>"], show_progress=False)
    return bpe.to_str()


def make_tokenizer(chat_template=None, **kwargs):
    bpe = Tokenizer.from_str(_trained_bpe())
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|end|>", bos_token="<s>", chat_template=chat_template, **kwargs
    )


def make_model(tokenizer, **kwargs):
    set_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": tokenizer.bos_token_id, "eos_token_id": 0}
    return LlamaForCausalLM(LlamaConfig(**sizes, **tokens, **kwargs))


def tokenise(tokenizer, row):
    prompt, answer = tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


def stock_trainer(model, rows, folder, **settings):
    tokenizer = make_tokenizer(pad_token="<|end|>")
    args = TrainingArguments(folder, **{"save_strategy": "no", "disable_tqdm": True, "use_cpu": True} | settings)
    dataset = [tokenise(tokenizer, row) for row in rows]
    return Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), dataset, dataset[:20])


def teach(folder):
    rows = [row for skill in OLD_SKILLS for row in skill_rows(skill)[:250]]
    model = make_model(tokenizer := make_tokenizer())
    stock_trainer(model, rows, folder, max_steps=400, learning_rate=5e-3, per_device_train_batch_size=32).train()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def fine_tune(old_model, lora, folder):
    set_seed(0)
    model = LlamaForCausalLM.from_pretrained(old_model)
    if lora:
        model = get_peft_model(
            model, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
        )
    stock_trainer(model, skill_rows("new")[:256], folder, max_steps=150, learning_rate=4e-3).train()
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)


def full_loss(model, tokenizer, rows):
    """The mean of each row's loss, by the model's own loss function. Only rows of one shape share a batch."""
    alike = defaultdict(list)
    for row in rows:
        encoded = tokenise(tokenizer, row)
        alike[len(encoded["labels"]), encoded["labels"].count(-100)].append(encoded)
    return sum(model(**default_data_collator(batch)).loss * len(batch) for batch in alike.values()) / len(rows)


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
