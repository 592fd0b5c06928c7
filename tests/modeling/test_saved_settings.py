"""What is saved beside the weights, read back with stock classes alone."""

import pytest
import torch
import transformers as hf
from peft import LoraConfig, PeftModel, get_peft_model

from retention_trainer import RetentionMixin
from retention_trainer.cli import main
from retention_trainer.modeling.weights import fingerprint, trains_only_fresh_lora
from retention_trainer.objectives.adapters import prepare_adapter
from retention_trainer.objectives.generative import stop_token

from .. import tiny
from ..tiny_families import ROWS, train

LORA = {"r": 2, "target_modules": "all-linear"}
TEMPLATE = {"chat_template": tiny.CHATML}


@pytest.fixture
def base(tmp_path):
    """A base model: no template, a turn end that it neither stops at nor was taught, and an idle temperature."""
    tokenizer = tiny.make_tokenizer(pad_token="<s>")
    tokenizer.eos_token = "<s>"
    model = tiny.make_model(tokenizer)
    model.lm_head.weight.data[0] = 0
    model.save_pretrained(folder := tmp_path / "base")
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2, "do_sample": false, "temperature": 0.7}')
    return str(folder)


def assert_is_ready_to_chat(folder):
    assert hf.AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHATML
    config = hf.GenerationConfig.from_pretrained(folder)
    assert sorted(config.eos_token_id) == [0, 2] and config.temperature == 0.7


def test_a_model_and_its_checkpoints_have_the_template_and_stop_at_the_turn_end(make_trainer, base, tmp_path):
    train(make_trainer, {"model": base}, chat_template_kwargs=TEMPLATE, save_strategy="steps", save_steps=1)
    for folder in ("run", "run/checkpoint-1"):
        assert_is_ready_to_chat(tmp_path / folder)
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run")
    assert model.generate(torch.tensor([[5]]), max_new_tokens=4, sequence_bias=[[[0], 99.0]]).tolist() == [[5, 0]]


def test_so_have_an_adapter_and_its_merge(make_recipe, base, tmp_path):
    tiny.write_jsonl(tmp_path / "few.jsonl", ROWS)
    tiny.write_jsonl(tmp_path / "kept.jsonl", tiny.unseen_rows("first", 10))
    keys = {"train": "few.jsonl", "protect": {"t": "kept.jsonl"}, "max_steps": 1, "compared_answers": 0}
    recipe = str(make_recipe(model_name_or_path=base, lora=LORA, chat_template_kwargs=TEMPLATE, **keys))
    main(["train", recipe])
    main(["merge", recipe, "--to", str(tmp_path / "merged")])
    for folder in ("run", "merged"):
        assert_is_ready_to_chat(tmp_path / folder)


def test_so_has_a_model_that_another_trainer_trained(base, tmp_path):
    class Trainer(RetentionMixin, hf.Trainer):
        pass

    tokenizer = hf.AutoTokenizer.from_pretrained(base)
    trainer = Trainer(
        hf.AutoModelForCausalLM.from_pretrained(base),
        hf.TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True, disable_tqdm=True),
        train_dataset=[tiny.tokenise(tokenizer, ROWS[0])],
        processing_class=tokenizer,
        protected_datasets={"t": ROWS},
        retention_kwargs={
            "chat_template_kwargs": TEMPLATE,
            "compared_answers": 0,
            "reference_cache_dir": str(tmp_path),
        },
    )
    trainer.train()
    trainer.save_model()
    assert_is_ready_to_chat(tmp_path / "run")


def without_turn_end(base, row="zero", **settings):
    hf.set_seed(0)
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.from_pretrained(base, **settings))
    rows = model.lm_head.weight.data
    rows[0] = {"zero": 0, "like another": rows[1] * 1.001, "own": -rows[1]}[row]
    model.generation_config = hf.GenerationConfig(eos_token_id=2)
    model.save_pretrained(base)
    return hf.AutoModelForCausalLM.from_pretrained(base)


def chat_trainer(make_trainer, base, lora=None, name="run", **settings):
    arguments = {"model": base, "peft_config": LoraConfig(**LORA | (lora or {})), "train_dataset": ROWS}
    arguments |= {"protected_datasets": {"t": ROWS}}
    return make_trainer(name, arguments, chat_template_kwargs=TEMPLATE, compared_answers=0, **settings)


@pytest.mark.parametrize("tied", [False, True])
def test_an_adapter_learns_a_turn_end_that_its_base_never_did(make_trainer, base, tmp_path, tied):
    old = without_turn_end(base, tie_word_embeddings=tied)
    trainer = chat_trainer(make_trainer, base, max_steps=30, learning_rate=2e-2, method="none")
    trainer.train()
    trainer.save_model()
    tokenizer = hf.AutoTokenizer.from_pretrained(tmp_path / "run")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": ROWS[0]["prompt"]}], add_generation_prompt=True, return_tensors="pt"
    )
    with trainer.model.disable_adapter():
        assert torch.equal(trainer.model(**prompt).logits, old(**prompt).logits)
    stock = PeftModel.from_pretrained(old, tmp_path / "run")
    assert stock.generate(**prompt, max_new_tokens=8, eos_token_id=0)[0, -1] == 0
    assert torch.allclose(stock(**prompt).logits, trainer.model(**prompt).logits, atol=1e-5)
    assert torch.allclose(stock.merge_and_unload()(**prompt).logits, trainer.model(**prompt).logits, atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"trainable_token_indices": [7]},
        {"modules_to_save": ["embed_tokens"]},
        {"target_modules": ["embed_tokens"]},
    ],
    ids=str,
)
def test_a_trainable_turn_end_changes_nothing_at_first(make_trainer, base, tmp_path, tied, lora):
    old, ids = without_turn_end(base, "like another", tie_word_embeddings=tied), torch.tensor([[0, 7, 9]])
    trainer = chat_trainer(make_trainer, base, lora)
    model, before = trainer.model, fingerprint(trainer.model)
    prepare_adapter(model, trainer._objective, None, can_grow=True)
    assert torch.equal(model(ids).logits, old(ids).logits)
    assert trains_only_fresh_lora(model) == ("modules_to_save" not in lora)
    assert "trainable_token_indices" in lora or fingerprint(model) == before
    model(ids).logits[..., 0].sum().backward()
    for name, weight in model.named_parameters():
        if "trainable_tokens_delta" in name:
            weight.data -= weight.grad
    assert not torch.equal(model.get_output_embeddings().weight[0], old.lm_head.weight[0])
    assert fingerprint(model) != before
    model.save_pretrained(tmp_path / "saved")
    assert torch.allclose(PeftModel.from_pretrained(old, tmp_path / "saved")(ids).logits, model(ids).logits)


@pytest.mark.parametrize("had_it", [False, True])
def test_a_resumed_adapter_trains_what_its_checkpoint_did(make_trainer, base, tmp_path, monkeypatch, had_it):
    settings = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    with monkeypatch.context() as patch:
        if not had_it:
            patch.setattr(stop_token, "make_trainable", lambda *_: None)
        (whole := chat_trainer(make_trainer, base, **settings)).train()
    (resumed := chat_trainer(make_trainer, base, name="again", **settings)).train(str(tmp_path / "run/checkpoint-1"))
    assert bool(resumed.model.active_peft_config.trainable_token_indices) == had_it
    assert torch.equal(tiny.weights(resumed.model), tiny.weights(whole.model))


@pytest.mark.parametrize(
    ("row", "own_optimizer", "is_added"), [("zero", False, True), ("zero", True, False), ("own", False, False)]
)
def test_a_hosts_adapter_gets_the_turn_end_or_a_warning(base, tmp_path, caplog, row, own_optimizer, is_added):
    class Trainer(RetentionMixin, hf.Trainer):
        pass

    model, tokenizer = get_peft_model(without_turn_end(base, row), LoraConfig(**LORA)), tiny.make_tokenizer()
    Trainer(
        model,
        hf.TrainingArguments(tmp_path / "run", max_steps=1, use_cpu=True, disable_tqdm=True, save_strategy="no"),
        train_dataset=[tiny.tokenise(tokenizer, ROWS[0])],
        processing_class=hf.AutoTokenizer.from_pretrained(base),
        optimizers=(torch.optim.AdamW(model.parameters()) if own_optimizer else None, None),
        protected_datasets={"t": ROWS},
        retention_kwargs={"chat_template_kwargs": TEMPLATE, "reference_cache_dir": str(tmp_path / "cache")},
    ).train()
    assert bool(model.get_output_embeddings().weight[0].any()) == (is_added or row == "own")
    assert bool(model.active_peft_config.trainable_token_indices) == is_added
    assert ("never trained to write <|end|>" in caplog.text) == own_optimizer
    assert "the base model does not stop at <|end|>" in caplog.text
