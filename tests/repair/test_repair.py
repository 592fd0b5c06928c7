"""`repair`, on models that the stock `Trainer` has fine-tuned and broken."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from retention_trainer import Report
from retention_trainer.cli import main
from retention_trainer.objectives.classification.classes import grow_head

from .. import tiny, tiny_classifiers
from ..conftest import QUICK
from ..tiny_classifiers import NEW_CLASSES, OLD_CLASSES

NEW, HELD_OUT = tiny.skill_rows("new")[:256], tiny.skill_rows("new")[256:320]
KEPT = tiny.unseen_rows("first")[220:]


@pytest.fixture
def repair(tmp_path, monkeypatch, seed):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "first.jsonl", tiny.unseen_rows("first", 160))
    tiny.write_jsonl(tmp_path / "held.jsonl", tiny.unseen_rows("first")[160:220])
    tiny.write_jsonl(tmp_path / "new.jsonl", NEW)
    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in NEW])
    settings = QUICK | {"reference_cache_dir": "cache", "disable_tqdm": True, "seed": seed, "output_dir": "fixed"}
    flags = [word for key, value in settings.items() for word in (f"--{key}", str(value))]
    flags += ["--protect.first.path", "first.jsonl", "--protect.first.eval", "held.jsonl"]
    return lambda *own: main(["repair", *flags, *map(str, own)])


def load(folder):
    is_adapter = Path(folder, "adapter_config.json").exists()
    return (AutoPeftModelForCausalLM if is_adapter else AutoModelForCausalLM).from_pretrained(folder)


@torch.no_grad()
def losses(model, tokenizer):
    """On the old skill and on the new one, on rows that no run has read."""
    return [tiny.full_loss(model, tokenizer, rows).item() for rows in (KEPT, HELD_OUT)]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


@pytest.mark.outcome
@pytest.mark.parametrize(("lora", "rows"), [(False, "new.jsonl"), (True, "prompts.jsonl")])
def test_the_old_skill_comes_back_and_the_new_one_stays(repair, old_model, tuned_model, tokenizer, capsys, lora, rows):
    tuned, files = tuned_model(lora), contents(tuned_model(lora))
    assert repair("--new", tuned, "--train", rows, *["--old", old_model] * (not lora)) == 0
    report, printed = Report.load("fixed/retention.json"), capsys.readouterr().out
    old, broken, fixed = (losses(load(folder), tokenizer) for folder in (old_model, tuned, "fixed"))
    assert (report.before_repair.verdict, report.verdict) == ("forgot", "kept")
    assert broken[0] > old[0] + 1 and fixed[0] < old[0] + 0.05
    assert old[1] - fixed[1] > 0.95 * (old[1] - broken[1]) and report.before_repair.steps < 100

    assert contents(tuned) == files
    before, after = (load_file(next(Path(folder).glob("*.safetensors"))) for folder in (tuned, "fixed"))
    assert {name: one.shape for name, one in before.items()} == {name: one.shape for name, one in after.items()}
    (flips,) = [line.split() for line in printed.splitlines() if line.startswith("first") and " flips " in line]
    assert flips[2:] == ["60/60", "0/60"]
    assert all("The repair took" in Path("fixed", name).read_text() for name in ("README.md", "retention.html"))


@pytest.mark.outcome
def test_with_no_rows_it_keeps_more_of_the_new_skill_than_blending(repair, old_model, tuned_model, tokenizer):
    assert repair("--old", old_model, "--new", tuned_model(False)) == 0
    report, fixed = Report.load("fixed/retention.json"), losses(load("fixed"), tokenizer)
    assert report.verdict == "kept" and any("cannot be measured" in warning for warning in report.warnings)
    old, tuned = (load(folder).state_dict() for folder in (old_model, tuned_model(False)))
    blends, model = [], load(old_model)
    for share in torch.arange(0, 1, 0.05):
        model.load_state_dict({name: old[name].lerp(tuned[name], share) for name in old})
        blends.append(losses(model, tokenizer))
    assert fixed[1] < min(new for kept, new in blends if kept <= max(fixed[0], blends[0][0] + 0.05))


@pytest.mark.outcome
@pytest.mark.parametrize("lora", [False, True])
def test_a_classifier_that_gained_classes(repair, old_classifier, tmp_path, capsys, lora):
    old, processor = old_classifier("bert"), tiny_classifiers.make_processor("bert")
    grow_head(model := tiny_classifiers.model_class("bert").from_pretrained(old), OLD_CLASSES + NEW_CLASSES)
    new = tiny_classifiers.rows("bert", NEW_CLASSES, 0, 60)
    if lora:
        model = get_peft_model(model, LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value"]))
    trainer = tiny_classifiers.stock_trainer(model, processor, new, "tuned", max_steps=60, learning_rate=1e-2)
    trainer.train()
    trainer.save_model()
    tiny.write_jsonl(tmp_path / "new.jsonl", new)
    tiny.write_jsonl(tmp_path / "first.jsonl", tiny_classifiers.rows("bert", OLD_CLASSES, 100, 50))
    tiny.write_jsonl(tmp_path / "held.jsonl", tiny_classifiers.rows("bert", OLD_CLASSES, 150, 15))
    flags = ["--old", old, "--new", "tuned", "--train", "new.jsonl", "--protect.first.split_by", "label"]
    if lora:
        assert repair(*flags) == 2 and "classes.json" in capsys.readouterr().err
        Path("tuned/classes.json").write_text(json.dumps({"format_version": 1, "classes": OLD_CLASSES + NEW_CLASSES}))

    def load_classifier(folder):
        base = tiny_classifiers.model_class("bert").from_pretrained(old if lora else folder)
        grow_head(base, OLD_CLASSES + NEW_CLASSES)
        return PeftModel.from_pretrained(base, folder) if lora else base

    assert repair(*flags) == 0
    fixed = load_classifier("fixed")
    kept, learnt = (tiny_classifiers.rows("bert", classes, 200, 20) for classes in (OLD_CLASSES, NEW_CLASSES))
    assert tiny_classifiers.loss_and_accuracy(model, processor, kept)[1] < 0.8
    assert min(tiny_classifiers.loss_and_accuracy(fixed, processor, rows)[1] for rows in (kept, learnt)) > 0.95

    # The last checkpoint is from before the head's fit, which a resumed run makes again.
    (last,) = Path("fixed").glob("checkpoint-*")
    assert not torch.equal(tiny.weights(load_classifier(last)), tiny.weights(fixed))
    assert repair(*flags, "--output_dir", "resumed", "--resume_from_checkpoint", last) == 0
    assert torch.equal(tiny.weights(load_classifier("resumed")), tiny.weights(fixed))


def test_it_resumes_for_the_same_tuned_model_only(repair, old_model, tuned_model, capsys):
    short = ["--old", old_model, "--max_steps", 4, "--save_steps", 2, "--compared_answers", 0]
    assert repair(*short, "--new", tuned_model(False)) == 0
    last, *_, saved = Report.load("fixed/retention.json").finish  # Four steps are too few, so it gives up a share.
    assert not last.holds and saved.is_saved and saved.holds and saved.share < 1
    resumed = ["--output_dir", "resumed", "--resume_from_checkpoint", "fixed/checkpoint-2"]
    assert repair(*short, *resumed, "--new", old_model) == 2
    assert "cannot resume" in capsys.readouterr().err
    assert repair(*short, *resumed, "--new", tuned_model(False)) == 0
    assert contents("resumed")["model.safetensors"] == contents("fixed")["model.safetensors"]


def test_a_model_that_needs_no_repair_comes_out_as_it_was(repair, old_model):
    for flags in ([], ["--resume_from_checkpoint"]):
        assert repair("--old", old_model, "--new", old_model, "--learning_rate", 1, *flags) == 0
        assert json.loads(Path("fixed/checkpoint-1/trainer_state.json").read_text())["max_steps"] == 100
        assert json.loads(Path("fixed/retention.json").read_text())["before_repair"]["steps"] == 1
        assert torch.equal(tiny.weights(load("fixed")), tiny.weights(load(old_model)))


def test_the_tuned_model_writes_whole_answers_only_if_they_could_change_its_verdict(repair, old_model, tuned_model):
    flags = ["--old", old_model, "--protect.first.answers", "model", "--max_new_tokens", 2, "--max_steps", 1]
    for new, verdict in ((tuned_model(False), "forgot"), (old_model, "kept")):
        assert repair(*flags, "--new", new, "--overwrite_output_dir") == 0
        before = (report := Report.load("fixed/retention.json")).before_repair
        assert before.verdict == verdict and report.tasks[0].cut_answers.compared > 0
        assert (before.tasks[0].cut_answers.compared > 0) == (verdict == "kept")


def test_a_rate_that_cannot_be_chosen_is_asked_for(repair, old_model, capsys):
    get_peft_model(load(old_model), IA3Config(task_type="CAUSAL_LM")).save_pretrained("tuned")
    assert repair("--new", "tuned", "--compared_answers", 0) == 2 and "Set learning_rate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--old", "{old}", "--output_dir", "tuned", "--overwrite_output_dir"], "would be replaced"),
        (["--old", "{old}", "--lora.r", "2"], "takes no lora"),
        (["--old", "{old}", "--method", "none"], "protects nothing"),
        (["--old", "{old}", "--load_best_model_at_end", "--eval_strategy", "steps", "--eval", "new.jsonl"], "ends on"),
        (["--old", "{old}"], "another chat template"),
        ([], "Name that with --old"),
    ],
)
def test_refusals(repair, old_model, capsys, flags, cause):
    load(old_model).save_pretrained("tuned")
    tiny.make_tokenizer(tiny.CHATML).save_pretrained("tuned")
    assert repair("--new", "tuned", *(flag.format(old=old_model) for flag in flags)) == 2
    assert cause in capsys.readouterr().err and not Path("fixed/model.safetensors").exists()
