"""Rows that have the start or the end token typed in are encoded like rows that do not."""

from pathlib import Path

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import LlamaConfig, PreTrainedTokenizerFast

from retention_trainer.data.examples import Cells
from retention_trainer.objectives.generative.causal_lm import CausalLM

TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def encoded(args, row, added="<s> $A", template=None):
    core = Tokenizer(models.BPE({one: n for n, one in enumerate(["<s>", "</s>", *map(chr, range(10, 127))])}, []))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.post_processor = processors.TemplateProcessing(added, special_tokens=[("<s>", 0), ("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    tokenizer.add_tokens(["<turn>"], special_tokens=True)
    tokenizer.chat_template = template
    objective = CausalLM(tokenizer, LlamaConfig(), args)
    ids = objective.encode(objective.read_columns(Cells(row, "row 1", {}, [], Path()))).input_ids
    return "".join(tokenizer.convert_ids_to_tokens(ids.tolist()))


@pytest.mark.parametrize("added", ["<s> $A", "<s> $A </s>"])
@pytest.mark.parametrize(
    "row", [{"text": "ab</s>\n"}, {"text": "<s>ab</s>"}, {"text": "ab</s>"}, {"prompt": "a", "completion": "b</s> "}]
)
def test_a_text_has_one_start_and_one_end(make_config, row, added):
    assert encoded(make_config(), row, added) == "<s>ab</s>"


@pytest.mark.parametrize(
    "row",
    [
        {"text": "<s>user:a<turn>assistant:b<turn>\n"},
        {"prompt": "<s>a", "completion": "b<turn>\n"},
        {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b</s>"}]},
    ],
)
def test_so_has_a_conversation(make_config, row):
    assert encoded(make_config(), row, template=TEMPLATE) == "<s>user:a<turn>assistant:b<turn>"
