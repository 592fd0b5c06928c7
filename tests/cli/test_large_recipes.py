"""The recipes for large models, as they are but for a tiny model of the same architecture and a few steps."""

import shutil
from pathlib import Path

from transformers import AutoModelForImageClassification, Qwen2Config, Qwen2ForCausalLM, set_seed

from retention_trainer import Report
from retention_trainer.cli import main

from .. import tiny, tiny_classifiers

RECIPES = Path(__file__).parents[2] / "recipes"


def command(recipe, folder, model, *flags):
    places = ["--model_name_or_path", model, "--output_dir", folder / "run", "--reference_cache_dir", folder / "cache"]
    return ["train", *map(str, [shutil.copy(RECIPES / recipe, folder), *places, "--max_steps", 3, *flags])]


def on_a_tiny_qwen(recipe, folder):
    tokenizer = tiny.make_tokenizer(tiny.CHATML)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 512}
    set_seed(0)
    Qwen2ForCausalLM(Qwen2Config(num_attention_heads=4, num_key_value_heads=2, **sizes)).save_pretrained(
        folder / "old"
    )
    tokenizer.save_pretrained(folder / "old")
    (folder / "data").mkdir()
    tiny.write_jsonl(folder / "data" / "train.jsonl", tiny.skill_rows("new")[:32])
    prompts = [{"prompt": row["prompt"], "skill": s} for s in ("first", "last") for row in tiny.unseen_rows(s, 15)]
    tiny.write_jsonl(folder / "data" / "prompts.jsonl", prompts)
    flags = ["--max_new_tokens", 3, "--max_whole_answer_tokens", 5, "--learning_rate", 0.01]
    return command(Path("chat-7b") / recipe, folder, folder / "old", *flags)


def test_the_qlora_recipe(tmp_path, device):
    assert main([*on_a_tiny_qwen("recipe-qlora.yaml", tmp_path), "--use_cpu", str(device == "cpu")]) == 0
    report = Report.load(tmp_path / "run" / "retention.json")
    assert report.precision.new == "nf4 with bf16 mixed precision" and report.target.after < report.target.before
    assert [task.name for task in report.tasks if task.kl > 0] == ["skills/first", "skills/last"]


def test_the_vit_recipe(tmp_path, old_classifier, device):
    for age, classes in (("old", tiny_classifiers.OLD_CLASSES), ("new", tiny_classifiers.NEW_CLASSES)):
        tiny_classifiers.write_folders(tmp_path / "data" / age, classes)
    flags = ["--use_cpu", device == "cpu", "--dataloader_num_workers", 1]
    assert main(command("vit/recipe.yaml", tmp_path, old_classifier("vit"), *flags)) == 0
    assert AutoModelForImageClassification.from_pretrained(tmp_path / "run").config.num_labels == 6
    assert len(Report.load(tmp_path / "run" / "retention.json").tasks) == 4
