"""What is saved, loaded as TRL and `pipeline` load it, is the model that the report describes."""

from pathlib import Path

import pytest
import torch
import transformers as hf
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from retention_trainer import InputError, ProtectedTask, Report
from retention_trainer.cli import main
from retention_trainer.migrations import as_first_release
from retention_trainer.modeling.loading import ModelSource
from retention_trainer.modeling.weights import fingerprint
from retention_trainer.objectives.registry import make_objective

from .. import tiny
from ..tiny_families import FAMILIES, HELD_OUT, ROWS, save, train

trl = pytest.importorskip("trl")


def lora(**settings):
    return LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings)


def as_trl_loads(folder):
    from trl.trainer.utils import create_model_from_path

    return create_model_from_path(str(folder), device_map=None)


@torch.no_grad()
def loss(model, tokenizer):
    """The mean of each held-out row's loss. It is taken from the logits, since experts add a term to the model's."""
    losses = []
    for row in HELD_OUT:
        ids, labels = map(torch.tensor, tiny.tokenise(tokenizer, row).values())
        losses.append(torch.nn.functional.cross_entropy(model.eval()(input_ids=ids[None]).logits[0, :-1], labels[1:]))
    return pytest.approx(torch.stack(losses).mean().item(), abs=1e-4)


@pytest.fixture
def judge(make_recipe, tmp_path):
    """Run `check` or `merge` from `base` on the held-out rows, and return the task's result."""

    def run(base, new, merge_to=None, **settings):
        for name, rows in {"replay": ROWS[:4], "held": HELD_OUT}.items():
            tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
        protect = {"t": {"path": "replay.jsonl", "eval": "held.jsonl"}}
        recipe = make_recipe(
            model_name_or_path=base, protect=protect, train="replay.jsonl", compared_answers=0, **settings
        )
        report = merge_to / "retention.json" if merge_to else tmp_path / "report.json"
        report.unlink(missing_ok=True)
        command = ["merge", "--to", str(merge_to)] if merge_to else ["check", "--report", str(report)]
        main([command[0], str(recipe), "--new", str(new), *command[1:]])
        return Report.load(report).tasks[0]

    return run


@pytest.mark.parametrize("adapter", [False, True], ids=["all weights", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_saved_model_has_the_losses_in_the_report(make_trainer, tokenizer, tmp_path, family, adapter):
    base, run = save(family, tmp_path / "base", tokenizer), tmp_path / "run"
    # A task that has to gain moves one way. One that is only held can end where it began, which would prove nothing.
    protected = {"t": ProtectedTask(ROWS[:4], eval=HELD_OUT, allow=-1)}
    arguments = {"model": base, "peft_config": lora() if adapter else None, "protected_datasets": protected}
    _, task = train(make_trainer, arguments, objective="causal_lm" if family == "mistral3" else None)
    old = as_trl_loads(base)
    assert task.before == loss(old, tokenizer) and abs(task.change) > 0.005
    new = PeftModel.from_pretrained(old, run) if adapter else as_trl_loads(run)
    assert task.after == loss(new, tokenizer)
    assert adapter or type(new) is type(old)
    assert task.after == loss(hf.pipeline("text-generation", str(run), device="cpu").model, tokenizer)


def test_training_on_text_keeps_the_vision_tower_and_its_processor(make_trainer, tokenizer, tmp_path):
    base = save("qwen3_5", tmp_path / "base", tokenizer)
    hf.Qwen2VLImageProcessorPil(patch_size=4).save_pretrained(base)
    train(make_trainer, {"model": base}, compared_answers=2, max_new_tokens=2, weight_decay=0.1)
    old, new = (tiny.weights(as_trl_loads(folder).model.visual) for folder in (base, tmp_path / "run"))
    assert torch.equal(old, new)
    assert hf.Qwen2VLImageProcessorPil.from_pretrained(tmp_path / "run").patch_size == 4


def test_a_processor_that_needs_torchvision_gets_the_remedy(make_trainer, tokenizer, tmp_path):
    if hf.utils.is_torchvision_available():
        pytest.skip("needs torchvision to be absent")
    base = save("qwen3_5", tmp_path / "base", tokenizer)
    hf.Qwen2VLImageProcessorPil().save_pretrained(base)
    Path(base, "video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen3VLVideoProcessor"}')
    with pytest.raises(InputError, match=r"pip install torchvision.*objective: causal_lm"):
        make_trainer(trainer={"model": base}, objective="image_text_to_text")


def test_check_sees_the_change_in_an_adapter_that_trl_trained(judge, tokenizer, tmp_path):
    base = save("qwen3_5", tmp_path / "base", tokenizer)
    args = trl.SFTConfig(
        tmp_path / "trl", max_steps=2, learning_rate=3e-2, use_cpu=True, bf16=False, disable_tqdm=True
    )
    rows, own_tokenizer = Dataset.from_list(ROWS[:4]), hf.AutoTokenizer.from_pretrained(base)
    trainer = trl.SFTTrainer(base, args, train_dataset=rows, processing_class=own_tokenizer, peft_config=lora())
    trainer.train()
    trainer.save_model()
    task = judge(base, tmp_path / "trl")
    assert task.after == loss(PeftModel.from_pretrained(as_trl_loads(base), tmp_path / "trl"), tokenizer)
    assert abs(task.change) > 0.01


def test_what_was_saved_under_the_text_only_class_keeps_that_class(judge, make_trainer, tokenizer, tmp_path):
    base = save("qwen3_5", tmp_path / "base", tokenizer)
    adapter = get_peft_model(hf.AutoModelForCausalLM.from_pretrained(base), lora(init_lora_weights=False))
    adapter.save_pretrained(tmp_path / "adapter")
    expected = loss(adapter, tokenizer)
    task = judge(base, tmp_path / "adapter", merge_to=tmp_path / "merged")
    assert task.before == loss(as_trl_loads(base), tokenizer) and task.after == expected
    assert type(as_trl_loads(tmp_path / "merged")) is hf.Qwen3_5ForCausalLM
    assert train(make_trainer, {"model": tmp_path / "adapter"})[1].before == expected


def test_a_run_of_the_first_release_loads_the_text_only_class(make_config, tokenizer, tmp_path):
    source = ModelSource(save("qwen3_5", tmp_path / "base", tokenizer))
    objective = make_objective(source, make_config())
    as_first_release({}, source)
    assert type(objective.load(source)) is hf.Qwen3_5ForCausalLM


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        ("adapter_model", lambda weights: weights.popitem(), "adapter does not fit.*it lacks"),
        ("adapter_model", lambda weights: weights.update({"x.lora_A.weight": torch.ones(1)}), "no place for x.lora_A"),
        ("model", lambda weights: weights.pop("model.norm.weight"), "left random: model.norm.weight"),
    ],
)
def test_weights_that_do_not_load_are_refused(make_trainer, tokenizer, tmp_path, file, edit, cause):
    base = save("llama", tmp_path / "base", tokenizer)
    get_peft_model(as_trl_loads(base), lora()).save_pretrained(tmp_path / "adapter")
    (path,) = tmp_path.glob(f"*/{file}.safetensors")
    edit(weights := {name: weight.clone() for name, weight in load_file(path).items()})
    save_file(weights, path, {"format": "pt"})
    with pytest.raises(InputError, match=cause):
        train(make_trainer, {"model": tmp_path / "adapter"})


def test_lora_on_the_experts_own_parameters(make_trainer, tokenizer, tmp_path):
    base = save("gpt_oss", tmp_path / "base", tokenizer)
    experts = lora(target_modules=[], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    trainer, task = train(make_trainer, {"model": base, "peft_config": experts})
    assert trainer._protection.settings["the old model"] == fingerprint(as_trl_loads(base))
    assert task.after == loss(PeftModel.from_pretrained(as_trl_loads(base), tmp_path / "run"), tokenizer)
    assert abs(task.change) > 0.005


def test_offloaded_weights_are_judged_merged_and_adapted(judge, make_trainer, tokenizer, tmp_path):
    base = save("llama", tmp_path / "base", tokenizer)
    adapter = get_peft_model(as_trl_loads(base), lora(init_lora_weights=False))
    adapter.save_pretrained(tmp_path / "adapter")
    device_map = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], "cpu")
    device_map |= {"model.layers.1": "disk", "lm_head": "disk"}
    kwargs = {"device_map": device_map, "offload_folder": str(tmp_path / "offload")}
    offloaded = ModelSource(base, kwargs).load_base(hf.AutoModelForCausalLM)
    assert offloaded.lm_head.weight.is_meta and fingerprint(offloaded) == fingerprint(as_trl_loads(base))
    for merge_to in (None, tmp_path / "merged"):
        task = judge(base, tmp_path / "adapter", merge_to, model_init_kwargs=kwargs)
        assert task.before == loss(as_trl_loads(base), tokenizer) and task.after == loss(adapter, tokenizer)
    _, task = train(make_trainer, {"model": base, "peft_config": lora()}, model_init_kwargs=kwargs)
    assert task.after == loss(PeftModel.from_pretrained(as_trl_loads(base), tmp_path / "run"), tokenizer)
    with pytest.raises(InputError, match="offloads weights that are to be trained"):
        train(make_trainer, {"model": base}, name="whole", model_init_kwargs=kwargs)
    get_peft_model(as_trl_loads(base), lora(modules_to_save=["lm_head"])).save_pretrained(tmp_path / "head")
    with pytest.raises(InputError, match="replaces a layer that device_map offloads"):
        make_trainer(trainer={"model": tmp_path / "head"}, model_init_kwargs=kwargs)
