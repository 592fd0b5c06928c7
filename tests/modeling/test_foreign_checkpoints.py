"""Checkpoints as other trainers leave them, against what the stock classes load."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from retention_trainer import InputError, ProtectedTask, check
from retention_trainer.cli import main
from retention_trainer.modeling.loading import ModelSource
from retention_trainer.objectives.classification.classes import label_settings
from retention_trainer.objectives.generative import head
from retention_trainer.objectives.registry import make_objective
from retention_trainer.report import card, html

from .. import tiny, tiny_kinds

ROWS = tiny.unseen_rows("last", 8)
NAMES = ["a", "b", "c"]


def with_lora(model, **settings):
    settings = {"target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"} | settings
    return get_peft_model(model, LoraConfig(r=2, init_lora_weights=False, **settings))


@pytest.fixture
def base(tmp_path, tokenizer, monkeypatch):
    """A model in the folder `old`, with spare rows in its vocabulary."""
    monkeypatch.chdir(tmp_path)
    model = tiny.make_model(tokenizer, initializer_range=0.1)
    model.resize_token_embeddings(len(tokenizer) + 40, mean_resizing=False)
    tiny_kinds.save("old", model, tokenizer)
    return hf.AutoModelForCausalLM.from_pretrained("old")


@pytest.fixture
def judge(make_config, tokenizer):
    """Check `new` against `old`, and that its loss is that of `truth`."""

    def run(truth, new="new"):
        protected = {"t": ProtectedTask(ROWS[:4], eval=ROWS[4:])}
        report = check("old", new, protected_datasets=protected, args=make_config(compared_answers=0))
        assert report.tasks[0].after == pytest.approx(tiny.full_loss(truth, tokenizer, ROWS[4:]).item(), abs=1e-4)
        return report

    return run


def load(name, config, old=None):
    source = ModelSource(name, None, old)
    return make_objective(source, config).load(source)


def record(base):
    config = Path("new/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"base_model_name_or_path": base}))


@pytest.mark.parametrize("recorded", ["./pretrained/base", "D:\\models\\base", "/models/gone", None])
def test_the_old_model_stands_in_for_a_base_that_is_gone(base, recorded):
    with_lora(base).save_pretrained("new")
    record(recorded)
    source = ModelSource("new", None, "old")
    assert source.base == "old" and (recorded or "records no base") in source.notes[0]
    with pytest.raises(InputError, match="Set base_model_name_or_path"):
        ModelSource("new")


def test_every_form_of_the_report_begins_with_the_base(base, judge, tokenizer):
    (adapter := with_lora(base)).save_pretrained("new")
    record("/models/gone")
    report = judge(adapter)
    report.save("report.json")
    card.add_to_model_card(Path("README.md"), report)
    for text in (str(report), html.render(report)):
        assert text.index("/models/gone") < text.index("Kept")
    published = Path("README.md").read_text()
    assert published.index("The adapter was put on") < published.index("Kept") and "/models/gone" not in published
    assert list(json.loads(Path("report.json").read_text()))[:3] == ["format_version", "verdict", "loaded"]

    tiny.make_model(tokenizer, initializer_range=0.3).save_pretrained("other")
    (adapter := with_lora(hf.AutoModelForCausalLM.from_pretrained("other"))).save_pretrained("new")
    assert "other. The old model has another" in judge(adapter).loaded[0]


def wrapped(key):
    key = key.replace(".self_attn.", "._fsdp_wrapped_module._checkpoint_wrapped_module.self_attn.")
    return "module._orig_mod." + key.replace(".mlp.", "._orig_mod.mlp.module.")


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
@pytest.mark.parametrize("form", ["adapter", "whole", "sharded"])
def test_wrappers_are_taken_out_of_the_names_for_good(base, make_config, form, suffix):
    model = with_lora(base) if form == "adapter" else base
    model.save_pretrained("new", **{"max_shard_size": "100KB"} if form == "sharded" else {})
    shutil.copy("old/tokenizer.json", "new")
    places, plain = {}, set()
    for file in list(Path("new").glob("*.safetensors")):
        plain |= load_file(file).keys()
        weights = {wrapped(key): weight.clone() for key, weight in load_file(file).items()}
        file.unlink()
        if suffix == ".bin":
            file = file.with_name(("" if form == "adapter" else "pytorch_") + file.stem + suffix)
        (torch.save if suffix == ".bin" else save_file)(weights, file)
        places |= dict.fromkeys(weights, file.name)
    if form == "sharded":
        Path("new/model.safetensors.index.json").unlink()
        index = "pytorch_model.bin.index.json" if suffix == ".bin" else "model.safetensors.index.json"
        Path("new", index).write_text(json.dumps({"metadata": {}, "weight_map": places}))
    loaded = load("new", make_config())
    assert torch.equal(tiny.weights(loaded), tiny.weights(model))
    loaded.save_pretrained("again")
    assert load_file(next(Path("again").glob("*.safetensors"))).keys() == plain


@pytest.mark.parametrize(("lora", "rows"), [(True, 0), (False, 0), (False, 64)])
def test_a_resized_vocabulary(base, judge, tokenizer, monkeypatch, lora, rows):
    base.resize_token_embeddings(len(tokenizer) + rows, mean_resizing=False)
    (model := with_lora(base) if lora else base).save_pretrained("new")
    whole = judge(model).tasks[0].kl
    monkeypatch.setattr(head, "MOST_LOGITS", 1000)
    assert judge(model).tasks[0].kl == pytest.approx(whole, abs=1e-4)


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_with_no_final_model_gives_its_last_whole_checkpoint(base, judge, make_config, lora):
    model = with_lora(base) if lora else base
    for step in (9, 10, 11):
        next(weight for weight in model.parameters() if weight.requires_grad).data.mul_(1.5 if step < 11 else 1)
        model.save_pretrained(folder := Path(f"new/checkpoint-{step}"))
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "max_steps": 12}))
    (file := next(folder.glob("*.safetensors"))).write_bytes(file.read_bytes()[:-8])
    assert "its checkpoint-10 was loaded, at step 10 of 12" in judge(model).loaded[0]

    # The config and the tokenizer may be beside the checkpoints. A whole model can also have the old one's.
    config = shutil.move(next(Path("new/checkpoint-10").glob("adapter_config.json" if lora else "config.json")), "new")
    tiny.make_tokenizer(tiny.CHATML).save_pretrained("new")
    assert ModelSource("new/checkpoint-10").processor(hf.AutoTokenizer).chat_template == tiny.CHATML
    assert torch.equal(tiny.weights(load("new", make_config())), tiny.weights(model))
    Path(config).unlink()
    with pytest.raises(InputError, match=r"and no \w*config\.json"):
        ModelSource("new")
    if not lora:
        assert torch.equal(tiny.weights(load("new", make_config(), "old")), tiny.weights(model))


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("model_class", "problem"),
    [
        (hf.BertForSequenceClassification, None),
        (hf.BertForSequenceClassification, "multi_label_classification"),
        (hf.BertForTokenClassification, None),
    ],
)
@pytest.mark.parametrize("theirs", [["c", "a", "b"], ["b", "new", "c", "a"]])
def test_classes_are_matched_by_name(tmp_path, monkeypatch, make_config, model_class, problem, theirs, lora):
    monkeypatch.chdir(tmp_path)
    tiny_kinds.save("old", tiny_kinds.bert(model_class, NAMES, problem_type=problem), tiny_kinds.tokenizer())
    model = model_class.from_pretrained("old", **label_settings(theirs), ignore_mismatched_sizes=True)
    if lora:
        model = with_lora(model, target_modules=["query"], task_type=None, modules_to_save=["classifier"])
    model.eval().save_pretrained("new")
    Path("new/classes.json").write_text(json.dumps({"format_version": 1, "classes": theirs}))
    objective = make_objective(ModelSource("old"), make_config())
    objective.compare_with(new := ModelSource("new"), "old")
    loaded, ids, ours = objective.load(new).eval(), torch.tensor([[5, 6, 7]]), [*NAMES, "new"][: len(theirs)]
    assert list(loaded.config.id2label.values()) == ours
    assert torch.allclose(loaded(ids).logits, model(ids).logits[..., [theirs.index(name) for name in ours]])


def test_a_detectors_classes_are_matched_by_name(old_of_kind, tmp_path, make_config):
    old = old_of_kind("detector")
    model = hf.AutoModelForObjectDetection.from_pretrained(old)
    model.config.update(label_settings(list(model.config.id2label.values())[::-1]))
    model.save_pretrained(tmp_path)
    objective = make_objective(ModelSource(old), make_config())
    objective.compare_with(new := ModelSource(str(tmp_path)), old)
    pixels, count = torch.rand(1, 3, 32, 32), model.config.num_labels
    order = [*reversed(range(count)), count]  # The last logit is for "no object".
    assert torch.allclose(objective.load(new)(pixels).logits, model(pixels).logits[..., order], atol=1e-6)


def test_a_model_that_lacks_an_old_class_is_refused(tmp_path, make_config):
    for name, classes in {"old": NAMES, "new": ["c", "a", "d"]}.items():
        model = tiny_kinds.bert(hf.BertForSequenceClassification, classes)
        tiny_kinds.save(tmp_path / name, model, tiny_kinds.tokenizer())
    with pytest.raises(InputError, match="its classes lack b,"):
        make_objective(ModelSource(str(tmp_path / "old")), make_config()).compare_with(
            ModelSource(str(tmp_path / "new")), "old"
        )


def test_a_repair_keeps_added_tokens_and_a_template_that_renders_alike(base, capsys):
    tiny.make_tokenizer(tiny.CHATML).save_pretrained("old")
    (own := tiny.make_tokenizer("{# tidied #}" + tiny.CHATML)).add_tokens(["<tool>"])
    base.resize_token_embeddings(len(own))
    tiny_kinds.save("new", base, own)
    tiny.write_jsonl(Path("rows.jsonl"), ROWS)
    flags = "--old old --new new --protect.t rows.jsonl --max_steps 1 --compared_answers 0 --learning_rate 0.001"
    command = ["repair", *flags.split(), "--reference_cache_dir", "cache", "--use_cpu", "--output_dir"]
    assert main([*command, "fixed"]) == 0
    saved = hf.AutoTokenizer.from_pretrained("fixed")
    assert (saved.get_vocab(), saved.chat_template) == (own.get_vocab(), own.chat_template)
    tiny.make_tokenizer("Hello " + tiny.CHATML).save_pretrained("new")
    assert main([*command, "refused"]) == 2 and "gets other tokens" in capsys.readouterr().err
