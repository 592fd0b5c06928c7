"""`RetentionMixin` on TRL's trainers, against the same trainers without it."""

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, set_seed

pytest.importorskip("trl")  # A machine set up for `make test-gpu` may lack it.
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from retention_trainer import InputError, ProtectedTask, RetentionMixin

from . import tiny
from .hosts import PROTECTED, ROWS, make_host, preference

#: Turns with nothing around them, as the old model learnt them.
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}"
)


class RetentionSFTTrainer(RetentionMixin, SFTTrainer):
    pass


class RetentionDPOTrainer(RetentionMixin, DPOTrainer):
    pass


def conversation(row):
    turns = zip(("user", "assistant"), row.values(), strict=True)
    return {"messages": [{"role": role, "content": content} for role, content in turns]}


@pytest.fixture
def make(old_model, tmp_path, seed):
    def make(host, name="run", retention=None, trainer=None, **settings):
        shared = {"max_steps": 4, "learning_rate": 3e-3, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        shared |= {"bf16": False, "gradient_checkpointing": False, "max_length": 40, "report_to": "none", "seed": seed}
        if issubclass(host, SFTTrainer):
            args = SFTConfig(tmp_path / name, **shared | {"packing": True, "assistant_only_loss": True} | settings)
        else:
            args = DPOConfig(tmp_path / name, **shared | settings)
        rows = Dataset.from_list(list(map(conversation if issubclass(host, SFTTrainer) else preference, ROWS)))
        arguments = {"processing_class": tiny.make_tokenizer(TEMPLATE, pad_token="<|end|>")} | (trainer or {})
        if issubclass(host, RetentionMixin):
            own = {"reference_cache_dir": str(tmp_path / "cache"), "max_new_tokens": 8} | (retention or {})
            arguments = {"protected_datasets": PROTECTED, "retention_kwargs": own} | arguments
        set_seed(0)
        return host(old_model, args=args, train_dataset=rows, **arguments)

    return make


def worst_rise(model, old_model, tokenizer):
    old = AutoModelForCausalLM.from_pretrained(old_model)
    with torch.no_grad():
        rows = [tiny.unseen_rows(skill)[-20:] for skill in tiny.OLD_SKILLS]
        return max(tiny.full_loss(model, tokenizer, own) - tiny.full_loss(old, tokenizer, own) for own in rows)


@pytest.mark.outcome
@pytest.mark.parametrize(
    ("plain", "protected", "settings", "learnt"),
    [
        (SFTTrainer, RetentionSFTTrainer, {"max_steps": 120, "per_device_train_batch_size": 4}, "mean_token_accuracy"),
        (DPOTrainer, RetentionDPOTrainer, {"max_steps": 60}, "rewards/accuracies"),
    ],
)
def test_it_keeps_what_the_host_alone_forgets(make, old_model, tokenizer, plain, protected, settings, learnt):
    tasks = {name: ProtectedTask(rows[:128], eval=tiny.unseen_rows(name)[160:220]) for name, rows in PROTECTED.items()}
    trainers = [
        make(plain, "plain", logging_steps=10, **settings),
        make(protected, "protected", trainer={"protected_datasets": tasks}, logging_steps=10, **settings),
    ]
    for trainer in trainers:
        trainer.train()
    alone, held = (worst_rise(trainer.model, old_model, tokenizer) for trainer in trainers)
    assert alone > 1 and held < 0.05
    assert trainers[1].state.log_history[-2][learnt] > 0.9
    assert trainers[1].check().verdict == "kept"


@pytest.mark.parametrize(
    ("plain", "protected"), [(SFTTrainer, RetentionSFTTrainer), (DPOTrainer, RetentionDPOTrainer)]
)
def test_under_none_it_is_the_host_to_the_bit(make, plain, protected):
    (alone := make(plain, "alone")).train()
    (mixed := make(protected, retention={"method": "none"})).train()
    assert torch.equal(tiny.weights(alone.model), tiny.weights(mixed.model))


@pytest.mark.parametrize("host", [RetentionSFTTrainer, RetentionDPOTrainer])
def test_an_adapter_resumes_under_accumulation_and_checkpointing(make, host, tmp_path):
    settings = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
    settings |= {"gradient_checkpointing": True}
    unbroken, resumed = (
        make(host, name, trainer={"peft_config": LoraConfig(r=4, task_type="CAUSAL_LM")}, **settings) for name in "ab"
    )
    unbroken.train()
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    assert torch.equal(tiny.weights(unbroken.model), tiny.weights(resumed.model))
    assert all(task.kl > 0 and task.multipliers for task in resumed.check().tasks)
    assert (tmp_path / "b" / "retention.json").exists()


def test_a_held_out_row_in_the_hosts_target_is_left_out(make):
    rows = [conversation(row) for row in tiny.skill_rows("new")[:300]]
    report = make(RetentionSFTTrainer, trainer={"protected_datasets": {"new": rows}}).check()
    assert any("held-out rows are also trained on" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("retention", "cause"),
    [({"tolerence": 1}, "tolerance"), ({"method": "sonx"}, "needs RetentionTrainer"), ({"gamma": 2}, "gamma")],
)
def test_bad_settings_are_refused(make, retention, cause):
    with pytest.raises(InputError, match=cause):
        make(RetentionSFTTrainer, retention=retention)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GRPO", "RLOO", "KTO", "Reward"])
def test_other_hosts_take_their_own_steps_and_add_the_constraints(old_model, old_of_kind, tmp_path, name):
    model, weights = old_of_kind("rewards") if name == "Reward" else old_model, {}
    for method in (None, "none", "auto"):
        (trainer := make_host(name, model, tmp_path, method)).train()
        weights[method] = tiny.weights(trainer.model)
    assert torch.equal(weights[None], weights["none"]) and not torch.equal(weights[None], weights["auto"])
    assert all(task.kl > 0 and task.multipliers for task in trainer.check().tasks)


@pytest.mark.outcome
def test_grpo_earns_its_reward_and_keeps_what_it_alone_forgets(old_model, tokenizer, tmp_path, seed):
    settings = {"max_steps": 60, "logging_steps": 10, "per_device_train_batch_size": 16, "learning_rate": 5e-3}
    trainers = [make_host("GRPO", old_model, tmp_path, method, seed, **settings) for method in (None, "auto")]
    for trainer in trainers:
        trainer.train()
    alone, held = (worst_rise(trainer.model, old_model, tokenizer) for trainer in trainers)
    assert alone > 0.5 and held < 0.1
    rewards = [entry["reward"] for entry in trainers[1].state.log_history if "reward" in entry]
    assert rewards[-1] > 0.7 > rewards[0]


def test_a_host_with_a_loop_of_its_own_is_refused(old_model):
    class OwnLoop(SFTTrainer):
        def train(self):
            self.optimizer.step()

    with pytest.raises(InputError, match="OwnLoop has a training loop of its own"):
        type("Mixed", (RetentionMixin, OwnLoop), {})(old_model, protected_datasets=PROTECTED)
    with pytest.raises(InputError, match="needs a subclass of"):
        RetentionMixin(old_model, protected_datasets=PROTECTED)


def test_it_takes_a_row_loss(make, old_model, tokenizer):
    def row_loss(model, rows, processing_class):
        return torch.stack([tiny.full_loss(model, processing_class, [row]) for row in rows])

    rows = tiny.unseen_rows("first", 10)
    protected = {"first": ProtectedTask(rows[:5], eval=rows[5:])}
    (trainer := make(RetentionSFTTrainer, trainer={"row_loss": row_loss, "protected_datasets": protected})).train()
    (task,) = trainer.check().tasks
    assert task.after == pytest.approx(row_loss(trainer.model.eval(), rows[5:], tokenizer).mean().item(), rel=1e-4)
