"""Vision-language models, against their own processor and loss."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from retention_trainer import InputError, ProtectedTask, Report, RetentionTrainer
from retention_trainer.cli import main

from ... import tiny, tiny_sight

RECIPE = Path(__file__).parents[3] / "recipes" / "vision-language" / "recipe.yaml"
COLOURS = tiny_sight.colour_rows(range(100, 260))
TEXTS = tiny.unseen_rows("first", 160)
TARGET = tiny.skill_rows("new")[:256]
ROLES = {"role": "user"}, {"role": "assistant", "content": "red"}


@pytest.fixture
def make(seeing_model, make_config):
    def make(protected, name="run", target=TARGET, **settings):
        args = make_config(name, apply_chat_template=True, **settings)
        return RetentionTrainer(seeing_model, args, train_dataset=target, protected_datasets=protected)

    return make


@torch.no_grad()
def own_loss(model, processor, rows):
    return torch.stack([model(**tiny_sight.plain_batch(processor, [row])).loss for row in rows]).mean().item()


def test_losses_are_the_models_own_with_and_without_images_in_one_batch(make, seeing_model):
    rows = [COLOURS[0] | {"completion": "blue sun"}, TEXTS[0], COLOURS[1], TEXTS[1]]
    trainer = make({"both": ProtectedTask(COLOURS[2:9], eval=rows)}, target=COLOURS[9:12] + TEXTS[2:4])
    model, processor = trainer.model, AutoProcessor.from_pretrained(seeing_model)
    assert trainer.check().tasks[0].before == pytest.approx(own_loss(model, processor, rows), rel=1e-4)
    expected = model(**tiny_sight.plain_batch(processor, rows)).loss.item()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.outcome
def test_sight_and_a_text_skill_are_kept_in_one_run(make, seeing_model):
    processor, old = (kind.from_pretrained(seeing_model) for kind in (AutoProcessor, AutoModelForImageTextToText))
    prompts = [{"image": row["image"], "prompt": row["prompt"]} for row in COLOURS]
    unseen = tiny_sight.colour_rows(range(300, 312)), tiny.unseen_rows("first")[-12:]
    more = [{"image": row["image"], "prompt": row["prompt"]} for row in tiny_sight.colour_rows(range(400, 460))]
    protected = {
        "colours": ProtectedTask(prompts[:128], eval=more),
        "first": ProtectedTask(TEXTS[:128], eval=tiny.unseen_rows("first")[160:220]),
    }
    rises, reports = {}, {}
    for method in ("none", "auto"):
        trainer = make(protected, method, method=method, max_steps=100, learning_rate=5e-3)
        trainer.train()
        reports[method] = trainer.check()
        rises[method] = [own_loss(trainer.model, processor, rows) - own_loss(old, processor, rows) for rows in unseen]
    assert min(rises["none"]) > 0.2 and max(rises["auto"]) < 0.05
    # Plain fine-tuning leaves the colours right but far less likely, which the loss shows and no flip does.
    colours = reports["none"].tasks[0]
    assert colours.flips.sure == 0 and colours.lower > colours.tolerance
    assert [task.verdict for one in reports.values() for task in one.tasks] == ["unsure", "forgot", "kept", "kept"]
    plain, held = (report.target.before - report.target.after for report in reports.values())
    assert held > 0.9 * plain
    assert reports["none"].tasks[0].worst_rows[0].image


def test_images_in_two_turns_get_their_tokens_and_both_answers_their_labels(make):
    turns = [{"role": "user", "content": "<image>sun"}, {"role": "assistant", "content": "red"}] * 2
    trainer = make({"two": [{"images": [row["image"] for row in COLOURS[:2]], "messages": turns}]})
    row, processor = trainer._inputs.tasks[0].replay[0].row, trainer.processing_class
    assert (row.input_ids == processor.image_token_id).sum() == 2 * processor.image_seq_len
    assert processor.decode(row.input_ids[row.supervised]) == "red<|end|>" * 2


def test_the_layouts_of_trl_and_llava_read_alike(make, tmp_path):
    COLOURS[0]["image"].save(tmp_path / "a.png")
    question = [{"type": "image"}, {"type": "text", "text": "sun"}]
    rows = [
        {"image": "a.png", "images": [], "prompt": "sun", "completion": "red"},
        {"images": ["a.png"], "messages": [ROLES[0] | {"content": question}, ROLES[1]]},
        {"messages": [ROLES[0] | {"content": [{"type": "image", "image": "a.png"}, question[1]]}, ROLES[1]]},
        {
            "image": "a.png",
            "conversations": [{"from": "human", "value": "<image>sun"}, {"from": "gpt", "value": "red"}],
        },
    ]
    tasks = {str(n): tiny.write_jsonl(tmp_path / f"{n}.jsonl", [row]) for n, row in enumerate(rows)}
    trainer = make(tasks)
    expected = tiny_sight.plain_batch(trainer.processing_class, [COLOURS[0] | {"completion": "red"}])
    for task in trainer._inputs.tasks:
        assert task.replay[0].row.input_ids.tolist() == expected["input_ids"][0].tolist()
        assert task.replay[0].row.labels.tolist() == expected["labels"][0].tolist()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"image": "gone.png", "prompt": "sun"}, "gone.png"),
        ({"image": "rows.jsonl", "prompt": "sun"}, "image"),
        ({"image": "a.png", "text": "sun"}, "no question"),
        ({"image": "a.png", "images": ["a.png"], "prompt": "sun"}, "both"),
        ({"prompt": "<image>sun"}, "and no image"),
        ({"images": ["a.png"] * 2, "messages": [ROLES[0] | {"content": [{"type": "image"}]}]}, "2 images.*for 1"),
        ({"messages": [ROLES[0] | {"content": [{"type": "video"}]}]}, "neither"),
    ],
)
def test_a_bad_row_is_named(make, tmp_path, row, cause):
    COLOURS[0]["image"].save(tmp_path / "a.png")
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"image": "a.png", "prompt": "sun"}, row])
    with pytest.raises(InputError, match=rf"rows.jsonl.*2.*{cause}"):
        make({"bad": path})


def test_the_recipe_trains_an_adapter_that_check_judges_alike(seeing_model, tmp_path):
    recipe, data = shutil.copy(RECIPE, tmp_path), tmp_path / "data"
    data.mkdir()
    for name, rows in {"train": COLOURS[:8], "eval": COLOURS[8:10], "pictures": COLOURS[10:30]}.items():
        for number, row in enumerate(rows):
            row["image"].save(data / f"{name}{number}.png")
        tiny.write_jsonl(data / f"{name}.jsonl", [row | {"image": f"{name}{n}.png"} for n, row in enumerate(rows)])
    tiny.write_jsonl(data / "prompts.jsonl", [{"prompt": row["prompt"]} for row in TEXTS[:20]])
    flags = ["--model_name_or_path", seeing_model, "--max_steps", "3", "--max_new_tokens", "4", "--bf16", "false"]
    flags += ["--reference_cache_dir", str(tmp_path / "cache"), "--use_cpu"]
    assert main(["train", recipe, *flags]) == 0
    (path,) = tmp_path.glob("runs/*/retention.json")
    trained = Report.load(path)
    assert all(task.kl > 0 for task in trained.tasks)
    assert main(["check", recipe, "--report", str(tmp_path / "again.json"), *flags]) == 4
    again = json.loads((tmp_path / "again.json").read_text())
    assert [task["after"] for task in again["tasks"]] == pytest.approx(
        [task.after for task in trained.tasks], abs=1e-5
    )
