import math
from itertools import groupby

import datasets
import pytest
import torch
from tokenizers.processors import TemplateProcessing
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig

from retention_trainer import InputError
from retention_trainer.data.sources import Source
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.objectives.kl import top_k_kl
from retention_trainer.objectives.losses import coarsen, top_classes

from ... import tiny

# Like Qwen3's: only the last turn keeps its thinking, and gets an empty block if it has none.
THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
    "<think>\n{{ m.reasoning_content or '' }}\n</think>\n\n{% endif %}{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Also like Qwen3's: thinking may also come inside the content, and is dropped before the last question.
INLINE_THINKING = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{% set parts = m.content.split('</think>') %}"
    "{% if m.role == 'assistant' and loop.last %}<think>\n"
    "{{ parts[0].replace('<think>', '').strip() if parts | length > 1 }}\n</think>\n\n{% endif %}"
    "{{ parts[-1].lstrip() }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
THOUGHT_OUT = "<think>\nhm\n</think>\n\ndog"
# Like Llama 2's: no header for the assistant, and no system role.
BRACKETS = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}"
    "{% elif m.role == 'user' %}[INST] {{ m.content }} [/INST]{% else %}{{ m.content | trim }}<|end|>{% endif %}"
    "{% endfor %}"
)


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


@pytest.fixture
def make_objective(make_config):
    def make(template=None, **settings):
        tokenizer = tiny.make_tokenizer(template)
        tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
        return CausalLM(tokenizer, LlamaConfig(), make_config(**settings))

    return make


def encode(objective, record):
    return objective.encode(next(Source([record], "rows").examples()))


def supervised(objective, record):
    runs = groupby(encode(objective, record).labels.tolist(), key=lambda label: label != -100)
    return [objective.processor.decode(list(run)) for counts, run in runs if counts]


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}
THOUGHT = {"role": "assistant", "content": "dog", "reasoning_content": "hm"}


@pytest.mark.parametrize(
    ("template", "record", "expected"),
    [
        (None, {"text": "red cat"}, ["red cat<|end|>"]),
        (None, {"prompt": "first red\n", "completion": "cat"}, ["cat<|end|>"]),
        (None, {"prompt": "first red ", "completion": "cat"}, [" cat<|end|>"]),
        (None, {"prompt": "first gre", "completion": "en"}, [" green<|end|>"]),
        (tiny.CHATML, {"prompt": "red", "completion": "red"}, ["red<|end|>"]),
        (
            tiny.CHATML,
            {"messages": [{"role": "system", "content": "owl"}, *turns("cat", "cat", "sun", "rain")]},
            ["cat<|end|>", "rain<|end|>"],
        ),
        (tiny.CHATML, {"prompt": turns("a", "b", "c"), "completion": turns("c", "d")[1:]}, ["d<|end|>"]),
        (
            tiny.CHATML,
            {"messages": [*turns("a"), CALL, {"role": "tool", "content": "3"}, *turns("a", "b")[1:]]},
            ['{"name": "f"}<|end|>', "b<|end|>"],
        ),
        (THINKING, {"messages": turns("a", "cat", "b", "dog")}, ["cat<|end|>", "dog<|end|>"]),
        (
            THINKING,
            {"messages": [*turns("a", "cat", "b"), THOUGHT]},
            ["cat<|end|>", "<think>\nhm\n</think>\n\ndog<|end|>"],
        ),
        (
            INLINE_THINKING,
            {"messages": turns("a", THOUGHT_OUT, "b", THOUGHT_OUT)},
            ["dog<|end|>", THOUGHT_OUT + "<|end|>"],
        ),
        (BRACKETS, {"messages": turns("a", " cat ", "b", "dog")}, ["cat<|end|>", "dog<|end|>"]),
    ],
)
def test_the_loss_falls_on_what_the_assistant_wrote(make_objective, template, record, expected):
    assert supervised(make_objective(template), record) == expected


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "<s><|start|>user\nred<|end|>\n<|start|>assistant\ncat<|end|>\n"),
        ({"apply_chat_template": False}, "<s>redcat<|end|>"),
    ],
)
def test_strings_become_turns_unless_told_otherwise_with_one_bos(make_objective, settings, text):
    objective = make_objective(tiny.CHATML, **settings)
    assert objective.processor.decode(encode(objective, {"prompt": "red", "completion": "cat"}).input_ids) == text


def test_a_prompt_to_answer_ends_where_the_last_answer_began(make_objective):
    objective = make_objective(tiny.CHATML)
    example = next(Source([{"messages": turns("a", "b", "c", "d")}], "rows").examples())
    assert objective.encode_prompt(example).input_ids.tolist() == objective.encode(example).prompt_ids


@pytest.mark.parametrize("answer", [THOUGHT_OUT, "<think>\nhm, and", "dog"])
def test_a_reasoning_models_own_answer_gets_no_second_thinking_block(make_objective, answer):
    objective = make_objective(INLINE_THINKING)
    prompt = objective.encode_prompt(next(Source([{"messages": turns("a", THOUGHT_OUT)}], "rows").examples()))
    row = prompt.with_answer(objective.processor.encode(answer, add_special_tokens=False))
    assert objective.show(row) == f"<|start|>user\na<|end|>\n<|start|>assistant\n«{answer}»"


def test_tool_calls_are_rendered_with_their_own_arguments(make_objective, tmp_path):
    def row(arguments):
        return {"messages": [*turns("a"), {"role": "assistant", "tool_calls": [{"function": arguments}]}]}

    datasets.Dataset.from_list([row({"city": "Oslo"}), row({"n": 2})]).to_parquet(tmp_path / "a.parquet")
    objective = make_objective(tiny.CHATML)
    rows = map(objective.encode, Source(tmp_path / "a.parquet", "rows").examples())
    assert [objective.decode(row.answer_ids) for row in rows] == ['{"city": "Oslo"}', '{"n": 2}']


def test_a_long_conversation_is_read_as_far_as_max_length(make_objective):
    objective = make_objective(tiny.CHATML, max_length=60)
    short, long = (supervised(objective, {"messages": turns(*["red", "cat"] * count)}) for count in (10, 2000))
    assert short == long == ["cat<|end|>"] * 2


@pytest.mark.parametrize("pad_token", [None, "<|end|>"])
def test_an_end_token_that_also_pads_is_supervised(make_objective, pad_token):
    objective = make_objective()
    objective.processor.pad_token = pad_token
    records = [{"input_ids": [5, 0]}, {"input_ids": [5, 6, 0], "completion_mask": [0, 1, 1]}]
    batch = objective.collate([vars(encode(objective, record)) for record in records])
    assert batch["input_ids"].tolist() == [[5, 0, 0], [5, 6, 0]]
    assert batch["labels"].tolist() == [[5, 0, -100], [-100, 6, 0]]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, turns("a", "b"), "no chat template.*chat_template_kwargs"),
        (BRACKETS, [{"role": "system", "content": "a"}, *turns("a", "b")], "Move the system prompt"),
        (tiny.CHATML, turns("a"), "no answer to learn"),
    ],
)
def test_rows_that_cannot_be_encoded(make_objective, template, messages, message):
    with pytest.raises(InputError, match=message):
        encode(make_objective(template), {"messages": messages})


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_batched_losses_and_answers_equal_the_models_own_one_at_a_time(make_config, tokenizer, architecture):
    model = tiny.make_model(tokenizer, initializer_range=0.3)
    if architecture == "gpt2":
        model = GPT2LMHeadModel(
            GPT2Config(vocab_size=len(tokenizer), n_embd=16, n_layer=1, n_head=2, initializer_range=0.3)
        )
    model.eval()
    objective = CausalLM(tokenizer, model.config, make_config())
    records = [{"prompt": "first " * n + "\n", "completion": "cat" + " dog" * (5 - n)} for n in range(1, 5)]
    rows = [encode(objective, record) for record in records]

    losses = [output.losses.mean().item() for output in objective.forward(model, rows)]
    assert losses == pytest.approx([tiny.full_loss(model, tokenizer, [row]).item() for row in records], rel=1e-5)
    for row, answer in zip(rows, objective.generate(model, rows), strict=True):
        alone = model.generate(torch.tensor([row.prompt_ids]), max_new_tokens=8, eos_token_id=0)
        assert answer == alone[0, row.answer_start :].tolist()


def test_kl_by_hand():
    old, new = torch.tensor([[0.1, 0.6, 0.3, 0.0]]).log(), torch.tensor([[0.2, 0.3, 0.4, 0.1]]).log()
    classes = torch.tensor([[1, 3]])
    # Class 1: 0.6 against 0.3. Class 3 has no old mass. The rest: 0.4 against 0.6.
    expected = 0.6 * math.log(2) + 0.4 * math.log(2 / 3)
    assert top_k_kl(new, classes, coarsen(old, classes)).item() == pytest.approx(expected)


def test_softened_kl_by_hand():
    old, new = torch.tensor([[0.9, 0.1, 0.0]]).log(), (torch.tensor([[4, 1, 1]]) / 6).log()
    classes = top_classes(old)
    # The square roots stand as 3 : 1 : 0 and as 2 : 1 : 1.
    expected = 2 * (0.75 * math.log(0.75 / 0.5) + 0.25 * math.log(0.25 / 0.25))
    assert top_k_kl(new, classes, coarsen(old, classes), temperature=2).item() == pytest.approx(expected)


def test_the_kl_is_the_full_one_when_every_class_is_stored():
    old, new = torch.randn(2, 3, 20, generator=torch.Generator().manual_seed(0)).log_softmax(-1)
    classes = top_classes(old)
    torch.testing.assert_close(top_k_kl(new, classes, coarsen(old, classes)), (old.exp() * (old - new)).sum(-1))
