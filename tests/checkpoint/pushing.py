"""Every way of pushing a model, with a marker in each protected row. It runs against `test_hub.py`'s stand-in."""

from pathlib import Path
from unittest.mock import patch

import sentence_transformers as st
import yaml
from datasets import Dataset
from sentence_transformers.sentence_transformer import losses, modules
from transformers import TrainerCallback

from retention_trainer import RetentionConfig, RetentionMixin, RetentionTrainer
from retention_trainer.cli import main

from .. import hosts, tiny, tiny_classifiers, tiny_kinds

MARKER, TOKEN = "PRIVATE-7351", "hf_notARealToken"
ROUTES = ("train", "resumed", "checkpoints", "stages", "repair", "python", "unchecked", "images", "mixin")
ROUTES += ("train_retried", "stages_retried", "sentences")
NEW = tiny.skill_rows("new")[:32]
ROWS = [row | {"prompt": f"{MARKER} {row['prompt']}"} for row in tiny.unseen_rows("first", 60)]


class Logger(TrainerCallback):
    """Prints the settings in each form that a logger reads."""

    def on_train_begin(self, args, *_, **__):
        print(args, repr(args), args.to_dict(), args.to_json_string(), args.to_sanitized_dict())


def push_by_every_route(folder, old_model, tuned_model, old_classifier, old_embedder):
    def settings(route, **others):
        # The rows and the cache lie in `output_dir`, all of which `Trainer` would upload.
        (output_dir := Path(folder, route)).mkdir(exist_ok=True)
        tiny.write_jsonl(output_dir / "rows.jsonl", ROWS)
        own = {"output_dir": str(output_dir), "reference_cache_dir": str(output_dir / "cache"), "max_steps": 4}
        own |= {"learning_rate": 0.05, "max_new_tokens": 4, "max_whole_answer_tokens": 0, "compared_answers": 4}
        own |= {"hub_model_id": f"org/{route}", "hub_token": TOKEN, "model_init_kwargs": {"token": TOKEN}}
        return own | {"processor_kwargs": {"token": TOKEN}, "disable_tqdm": True} | others

    def command(route, *words, code=0, **keys):
        recipe = {"model_name_or_path": old_model, "train": "new.jsonl", "protect": {"old": f"{route}/rows.jsonl"}}
        (path := Path(folder, "recipe.yaml")).write_text(yaml.safe_dump(recipe | settings(route, **keys)))
        assert main([words[0], str(path), *words[1:]]) == code

    def trainer(route, model=old_model, rows=(NEW, ROWS), **others):
        args = RetentionConfig(**settings(route, **others))
        made = RetentionTrainer(model, args, None, rows[0], protected_datasets={"old": rows[1]}, callbacks=[Logger()])
        made.train()
        return made

    tiny.write_jsonl(Path(folder, "new.jsonl"), NEW)
    command("train", "train", "--push_to_hub", method="none")
    command("resumed", "train")
    command("resumed", "train", "--push_to_hub", "--resume_from_checkpoint")
    command("checkpoints", "train", "--push_to_hub", hub_strategy="all_checkpoints", save_steps=2)
    stages = [{"name": name, "train": "new.jsonl"} for name in "ab"]
    command("stages", "train", "--push_to_hub", train=None, stages=stages)
    command("repair", "repair", "--new", tuned_model, "--push_to_hub")
    failing = {"train_retried": {"save_strategy": "no"}, "stages_retried": {"train": None, "stages": stages}}
    for route, keys in failing.items():
        command(route, "train", "--push_to_hub", code=2, **keys)
    Path(folder, "mended").touch()
    with patch.object(RetentionTrainer, "train", side_effect=AssertionError):
        for route, keys in failing.items():
            command(route, "train", "--push_to_hub", "--resume_from_checkpoint", **keys)

    (checked := trainer("python")).check().save(Path(folder, "python", "eval_results.json"))
    checked.push_to_hub(blocking=False).result()
    trainer("unchecked", push_to_hub=True).save_model()
    classes = (tiny_classifiers.NEW_CLASSES, tiny_classifiers.OLD_CLASSES)
    images = trainer("images", old_classifier, [tiny_classifiers.rows("vit", own, 100, 10) for own in classes])
    images.check()
    images.push_to_hub()

    hosts.PROTECTED = {"old": ROWS}
    hub = {"push_to_hub": True, "hub_model_id": "org/mixin", "hub_token": TOKEN, "save_strategy": "steps"}
    host = hosts.make_host("SFT", old_model, Path(folder), "auto", model_init_kwargs={"token": TOKEN}, **hub)
    host.add_callback(Logger())
    host.train()
    host.push_to_hub()

    model = st.SentenceTransformer(old_embedder, device="cpu")
    model.append(modules.LayerNorm(model.get_embedding_dimension()))
    hub |= {"hub_model_id": "org/sentences", "max_steps": 2, "save_steps": 1}
    host = type("Host", (RetentionMixin, st.SentenceTransformerTrainer), {})(
        model,
        st.SentenceTransformerTrainingArguments(str(Path(folder, "sentences")), **hub),
        Dataset.from_list(tiny_kinds.pairs("new", 0, 16)),
        loss=losses.MultipleNegativesRankingLoss(model),
        protected_datasets={"old": [{"text": row["prompt"]} for row in ROWS]},
        retention_kwargs={"reference_cache_dir": str(Path(folder, "cache"))},
    )
    host.train()
    host.push_to_hub()
