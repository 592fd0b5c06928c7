import pytest
import torch
from peft import AutoPeftModelForSeq2SeqLM, LoraConfig
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainingArguments,
    set_seed,
)

from retention_trainer import InputError, ProtectedTask

from ... import tiny

TOKENIZER = tiny.make_tokenizer(pad_token="<s>")
TOKENIZER.backend_tokenizer.post_processor = TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 0)])
SKILLS = ["first", "last"]


def tokenise(row):
    return {"input_ids": TOKENIZER.encode(row["prompt"]), "labels": TOKENIZER.encode(row["completion"])}


@torch.no_grad()
def full_loss(model, rows):
    batches = ({name: torch.tensor([ids]) for name, ids in tokenise(row).items()} for row in rows)
    return torch.stack([model.eval()(**batch).loss for batch in batches]).mean().item()


def teach(folder):
    ids = {"pad_token_id": 2, "eos_token_id": 0, "decoder_start_token_id": 2}
    set_seed(0)
    config = T5Config(vocab_size=400, d_model=48, d_kv=12, d_ff=96, num_layers=1, num_heads=4, dropout_rate=0, **ids)
    args = TrainingArguments(folder, max_steps=300, learning_rate=5e-3, save_strategy="no", use_cpu=True)
    args.per_device_train_batch_size = 32
    rows = [tokenise(row) for skill in SKILLS for row in tiny.skill_rows(skill)[:250]]
    trainer = Trainer(
        T5ForConditionalGeneration(config), args, DataCollatorForSeq2Seq(TOKENIZER), rows, None, TOKENIZER
    )
    trainer.train()
    trainer.save_model()


@pytest.fixture
def old_t5(trained_once):
    return trained_once("t5", teach)


@pytest.fixture
def make(make_trainer, old_t5):
    def make(name="run", trainer=None, **settings):
        protected = {s: ProtectedTask(tiny.unseen_rows(s, 150), eval=tiny.unseen_rows(s)[150:200]) for s in SKILLS}
        arguments = {"model": old_t5, "protected_datasets": protected, "eval_dataset": tiny.unseen_rows("new")[20:60]}
        return make_trainer(name, arguments | (trainer or {}), **settings)

    return make


@pytest.mark.outcome
@pytest.mark.parametrize("adapter", [False, True], ids=["all weights", "lora"])
def test_plain_fine_tuning_forgets_and_auto_does_not(make, old_t5, tmp_path, adapter):
    reports, held_out = {}, tiny.unseen_rows("first")[150:200]
    for method in ("none", "auto"):
        arguments = {"peft_config": LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if adapter else None}
        trainer = make(method, arguments, method=method, max_steps=120, learning_rate=5e-3, metric="exact_match")
        trainer.train()
        trainer.save_model()
        reports[method] = trainer.check()
    saved = (AutoPeftModelForSeq2SeqLM if adapter else AutoModelForSeq2SeqLM).from_pretrained(tmp_path / "auto")
    expected = [full_loss(model, held_out) for model in (AutoModelForSeq2SeqLM.from_pretrained(old_t5), saved)]
    plain, auto = reports.values()
    assert [auto.tasks[0].before, auto.tasks[0].after] == pytest.approx(expected, abs=1e-4)
    assert plain.verdict == "forgot"
    assert max(task.change for task in auto.tasks) < 0.05
    assert auto.target.before - auto.target.after > 0.9 * (plain.target.before - plain.target.after)
    assert all(task.metric.before > 0.9 and task.metric.after > 0.9 for task in auto.tasks)
    assert all(task.metric.after < 0.5 for task in plain.tasks)


def test_the_old_models_own_answers(make):
    prompts = [{"prompt": row["prompt"]} for row in tiny.unseen_rows("last", 70)]
    (task,) = (
        make(trainer={"protected_datasets": {"last": ProtectedTask(prompts[:10], eval=prompts[10:])}}).check().tasks
    )
    assert (task.verdict, task.rows, task.metric) == ("kept", 60, None)
    assert all(pair.old == pair.new == f"the end is {pair.prompt.split()[-1]}" for pair in task.answers.examples)


def test_accumulation_and_tokenised_rows_give_the_same_update(make):
    def weights(name, rows, size, steps):
        settings = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps}
        trainer = make(name, {"train_dataset": rows}, optim="sgd", learning_rate=0.1, max_grad_norm=0, **settings)
        trainer.train()
        return tiny.weights(trainer.model)

    # Answers of unequal length, so that a mean of the micro-batches' means would differ.
    rows = [row | {"completion": row["completion"] * (1 + i % 3)} for i, row in enumerate(tiny.skill_rows("new")[:64])]
    torch.testing.assert_close(weights("whole", rows, 8, 1), weights("parts", list(map(tokenise, rows)), 2, 4))


def test_plain_text_is_refused(make):
    with pytest.raises(InputError, match="row 1: this model reads one prompt"):
        make(trainer={"train_dataset": [{"text": "red"}]})


def test_label_smoothing_gives_the_stock_trainers_loss(old_t5, make_trainer, tmp_path):
    rows, settings = tiny.skill_rows("new")[:8], {"max_steps": 1, "label_smoothing_factor": 0.1}
    ours = make_trainer(trainer={"model": old_t5, "train_dataset": rows}, **settings).train()
    model = AutoModelForSeq2SeqLM.from_pretrained(old_t5)
    args = TrainingArguments(tmp_path / "stock", use_cpu=True, save_strategy="no", **settings)
    stock = Trainer(model, args, DataCollatorForSeq2Seq(TOKENIZER, model), list(map(tokenise, rows))).train()
    assert ours.training_loss == pytest.approx(stock.training_loss, rel=1e-5)
