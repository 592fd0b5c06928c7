import json
import math
import shutil
from functools import partial

import pytest
import torch
import transformers as hf
import yaml
from peft import LoraConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy, normalize
from torch.testing import assert_close

from retention_trainer import InputError, ProtectedTask, Report, RetentionTrainer, check
from retention_trainer.cli import main
from retention_trainer.objectives.contrastive.pairs import Denominators, Pairs, log_denominators
from retention_trainer.objectives.registry import make_objective
from scripts.retention.clip_signs import spelling_tokenizer

from ... import tiny
from ...tiny_classifiers import NEW_CLASSES, OLD_CLASSES, PATCHES, SIZES, picture

CLASSES = OLD_CLASSES + NEW_CLASSES
PROMPTS = [f"a photo of a {name}" for name in CLASSES]
LORA = {"r": 8, "lora_alpha": 16, "target_modules": "all-linear"}
HEADS, DENOMINATORS = "class_heads.safetensors", "denominators.safetensors"


def rows(classes, start, count):
    return [{"image": picture(name, n), "label": name} for n in range(start, start + count) for name in classes]


def captioned(classes, start, count):
    """No two rows have the same caption."""
    numbers = range(start, start + count)
    return [{"image": picture(name, n), "caption": f"{name} {n}"} for n in numbers for name in classes]


def make_model(processor, kind="clip"):
    tokens = {"vocab_size": len(processor.tokenizer), "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    text = SIZES | tokens | ({"project_dim": 32} if kind == "altclip" else {})
    hf.set_seed(0)
    config = hf.AutoConfig.for_model(kind, text_config=text, vision_config=SIZES | PATCHES, projection_dim=16)
    return hf.AutoModel.from_config(config)


def make_processor():
    tokenizer = spelling_tokenizer([*PROMPTS, "0123456789"])
    square = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}
    return hf.CLIPProcessor(hf.CLIPImageProcessorPil(**square), tokenizer)


@pytest.fixture(scope="module")
def processor():
    return make_processor()


def inputs(processor, some, texts=PROMPTS):
    return processor(text=texts, images=[row["image"] for row in some], padding=True, return_tensors="pt")


def teach(folder):
    """Save a model that has learnt the old classes, by CLIP's own loss."""
    model = make_model(processor := make_processor())
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    for number in range(80):
        model(**inputs(processor, rows(OLD_CLASSES, number, 1), PROMPTS[:4]), return_loss=True).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


@pytest.fixture
def old(trained_once):
    return trained_once("clip", teach)


@pytest.fixture
def make(old, make_config):
    def make(name="run", trainer=None, lora=False, **settings):
        protected = ProtectedTask(rows(OLD_CLASSES, 100, 30), eval=rows(OLD_CLASSES, 200, 30), split_by="label")
        arguments = {
            "model": old,
            "train_dataset": rows(NEW_CLASSES, 0, 20),
            "eval_dataset": rows(NEW_CLASSES, 200, 10),
            "protected_datasets": {"old": protected},
            "peft_config": LoraConfig(**LORA) if lora else None,
        }
        args = make_config(name, per_device_eval_batch_size=32, **settings)
        return RetentionTrainer(args=args, **arguments | (trainer or {}))

    return make


def write_recipe(folder, old, **keys):
    def write(name, some):
        for number, row in enumerate(some):
            row["image"].save(folder / f"{name}{number}.png")
            row["image"] = f"{name}{number}.png"
        return tiny.write_jsonl(folder / f"{name}.jsonl", some).name

    data = {"train": write("new", rows(NEW_CLASSES, 0, 4) + captioned(NEW_CLASSES, 4, 4))}
    data["protect"] = {"old": {"path": write("old", rows(OLD_CLASSES, 100, 15)), "split_by": "label"}}
    run = {"model_name_or_path": old, "output_dir": "run", "reference_cache_dir": "cache", "use_cpu": True}
    given = data | run | {"max_steps": 4, "learning_rate": 1e-2} | keys
    (folder / "recipe.yaml").write_text(yaml.safe_dump({k: v for k, v in given.items() if v is not None}))
    return str(folder / "recipe.yaml")


@pytest.fixture
def recipe(old, tmp_path):
    return partial(write_recipe, tmp_path, old)


def reload(old, folder):
    if (folder / "adapter_config.json").exists():
        return PeftModel.from_pretrained(hf.CLIPModel.from_pretrained(old), folder)
    model, loading = hf.CLIPModel.from_pretrained(folder, output_loading_info=True)
    assert not any(loading.values())
    return model


@torch.no_grad()
def zero_shot(model, processor, some, heads=None):
    """The loss and accuracy with stock classes alone, and the heads as the manual reads them."""
    batch = inputs(processor, some)
    output = model.eval()(**batch)
    logits = output.logits_per_image
    if heads is not None:
        with safe_open(heads, "pt") as file:
            order = [json.loads(file.metadata()["classes"]).index(name) for name in CLASSES]
            A, B = file.get_tensor("A")[order], file.get_tensor("B")[order]
        hidden = model.text_model(batch["input_ids"], batch["attention_mask"]).pooler_output
        texts = normalize(model.text_projection(hidden) + torch.einsum("kdr,krh,kh->kd", A, B, hidden))
        logits = model.logit_scale.exp() * output.image_embeds @ texts.T
    labels = torch.tensor([CLASSES.index(row["label"]) for row in some])
    return cross_entropy(logits, labels).item(), (logits.argmax(-1) == labels).float().mean().item()


def test_negatives_match_hand_calculation():
    # exp(s / 0.05), with a row for each image. The columns are the four captions and the prompts of classes 0 and 1.
    # Rows 0 and 1 share a caption, rows 2 and 3 share an image, and row 0 alone has a class: 1.
    table = torch.tensor([[2, 2, 3, 5, 7, 11], [4, 4, 6, 1, 9, 9], [1, 1, 5, 8, 9, 9], [1, 1, 5, 8, 9, 9.0]])
    texts, tensor = torch.eye(6), torch.tensor
    pairs = Pairs(0.05 * table.log(), texts[:4], tensor([1, 2, 3, 3]), tensor([1, 1, 2, 3]), tensor([1, -1, -1, -1]))
    expected = [
        [1 + (3 + 5 + 7) / 2, 1 + (1 + 1) / 2],
        [1 + (6 + 1) / 4, 1 + (1 + 1) / 4],
        [1 + 1 / 5, 1 + (3 + 6) / 5],
        [1 + 1 / 8, 1 + (5 + 1) / 8],
    ]
    assert_close(log_denominators(pairs, texts[4:], tensor([4, 5])).exp(), tensor(expected))


def test_averages_match_hand_calculation():
    # Pair 7: u = 0.2 * (2, 10) + 0.8 * (7, 5) = (6, 6). Pair 9 is new, so u = d. The gradient is 1 / (4 u).
    averages = Denominators()
    averages.loss([7, 8], torch.tensor([[2.0, 10.0], [3.0, 3.0]]).log())
    d = torch.tensor([[4.0, 2.0], [7.0, 5.0]], requires_grad=True)
    loss = averages.loss([9, 7], d.log())
    loss.backward()
    assert loss.item() == pytest.approx(math.log(4 * 2 * 7 * 5) / 4)
    assert_close(d.grad, torch.tensor([[1 / 16, 1 / 8], [1 / 24, 1 / 24]]))

    averages.loss([7], torch.tensor([[math.nan, 1.0]]))
    assert_close(averages.state_dict()["log_averages"].exp(), torch.tensor([[6.0, 6.0], [3.0, 3.0], [4.0, 2.0]]))


def test_two_steps_match_stock_clip_and_averages_kept_by_hand(make, old, processor):
    some = captioned(CLASSES, 0, 1)
    settings = {"optim": "sgd", "learning_rate": 0.01, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    trainer = make(trainer={"train_dataset": some, "eval_dataset": None}, method="none", max_steps=2, **settings)
    loss = trainer.train().training_loss

    model, losses, u = hf.CLIPModel.from_pretrained(old), [], None
    model.logit_scale.requires_grad_(False).fill_(math.log(1 / 0.05))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        output = model(**inputs(processor, some, [row["caption"] for row in some]), return_loss=True)
        powers = output.logits_per_image.exp()
        d = torch.stack([powers.sum(1), powers.sum(0)]) / powers.diagonal()
        u = d.detach() if u is None else 0.2 * u + 0.8 * d.detach()
        (d / u).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(output.loss.item())
    assert (d / u - 1).abs().max() > 0.1
    assert loss == pytest.approx(sum(losses) / 2, abs=1e-4)
    model.logit_scale.copy_(hf.CLIPModel.from_pretrained(old).logit_scale.detach())
    assert_close(trainer.model.state_dict(), model.state_dict())


@pytest.mark.outcome
@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_plain_fine_tuning_forgets_classes_and_auto_does_not(make, old, processor, tmp_path, lora):
    held_out, results = rows(OLD_CLASSES, 200, 30), {}
    before = zero_shot(hf.CLIPModel.from_pretrained(old), processor, held_out)
    for method in ("none", "auto"):
        trainer = make(method, lora=lora, method=method, max_steps=60, learning_rate=5e-3 if lora else 2e-3)
        trainer.train()
        trainer.save_model()
        results[method] = report = trainer.check()

        (pool,), after = report.pooled, zero_shot(reload(old, tmp_path / method), processor, held_out)
        assert (pool.before, pool.metric.before) == pytest.approx(before, abs=1e-4)
        assert (pool.after, pool.metric.after) == pytest.approx(after, abs=1e-4)
        assert report.target.metric.before <= 0.5 and report.target.metric.after >= 0.95

    assert [task.name for task in report.tasks] == [f"old/{name}" for name in sorted(OLD_CLASSES)]
    assert (results["none"].verdict, results["auto"].verdict) == ("forgot", "kept")
    assert results["auto"].pooled[0].metric.after >= before[1] - 0.02


@pytest.mark.outcome
def test_images_alone_keep_the_old_models_choice(make, old, processor, make_config, tmp_path):
    images, right = [{"image": row["image"]} for row in rows(OLD_CLASSES, 100, 80)], {}
    for method, verdict in (("none", "forgot"), ("auto", "kept")):
        protected = {"protected_datasets": {"old": ProtectedTask(images, classes=list(OLD_CLASSES))}}
        trainer = make(method, protected, method=method, max_steps=60, learning_rate=2e-3)
        trainer.train()
        trainer.save_model()
        right[method] = zero_shot(reload(old, tmp_path / method), processor, rows(OLD_CLASSES, 300, 20))[1]
        assert trainer.check().verdict == verdict
    assert right["none"] < 0.8 and right["auto"] > 0.95
    unnamed = partial(check, old, protected_datasets={"old": images[:80]}, args=make_config())
    assert [unnamed(new).verdict for new in (old, tmp_path / "none")] == ["kept", "forgot"]


def test_a_target_of_one_class_learns_against_the_other_prompts(make):
    data = {"train_dataset": rows(["dog"], 0, 20), "eval_dataset": rows(["dog"], 200, 10)}
    trainer = make(trainer=data, method="none", max_steps=15)
    trainer.train()
    metric = trainer.check().target.metric
    assert metric.before < 0.5 and metric.after == 1


def test_a_row_without_a_class_picks_its_caption_from_the_targets(make, old, processor):
    train, row = captioned(NEW_CLASSES, 0, 3), {"image": picture("dog", 50), "caption": "a dog"}
    target = make(trainer={"train_dataset": train, "eval_dataset": [row]}).check().target
    output = hf.CLIPModel.from_pretrained(old)(**inputs(processor, [row], [r["caption"] for r in [row, *train]]))
    assert target.before == pytest.approx(-output.logits_per_image.log_softmax(-1)[0, 0].item(), abs=1e-4)


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_resuming_gives_the_uninterrupted_run_and_evaluation_moves_nothing(make, tmp_path, lora):
    some = rows(NEW_CLASSES, 0, 4) + captioned(NEW_CLASSES, 4, 4)
    shared = {"lora": lora, "max_steps": 6, "class_head_rank": 2, "save_strategy": "steps", "save_steps": 3}
    data = {"train_dataset": some, "eval_dataset": some}
    whole = make("whole", data, **shared)
    whole.train()
    resumed = make("resumed", data, eval_strategy="steps", eval_steps=1, **shared)
    resumed.train(str(tmp_path / "whole" / "checkpoint-3"))

    assert any("eval_loss" in entry for entry in resumed.state.log_history)
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    averages = [load_file(tmp_path / name / "checkpoint-6" / DENOMINATORS) for name in ("whole", "resumed")]
    assert_close(*averages, rtol=0, atol=0)
    assert averages[0]["log_averages"].shape == (16, 2)


def test_a_checkpoint_that_does_not_fit_is_refused(make, tmp_path):
    make(max_steps=1, save_strategy="steps").train()
    with pytest.raises(InputError, match="the target's rows"):
        make(max_steps=2, class_prompt="a {}").train(True)
    state = json.loads((path := tmp_path / "run" / "checkpoint-1" / "trainer_state.json").read_text())
    del state["stateful_callbacks"]["RetentionTrainer"]["settings"]["the target's rows"]  # As the first release.
    path.write_text(json.dumps(state))
    with pytest.raises(InputError, match="class_prompt or the classes have changed"):
        make(max_steps=2, class_prompt="a {}").train(True)
    trainer, file = make(max_steps=2), tmp_path / "run" / "checkpoint-1" / DENOMINATORS
    save_file(load_file(file), file, {"format_version": "2"})
    with pytest.raises(InputError, match="its format is 2"):
        trainer.train(True)
    file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match="the checkpoint is cut short"):
        trainer.train(True)


@pytest.mark.parametrize("lora", [False, True], ids=["all weights", "lora"])
def test_heads_start_idle_reload_and_go_on(make, old, processor, tmp_path, lora):
    held_out, folder = rows(OLD_CLASSES, 200, 30), tmp_path / "run"
    trainer = make(lora=lora, class_head_rank=4, learning_rate=1e-2)
    trainer.train()
    trainer.save_model()
    (pool,), saved = trainer.check().pooled, reload(old, folder)
    assert pool.before == pytest.approx(zero_shot(hf.CLIPModel.from_pretrained(old), processor, held_out)[0], abs=1e-5)
    assert pool.after == pytest.approx(zero_shot(saved, processor, held_out, folder / HEADS)[0], abs=1e-5)
    assert pool.after != pytest.approx(zero_shot(saved, processor, held_out)[0], abs=1e-3)
    assert not (folder / DENOMINATORS).exists()

    assert make("next", {"model": str(folder)}).check().pooled[0].before == pytest.approx(pool.after, abs=1e-5)
    make(lora=lora).save_model()
    assert not (folder / HEADS).exists()


@pytest.mark.parametrize("lora", [None, LORA], ids=["all weights", "lora"])
def test_the_check_command_gives_the_training_reports_losses(recipe, tmp_path, lora):
    path = recipe(lora=lora, class_head_rank=4, augment=["crop"])
    assert main(["train", path]) == 0
    shutil.rmtree(tmp_path / "cache")
    main(["check", path, "--report", str(tmp_path / "checked.json")])
    trained, checked = (
        [loss for part in (report.target, *report.tasks) for loss in (part.before, part.after)]
        for report in map(Report.load, (tmp_path / "run" / "retention.json", tmp_path / "checked.json"))
    )
    assert checked == pytest.approx(trained, abs=1e-5)


def test_the_cache_tells_prompts_and_class_lists_apart(make):
    def loss(classes, **settings):
        data = {"train_dataset": rows(classes, 0, 2), "eval_dataset": None}
        (pool,) = make(trainer=data, **settings).check().pooled
        assert pool.change == pytest.approx(0, abs=1e-6)
        return pool.before

    assert len({loss(["dog"]), loss(["owl"]), loss(["dog"], class_prompt="{}")}) == 3


@pytest.mark.parametrize("kind", ["metaclip_2", "altclip", "chinese_clip"])
def test_other_kinds_of_clip(make, processor, kind):
    model = make_model(processor, kind)
    before = zero_shot(model, processor, rows(OLD_CLASSES, 200, 30))[0]
    trainer = make(trainer={"model": model, "processing_class": processor}, class_head_rank=2, max_steps=1)
    trainer.train()
    assert trainer.check().pooled[0].before == pytest.approx(before, abs=1e-4)
    assert model.class_heads.B.any()


def test_a_classifier_on_clips_image_encoder_stays_a_classifier(old, make_config):
    model = hf.CLIPForImageClassification.from_pretrained(old)
    model.config.architectures = None
    assert make_objective(model, make_config()).name == "image_classification"
    with pytest.raises(InputError, match="class_head_rank is for CLIP-style models"):
        make_objective(model, make_config(class_head_rank=2))


@pytest.fixture
def weightless(old, tmp_path):
    """An error from this model came before its weights were looked for."""
    return str(shutil.copytree(old, tmp_path / "weightless", ignore=shutil.ignore_patterns("*.safetensors")))


IMAGE = {"image": picture("dog", 0)}


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ({"train_dataset": [IMAGE]}, {}, 'row 1: no "caption"'),
        ({"train_dataset": [IMAGE | {"caption": " ", "label": ""}]}, {}, '"caption" and "label" are empty'),
        ({"train_dataset": [IMAGE | {"caption": "a"}] * 2}, {}, "the same caption"),
        ({"train_dataset": [{"pixel_values": torch.zeros(3, 8, 8), "label": 0}]}, {}, "takes raw rows"),
        ({"train_dataset": captioned(["dog"], 0, 2)}, {"per_device_train_batch_size": 1}, "negatives are its batch"),
        ({"eval_dataset": [IMAGE | {"label": "sun"}]}, {}, "neither the target nor a protected task"),
        ({"protected_datasets": {"t": [IMAGE | {"caption": "a"}]}}, {}, 'row 1: no "label"'),
        ({"protected_datasets": {"t": [IMAGE | {"label": "Dog"}]}}, {}, "differs only in case"),
        ({"train_dataset": rows(["dog"], 0, 2), "protected_datasets": {"t": rows(["dog"], 2, 9)}}, {}, "one class"),
        ({"processing_class": hf.CLIPImageProcessorPil()}, {}, "both a tokenizer and an image processor"),
        ({}, {"max_length": 4}, "have the same tokens"),
        ({}, {"class_prompt": "a photo"}, "a text with {} for the name"),
        ({}, {"class_head_rank": 2, "load_best_model_at_end": True}, "would leave out the class heads"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(make, weightless, arguments, settings, message):
    with pytest.raises(InputError, match=message):
        make(trainer={"model": weightless, "eval_dataset": None} | arguments, **settings)


def test_stages_are_refused_before_the_weights_load(recipe, weightless, capsys):
    path = recipe(model_name_or_path=weightless, train=None, stages=[{"name": "pets", "train": "new.jsonl"}])
    assert main(["train", path]) == 2
    assert "the contrastive objective has none" in capsys.readouterr().err
