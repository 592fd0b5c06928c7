"""The target's pass with fewer logits, against the stock `Trainer`."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM, set_seed

from retention_trainer.objectives.generative import head
from retention_trainer.training.chunked_loss import ChunkedHeadLoss

from .. import tiny

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
SIZES |= {"intermediate_size": 32, "vocab_size": 400}
#: Rows of different lengths, so that a mean of rows is not a mean of tokens.
ROWS = [row | {"completion": row["completion"] * (1 + n % 3)} for n, row in enumerate(tiny.skill_rows("new")[:32])]


class MeanOfRows(LlamaForCausalLM):
    def forward(self, input_ids, labels=None, attention_mask=None, use_cache=False):
        outputs = super().forward(input_ids, attention_mask)
        if labels is None:
            return outputs
        logits = outputs.logits
        losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, labels[:, 1:], reduction="none")
        return {"loss": (losses.sum(1) / (labels != -100).sum(1)).mean()}


class FusedInTraining(LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **kwargs):
        if not self.training:
            return super().forward(input_ids, labels=labels, **kwargs)
        logits = self.model(input_ids, **kwargs).last_hidden_state @ self.lm_head.weight.T
        return {"loss": self.loss_function(logits, labels, self.vocab_size, **kwargs)}


def build(kind, **settings):
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES, **settings))


def prompt_tuned(folder):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config)


@pytest.mark.parametrize(
    ("make_model", "expected_rows"),
    [
        pytest.param(AutoModelForCausalLM.from_pretrained, {1}, id="llama"),
        pytest.param(lambda _: get_peft_model(build("qwen2"), LoraConfig(task_type="CAUSAL_LM")), {1}, id="lora"),
        pytest.param(lambda _: build("gemma2", final_logit_softcapping=0.5), {1}, id="capped logits"),
        pytest.param(lambda _: build("mixtral", output_router_logits=True), {1}, id="router loss"),
        pytest.param(MeanOfRows.from_pretrained, {8}, id="own loss"),
        pytest.param(FusedInTraining.from_pretrained, set(), id="fused head"),
        pytest.param(prompt_tuned, {8}, id="virtual tokens"),
    ],
)
@pytest.mark.parametrize("most_positions", [1000, 100], ids=["a small batch", "a large one"])
def test_the_update_is_the_stock_trainers(
    make_trainer, old_model, tokenizer, tmp_path, monkeypatch, make_model, expected_rows, most_positions
):
    monkeypatch.setattr(head, "MOST_LOGITS", most_positions * 400)
    settings = {"max_steps": 2, "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": 0.5}
    set_seed(0)
    stock = tiny.stock_trainer(make_model(old_model), ROWS, tmp_path / "stock", **settings)
    stock.train()

    set_seed(0)
    model, logit_rows = make_model(old_model), set()
    model.get_output_embeddings().register_forward_hook(
        lambda head, _, logits: logit_rows.add(len(logits)) if torch.is_grad_enabled() else None
    )
    parts = {"model": model, "processing_class": tokenizer, "train_dataset": ROWS}
    no_draws = {"method": "replay", "replay_weight": 1e-12}
    make_trainer(trainer=parts, compared_answers=0, **no_draws, **settings).train()
    assert_close(tiny.weights(model), tiny.weights(stock.model))
    assert logit_rows == expected_rows


def test_running_out_of_memory_is_not_taken_for_a_model_that_cannot_be_trimmed():
    model, chunked, ids = build("llama"), ChunkedHeadLoss(), torch.arange(12).view(2, 6)
    needs_a_petabyte = model.lm_head.register_forward_pre_hook(lambda *_: torch.empty(2**48))
    with needs_a_petabyte, pytest.raises(RuntimeError, match="allocate memory"):
        chunked.loss_in_chunks(model, model, {"input_ids": ids, "labels": ids})
    chunked.loss_in_chunks(model, model, {"input_ids": ids, "labels": ids})  # As `auto_find_batch_size` would.
    assert chunked.works_at_labels and chunked.works_in_chunks
