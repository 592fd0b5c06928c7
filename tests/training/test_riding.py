"""Replayed rows that ride in the target's pass, against the same rows in a pass of their own."""

import pytest
import torch
from peft import LoraConfig
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DataCollatorWithFlattening, MixtralConfig, MixtralForCausalLM

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.objectives.rows import Row
from retention_trainer.training.riding import has_room

from .. import tiny, tiny_classifiers
from ..hosts import make_host

# SGD, because Adam would hide a gradient of the wrong size.
SGD = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 3, "max_grad_norm": 0, "logging_steps": 1}
REPLAY = SGD | {"method": "replay", "replay_weight": 0.125, "per_device_train_batch_size": 16}
TARGET = {"train_dataset": tiny.wide_rows(256)}
LORA = {"r": 4, "target_modules": "all-linear"}


def trained(trainer, layer="embed_tokens"):
    """Return the weights, the logs of the target, and how many passes with gradients went through `layer`."""
    passes = []
    module = next(one for name, one in trainer.model.named_modules() if name.endswith(layer))
    module.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    trainer.train()
    names = ("loss", "mean_token_accuracy", "entropy", "num_tokens")
    logs = [log[name] for log in trainer.state.log_history for name in names if name in log]
    return tiny.weights(trainer.model), logs, sum(passes)


def assert_rides(make, passes=3, layer="embed_tokens"):
    """`make(one_pass)` returns a trainer."""
    one, two = (trained(make(one_pass), layer) for one_pass in (True, False))
    assert_close(one[:2], two[:2], atol=1e-5, rtol=1e-4)
    assert one[2] == passes < two[2]


@pytest.mark.parametrize(
    ("settings", "lora", "passes"),
    [
        ({}, None, 3),
        ({"gradient_accumulation_steps": 2}, LORA, 6),
        ({"gradient_checkpointing": True}, None, 3),
        ({"packing": True, "max_length": 48}, None, 4),  # One pass shows that packed rows stay apart.
        ({"packing": True, "max_length": 128, "per_device_train_batch_size": 1, "replay_weight": 1}, None, 4),
        ({"label_smoothing_factor": 0.1}, LORA, 3),
    ],
)
def test_the_gradient_is_that_of_a_separate_pass(make_trainer, settings, lora, passes):
    def make(one_pass):
        torch.manual_seed(0)
        parts = TARGET | {"peft_config": lora and LoraConfig(**lora)}
        return make_trainer(str(one_pass), parts, one_pass=one_pass, **REPLAY | settings)

    assert_rides(make, passes)


def test_own_answers_ride_and_are_read_alike(make_trainer):
    protected = {"protected_datasets": {"own": ProtectedTask(tiny.unseen_rows("first", 80), answers="model")}}
    settings, trainers = SGD | {"learning_rate": 0.002, "per_device_train_batch_size": 16, "finish": False}, []

    def make(one_pass):
        trainers.append(make_trainer(str(one_pass), TARGET | protected, one_pass=one_pass, **settings))
        return trainers[-1]

    assert_rides(make)
    one, two = (trainer._protection.step.method.estimates for trainer in trainers)
    assert one.item() > 0 and one.item() == pytest.approx(two.item(), abs=1e-6)


@pytest.mark.parametrize(
    "settings",
    [{}, {"loss_type": "nll", "gradient_accumulation_steps": 2}, {"padding_free": True, "max_length": None}],
    ids=["chunked", "accumulated", "padding-free"],
)
def test_rows_ride_under_sft_trainer_and_leave_its_metrics_alone(old_model, tmp_path, settings):
    def make(one_pass):
        own = {"replay_weight": 0.125, "one_pass": one_pass}
        shared = SGD | {"per_device_train_batch_size": 16} | settings
        return make_host(
            "SFT", old_model, tmp_path / str(one_pass), "replay", retention=own, target=tiny.wide_rows(96), **shared
        )

    assert_rides(make, 3 * settings.get("gradient_accumulation_steps", 1))


def test_a_joined_sequence_has_the_bounds_that_transformers_would_give_it(old_model, tmp_path):
    """Only FlashAttention and recurrent layers read them."""
    settings = {"padding_free": True, "max_length": None, "per_device_train_batch_size": 16, "max_steps": 1}
    own, seen = {"replay_weight": 0.125}, []
    trainer = make_host("SFT", old_model, tmp_path, "replay", retention=own, target=tiny.wide_rows(16), **settings)
    trainer.model.model.register_forward_hook(lambda _, __, kwargs, ___: seen.append(kwargs), with_kwargs=True)
    trainer.train()
    (joined,) = (kwargs for kwargs in seen if "seq_idx" in kwargs)
    rows = joined["input_ids"][0].tensor_split((joined["position_ids"][0] == 0).nonzero().flatten()[1:])
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    expected = collator([{"input_ids": row.tolist()} for row in rows])
    del expected["labels"]
    assert len(rows) == 16 + 2
    joined |= {name: joined[name].unique() for name in ("cu_seq_lens_q", "cu_seq_lens_k")}  # TRL adds empty rows.
    assert_close({name: joined[name] for name in expected}, expected, check_dtype=False)


@pytest.mark.parametrize(
    ("kind", "layer"), [("resnet", "resnet.embedder"), ("vit", "vit.embeddings"), ("bert", "bert.embeddings")]
)
def test_a_classifiers_rows_ride(old_classifier, make_config, kind, layer):
    def make(one_pass):
        target, old = (tiny_classifiers.rows(kind, [name], 0, 48) for name in tiny_classifiers.OLD_CLASSES[:2])
        no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0} if kind == "bert" else {}
        args = make_config(str(one_pass), one_pass=one_pass, model_init_kwargs=no_dropout, **REPLAY)
        return RetentionTrainer(old_classifier(kind), args, None, target, protected_datasets={"old": old})

    assert_rides(make, layer=layer)


@pytest.mark.parametrize("more", [{}, {"output_hidden_states": True}], ids=["rides", "cannot ride"])
def test_a_subclass_with_its_own_loss_is_still_protected(old_model, make_config, more):
    class Own(RetentionTrainer):
        def compute_loss(self, model, inputs, *_, **__):
            return 3 * model(**inputs, **more).loss

    def make(one_pass):
        args = make_config(str(one_pass), one_pass=one_pass, **REPLAY | {"learning_rate": 0.03})
        protected = {"first": tiny.unseen_rows("first", 40)}
        return Own(old_model, args, None, tiny.wide_rows(64), protected_datasets=protected)

    one, two = (trained(make(one_pass)) for one_pass in (True, False))
    assert_close(one[:2], two[:2], atol=1e-5, rtol=1e-4)
    assert (one[2], two[2]) == (6 if more else 3, 6)


@pytest.mark.parametrize("kind", ["dropout", "the adapter's dropout", "a router's loss", "dynamic RoPE", "aLoRA"])
def test_rows_do_not_ride_where_they_would_change_a_loss(make_trainer, old_model, tokenizer, kind):
    parts = {"peft_config": LoraConfig(**LORA, lora_dropout=0.1)}
    if kind == "dropout":
        parts = {"model": AutoModelForCausalLM.from_pretrained(old_model, attention_dropout=0.1)}
    elif kind == "dynamic RoPE":
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
        parts = {"model": AutoModelForCausalLM.from_pretrained(old_model, rope_parameters=rope)}
    elif kind == "aLoRA":
        parts = {
            "peft_config": LoraConfig(**LORA, alora_invocation_tokens=tokenizer.encode("\n"), task_type="CAUSAL_LM")
        }
    elif kind == "a router's loss":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_local_experts": 2}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        parts = {
            "model": MixtralForCausalLM(
                MixtralConfig(vocab_size=len(tokenizer), output_router_logits=True, **sizes, **heads)
            )
        }
    assert (
        trained(make_trainer("run", TARGET | parts | {"processing_class": tokenizer}, compared_answers=0, **REPLAY))[2]
        == 6
    )


@pytest.mark.parametrize(
    ("lengths", "device", "expected"),
    [
        ([100, 100], "cpu", True),  # A quarter of 8 rows of 100 tokens.
        ([100, 100, 1], "cuda", False),
        ([111], "cuda", True),  # 9 x 111 = 999 tokens.
        ([112], "cuda", False),
        ([30], "cuda", True),
        ([30], "cpu", False),  # 70 tokens of padding cost more than a pass does.
    ],
)
def test_riders_add_at_most_a_quarter_to_a_batch(lengths, device, expected):
    batch = dict.fromkeys(("input_ids", "attention_mask", "labels"), torch.ones(8, 100))
    assert has_room(batch, [Row.of([1] * length) for length in lengths], torch.device(device)) == expected
