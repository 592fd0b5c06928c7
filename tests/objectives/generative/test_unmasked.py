import pytest
import torch
import transformers as hf
from peft import PrefixTuningConfig, get_peft_model

from retention_trainer.objectives.generative.unmasked import without_mask

from ... import tiny

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 50, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "sliding_window": 3}
MODELS = {
    "llama": lambda: tiny.make_model(tiny.make_tokenizer()),
    "sliding": lambda: hf.MistralForCausalLM(hf.MistralConfig(**SIZES)),
    "bidirectional": lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**SIZES, use_bidirectional_attention=True)),
    "prefix": lambda: get_peft_model(MODELS["llama"](), PrefixTuningConfig("CAUSAL_LM", num_virtual_tokens=2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_mask_is_left_out_only_where_that_changes_nothing(name):
    model = MODELS[name]().eval()
    mask = (torch.arange(9) < torch.tensor([[9], [5]])).long()
    batch = {"input_ids": torch.arange(3, 21).view(2, 9), "attention_mask": mask}
    inputs = without_mask(model, batch)
    assert ("attention_mask" in inputs) == (name in ("bidirectional", "prefix"))
    ours, expected = (model(**one, use_cache=False).logits[mask.bool()] for one in (inputs, batch))
    torch.testing.assert_close(ours, expected)
