"""Run the quick start's recipe, and set its answers beside those of plain fine-tuning. Flags go to the recipe."""

import re
import sys
import tempfile
import textwrap
from typing import Any

import transformers
from transformers import PrinterCallback, Trainer, TrainingArguments

from retention_trainer import InputError, RetentionTrainer
from retention_trainer.cli.recipes.load import load_recipe
from retention_trainer.recipe import Recipe
from retention_trainer.report import terminal
from retention_trainer.workflow import trainer_arguments
from scripts import harness

#: Neither is trained on.
PROMPTS = ("Turn on the garage radio.", "Why is the sky blue?")
SHOWN_TOKENS = 48


def answers(model: Any, tokenizer: Any) -> list[str]:
    """Return the first sentence of each greedy answer."""
    texts = []
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
        ids = model.eval().generate(**inputs, max_new_tokens=SHOWN_TOKENS, do_sample=False)[0]
        text = tokenizer.decode(ids[inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        texts.append(re.split(r"(?<=[.!?])\s|\n", text.strip())[0])
    return texts


def without_protection(recipe: Recipe) -> dict[str, list[str]]:
    """Return the answers before and after the stock `Trainer` has taken the recipe's steps."""
    parts = RetentionTrainer(**trainer_arguments(recipe))
    found = {"Before": answers(parts.model, parts.processing_class)}
    names = ("learning_rate", "max_steps", "per_device_train_batch_size", "use_cpu", "seed")
    with tempfile.TemporaryDirectory() as folder:
        settings = {name: getattr(recipe.args, name) for name in names} | {"save_strategy": "no", "disable_tqdm": True}
        plain = Trainer(parts.model, TrainingArguments(folder, **settings), parts.data_collator, parts.train_dataset)
        plain.remove_callback(PrinterCallback)
        plain.train()
    return found | {"Plain fine-tuning": answers(parts.model, parts.processing_class)}


def main() -> None:
    path, flags = harness.RECIPES / "quickstart" / "recipe.yaml", ["--overwrite_output_dir", *sys.argv[1:]]
    transformers.logging.disable_progress_bar()
    print("Teaching a chat model smart-home commands: first plainly, and then with protection.", flush=True)
    try:
        found = without_protection(load_recipe(path, flags))
        trainer = RetentionTrainer(**trainer_arguments(load_recipe(path, flags)))
        trainer.train()
    except InputError as error:
        raise SystemExit(f"error: {error}") from None
    trainer.save_model()
    report, found["With protection"] = trainer.check(), answers(trainer.model, trainer.processing_class)
    for number, prompt in enumerate(PROMPTS):
        print(f"\n{prompt}")
        for name, texts in found.items():
            print(textwrap.fill(texts[number], 100, initial_indent=f"  {name + ':':<19}", subsequent_indent=" " * 21))
    print(f"\n{terminal.brief(report)}\nThe model and the whole report are in {trainer.args.output_dir}")


if __name__ == "__main__":
    main()
