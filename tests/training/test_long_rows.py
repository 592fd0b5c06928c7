"""Long rows and large vocabularies: chunks against whole logits, token budgets, and packing."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, set_seed

from retention_trainer import InputError, ProtectedTask, RetentionTrainer
from retention_trainer.objectives.generative import head
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.objectives.generative.unmasked import without_mask
from retention_trainer.objectives.rows import Row

from .. import tiny

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 32, "vocab_size": 400}


class LargestTensor(TorchDispatchMode):
    """Sees every tensor that is made, in the backward pass too."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def random_rows(count, length, vocabulary, seed):
    rows = torch.randint(3, vocabulary, (count, length), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": row} for row in rows.tolist()]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 0.5}),
        ("granite", {"logits_scaling": 0.1}),
        ("cohere", {"logit_scale": 5.0}),
    ],
)
def test_chunks_give_the_weights_and_the_report_of_whole_logits(
    make_trainer, tokenizer, monkeypatch, tmp_path, kind, settings
):
    outcomes = []
    for most in (head.MOST_LOGITS, 3 * 400):
        monkeypatch.setattr(head, "MOST_LOGITS", most)
        set_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings))
        widest = []
        model.lm_head.register_forward_hook(lambda _, __, output, own=widest: own.append(output.shape[-2:]))
        run = {"optim": "sgd", "learning_rate": 0.3, "gradient_accumulation_steps": 2, "compared_answers": 0}
        run |= {"reference_cache_dir": str(tmp_path / f"cache{most}"), "max_steps": 3}
        trainer = make_trainer(str(most), {"model": model, "processing_class": tokenizer}, **run)
        trainer.train()
        figures = [[task.before, task.after, task.kl] for task in trainer.check().tasks]
        outcomes.append((tiny.weights(model), figures))
    assert max(positions for positions, width in widest if width == 400) <= 4
    assert_close(*outcomes, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
def test_no_tensor_is_as_large_as_a_rows_logits(make_config, tokenizer, monkeypatch):
    """`scripts/cost/long_rows.py` measures the memory, with rows of 16,000 tokens."""
    monkeypatch.setattr(head, "MOST_LOGITS", head.MOST_LOGITS // 10)
    vocabulary, length = 15_000, 250
    model = LlamaForCausalLM(LlamaConfig(**SIZES | {"hidden_size": 8, "vocab_size": vocabulary}))
    roles = (random_rows(1, length, vocabulary, seed) for seed in range(3))
    task = ProtectedTask(next(roles), watch=next(roles), eval=next(roles))
    args = make_config(max_steps=1, per_device_train_batch_size=1, max_length=length, rows_per_probe=1)
    target = random_rows(1, length, vocabulary, 3)
    trainer = RetentionTrainer(model, args, None, target, None, tokenizer, protected_datasets={"long": task})
    with LargestTensor() as largest:
        trainer.train()
        assert trainer.check().tasks[0].kl > 0
    assert vocabulary * 100 < largest.elements <= head.MOST_LOGITS < (length - 1) * vocabulary


@pytest.fixture
def with_long_rows(make_trainer, old_model):
    """A trainer with protected rows of 1,500 tokens, and each pass's tokens and whether it had gradients."""
    model, passes = AutoModelForCausalLM.from_pretrained(old_model), []
    model.model.embed_tokens.register_forward_pre_hook(
        lambda _, args: passes.append((args[0].numel(), torch.is_grad_enabled()))
    )
    protected = {"long": ProtectedTask(random_rows(10, 1500, 300, 0), allow=-5)}
    given = {"model": model, "protected_datasets": protected}
    return make_trainer(trainer=given, max_length=1500, compared_answers=0), passes


def test_a_steps_replay_rows_are_budgeted_in_tokens(with_long_rows):
    trainer, passes = with_long_rows
    trainer.train()
    # The trial, and then in each of four steps the two rows that fit in 4,096 tokens, where the target has eight.
    assert [tokens for tokens, has_gradients in passes if has_gradients and tokens > 200] == [1500] * (1 + 4 * 2)


def test_a_row_that_does_not_fit_is_refused_before_the_first_step(with_long_rows):
    trainer, _ = with_long_rows
    before = tiny.weights(trainer.model)

    def needs_a_petabyte(_, args):
        if args[0].shape[1] == 1500 and torch.is_grad_enabled():
            torch.empty(2**48)

    trainer.model.lm_head.register_forward_pre_hook(needs_a_petabyte)
    with pytest.raises(InputError, match=r'task "long".*1,500 tokens, does not fit'):
        trainer.train()
    assert torch.equal(before, tiny.weights(trainer.model))


def test_packed_rows_give_the_update_of_separate_ones(make_trainer):
    rows = [row | {"completion": row["completion"] * (1 + n % 3)} for n, row in enumerate(tiny.skill_rows("new")[:24])]
    run = {"method": "none", "max_steps": 2, "optim": "sgd", "learning_rate": 0.3, "max_length": 50}
    separate, packed = (
        make_trainer(str(packing), {"train_dataset": rows}, packing=packing, per_device_train_batch_size=24, **run)
        for packing in (False, True)
    )
    separate.train()
    packed.train()
    lengths = [len(row["input_ids"]) for row in packed.train_dataset]
    assert len(lengths) <= 8 and max(lengths) <= 50
    assert_close(tiny.weights(packed.model), tiny.weights(separate.model), atol=1e-5, rtol=1e-4)


def test_packing_is_refused_for_a_model_that_reads_across_rows(make_trainer, tokenizer):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mamba", **SIZES))
    trainer = make_trainer(trainer={"model": model, "processing_class": tokenizer}, packing=True, max_length=50)
    with pytest.raises(InputError, match="see the one before it"):
        trainer.train()


class Clamped(LlamaForCausalLM):
    def forward(self, *args, **kwargs):
        outputs = super().forward(*args, **kwargs)
        outputs.logits = outputs.logits.clamp(-0.1, 0.1)
        return outputs


def test_sharded_processes_make_as_many_passes_over_short_rows_as_over_long(make_config, tokenizer, monkeypatch):
    """The config does not tell what this model does to its logits, so they cannot be read in chunks."""
    monkeypatch.setattr(head, "MOST_LOGITS", 10 * 400)
    args, counts = make_config(), []
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    for length in (5, 30):
        model, passes = Clamped(LlamaConfig(**SIZES)), []
        model.register_forward_pre_hook(lambda *_, own=passes: own.append(1))
        objective, ids = CausalLM(tokenizer, model.config, args), torch.arange(length)
        outputs = [objective.forward(model, [Row.of(ids.tolist(), ids.tolist())])[0] for _ in range(3)]
        counts.append(len(passes))
        expected = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        assert_close(outputs[-1].losses, expected)
    assert counts == [3 + 3] * 2  # Three trials of the model, then the three rows.


def test_trying_the_model_under_autocast_costs_no_gradient(tokenizer):
    """Older torch keeps the casts that a pass without gradients made, and the next pass then reaches no weight."""
    model, ids = tiny.make_model(tokenizer), torch.tensor([[3, 4, 5]])
    for trial in (head.has_known_logits, lambda own: without_mask(own, {"input_ids": ids})):
        model.zero_grad()
        with torch.autocast("cpu"):
            trial(model)
            loss = model(ids, labels=ids).loss
        loss.backward()
        assert all(weight.grad is not None for weight in model.parameters())
