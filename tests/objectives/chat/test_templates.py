"""What carries the loss in a conversation, with small templates that have one trait each, and with real ones."""

from copy import deepcopy
from dataclasses import replace
from itertools import groupby, product

import pytest
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast

from retention_trainer import InputError
from retention_trainer.data.examples import Example
from retention_trainer.errors import UnusableRow
from retention_trainer.evaluation.answer_checks import valid_call
from retention_trainer.evaluation.criteria.checks import UNKNOWN_CALLS, Checks
from retention_trainer.evaluation.outputs import ComparedAnswer, HeldOutOutputs
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.objectives.generative.seq2seq import Seq2Seq
from retention_trainer.objectives.rows import CUT
from retention_trainer.tasks.task import Task
from scripts.data import chat_templates as real
from scripts.data.chat_templates import called, said

from ... import tiny

BACKEND = Tokenizer.from_str(tiny.make_tokenizer().backend_tokenizer.to_str())
TOKENIZER = PreTrainedTokenizerFast(tokenizer_object=BACKEND, eos_token="<|end|>", bos_token="<s>")
TOKENIZER.add_tokens(["<|user|>", "<|bot|>", "<|result|>", "<|back|>"], special_tokens=True)


def chatml(body, checks=""):
    turn = checks + "<|start|>{{ m.role }}\n" + body + "<|end|>\n"
    return "{% for m in messages %}" + turn + "{% endfor %}{{ '<|start|>assistant\n' if add_generation_prompt }}"


def with_calls(call, checks=""):
    return chatml("{{ m.content }}{% for c in m.tool_calls or [] %}" + call + "{% endfor %}", checks)


PLAIN, TRIMS = chatml("{{ m.content }}"), chatml("{{ m.content | trim }}")
AS_JSON = with_calls("{{ c.function.name }}{{ c.function.arguments | tojson }}")
AS_ITEMS = with_calls(
    "{{ c.function.name }}{% for k, v in c.function.arguments | items %} {{ k }}={{ v }}{% endfor %}"
)
AS_STRING = with_calls("{{ c.function.name + c.function.arguments }}")
NEEDS_A_CALL = with_calls(
    "{{ c.function.name }}{{ c.function.arguments | tojson }}",
    "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}",
)
LAST_THOUGHT = chatml("{% if m.thinking and loop.last %}({{ m.thinking }}){% endif %}{{ m.content }}")
# It reads the question's words, so markers in them change what it writes.
READS_WORDS = chatml("{{ m.content }}{{ ' (short)' if m.role == 'user' and m.content | length < 5 }}")
NEXT_ROLE = "{% for m in messages %}{{ '<|user|>' if m.role == 'user' else '<|bot|>' }}{{ m.content }}{% endfor %}"
NO_END = "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
RESULT_WITHIN = (
    "{% for m in messages if m.role != 'tool' %}<|start|>{% for c in m.tool_calls or [] %}{{ c.function | tojson }}"
    "<|result|>{{ m.result }}{{ messages | selectattr('role', 'eq', 'tool') | map(attribute='content') | join }}"
    "<|back|>{% endfor %}{{ m.content }}{{ '<|end|>' if m.content }}{% endfor %}"
)
ASK, RED, CAT = said("user", "red"), said("assistant", "red"), said("assistant", "cat")
RESULT, OBJECT, STRING = said("tool", "cat"), called({"a": "é"}), called('{"a": "é"}')
CALL = '{"name": "stock", "arguments": {"a": "é"}}'


@pytest.fixture
def make(make_config):
    def make(template=None, kind=CausalLM, **settings):
        tokenizer = deepcopy(TOKENIZER)
        tokenizer.chat_template = template
        return kind(tokenizer, None, make_config(**settings))

    return make


def supervised(objective, example):
    runs = groupby(objective.encode(example).labels.tolist(), key=lambda label: label != -100)
    return [objective.tokenizer.decode(list(run)) for counts, run in runs if counts]


@pytest.mark.parametrize(
    ("template", "messages", "expected"),
    [
        (PLAIN, [ASK, RED, ASK, RED], ["red<|end|>"] * 2),
        (PLAIN, [ASK, said("assistant", " 日本 \n")], [" 日本 \n<|end|>"]),
        (TRIMS, [ASK, said("assistant", " 日本 \n")], ["日本<|end|>"]),
        (PLAIN, [ASK, said("assistant", "a<|end|>b")], ["a<|end|>b<|end|>"]),
        (READS_WORDS, [ASK, RED, ASK, CAT], ["red<|end|>", "cat<|end|>"]),
        (PLAIN, [ASK, RED | {"weight": 0}, ASK, CAT | {"weight": 1}], ["cat<|end|>"]),
        (AS_JSON, [ASK, STRING, RESULT, CAT], ['stock{"a": "é"}<|end|>', "cat<|end|>"]),
        (AS_ITEMS, [ASK, STRING], ["stock a=é<|end|>"]),
        (AS_STRING, [ASK, OBJECT], ['stock{"a": "é"}<|end|>']),
        (AS_STRING, [ASK, called('{"a":1}')], ['stock{"a":1}<|end|>']),
        (NEEDS_A_CALL, [ASK, OBJECT, RESULT, CAT], ['stock{"a": "é"}<|end|>', "cat<|end|>"]),
        (RESULT_WITHIN, [ASK, OBJECT, RESULT, CAT], [CALL + "<|result|>", "cat<|end|>"]),
        (RESULT_WITHIN, [ASK, OBJECT | {"content": "red"}, RESULT], [CALL + "<|result|>", "red<|end|>"]),
        (RESULT_WITHIN, [ASK, OBJECT | {"content": "red", "result": "cat"}], [CALL + "<|result|>", "red<|end|>"]),
        (NEXT_ROLE, [ASK, RED, ASK, CAT], ["red<|user|>", "cat<|user|>"]),
        (NO_END, [ASK, CAT], ["cat\n<|end|>"]),
        (LAST_THOUGHT, [ASK, CAT | {"reasoning_content": "hm"}], ["(hm)cat<|end|>"]),
        (LAST_THOUGHT, [ASK, CAT | {"reasoning": "hm"}], ["(hm)cat<|end|>"]),
        (LAST_THOUGHT, [ASK, said("assistant", "<think>\nhm\n</think>\n\ncat")], ["(hm)cat<|end|>"]),
    ],
)
def test_the_loss_is_on_all_that_the_model_writes_and_ends_in_a_stop_token(make, template, messages, expected):
    objective, example = make(template), Example("row", deepcopy(messages))
    assert supervised(objective, example) == expected
    assert objective.encode(example).answer_ids[-1] in objective.end_ids
    assert (example.messages, example.remarks) == (messages, set())


@pytest.mark.parametrize(
    ("template", "turn", "error", "message"),
    [
        (PLAIN, OBJECT, InputError, "leaves out the tool call of turn 2"),
        (PLAIN, CAT | {"thinking": "hm"}, InputError, "leaves out the thought"),
        (with_calls("{{ c.function.name }}"), OBJECT, InputError, "leaves out or escapes the call's arguments"),
        (AS_ITEMS, called("{broken"), InputError, "not a JSON object"),
        (chatml("{{ m.content * 2 }}"), CAT, InputError, "repeats the text"),
        (chatml("{{ m.content | tojson }}"), said("assistant", 'a "b"'), InputError, "escapes or changes the text"),
        (PLAIN, CAT | {"weight": 0}, UnusableRow, "weight of 0"),
        (PLAIN, said("assistant", " "), UnusableRow, "empty"),
    ],
)
def test_a_piece_that_would_not_be_learnt_is_named(make, template, turn, error, message):
    with pytest.raises(InputError, match=message) as raised:
        make(template).encode(Example("row", [ASK, turn]))
    assert raised.type is error


@pytest.mark.parametrize(
    ("template", "first", "max_length", "remark"),
    [
        (LAST_THOUGHT, RED | {"thinking": "hm"}, 99, "thought of earlier turns"),
        (NO_END, RED, 99, "no token that stops generation"),
        (PLAIN, said("assistant", "red " * 99), 99, "cut off at max_length"),
    ],
)
def test_what_is_left_out_gets_one_remark(make, template, first, max_length, remark):
    example = Example("row", [ASK, first, ASK, first, ASK, CAT])
    assert make(template, max_length=max_length).encode(example) is not None
    (found,) = example.remarks
    assert remark in found


@pytest.mark.parametrize("has_bos", [False, True])
def test_windows_supervise_each_token_of_a_long_text_once(make, has_bos):
    objective, example = make(max_length=8), Example("row", text=" ".join(tiny.WORDS * 5))
    if has_bos:
        objective.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
            "<s> $A", special_tokens=[("<s>", 2)]
        )
    ids, rows = [*objective.tokenizer.encode(example.text), 0], objective.windows(example)
    assert [id_ for row in rows for id_ in row.input_ids[row.supervised]] == ids[1:]
    assert max(map(len, rows)) <= 8 and not example.remarks
    assert all(row.input_ids[0] == 2 for row in rows) is has_bos


def test_an_encoder_decoder_heeds_weights_and_remarks_on_a_cut(make):
    objective, long = make(kind=Seq2Seq, max_length=4), Example("row", [ASK, said("assistant", "cat " * 9)])
    assert len(objective.encode(long).answer_ids) == 4 and long.remarks == {CUT}
    with pytest.raises(UnusableRow, match="weight of 0"):
        objective.encode(Example("row", [ASK, CAT | {"weight": 0}]))
    with pytest.raises(InputError, match="text alone"):
        objective.encode(Example("row", [ASK, OBJECT]))


FAMILIES = ["qwen3", "qwen3_5_think", "gemma4_v5", "gptoss", "mistral_medium_3_5", "glm4moe"]
CALLERS = [*FAMILIES, "llama3_1", "olmo3_instruct", "lfm2_2_5", "deepseekv3_v5"]


def real_objective(name, make_config):
    if name not in (templates := real.templates()):
        pytest.skip(f"this TRL has no {name} template")
    return real.make_objective(name, templates[name], make_config(max_length=None))


@pytest.mark.parametrize("name", FAMILIES)
def test_plain_turns_are_rendered_once_and_get_the_loss_that_markers_would_give(make_config, name, monkeypatch):
    objective, rendered = real_objective(name, make_config), []
    words = [
        "Own",
        "a b\nc",
        " padded ",
        "<think>hm</think>so",
        "/no_think",
        "<tag>",
        objective.chat.text_ending.token,
    ]
    for asked, answered in product(words, repeat=2):
        turns = [said("user", asked), said("assistant", answered)] * 2
        marked = [turn | {"weight": 1} for turn in turns]  # Any further key rules the shortcut out.
        assert supervised(objective, Example("row", turns)) == supervised(objective, Example("row", marked))
    objective.encode(Example("row", [ASK, RED]))
    render = objective.chat.render
    monkeypatch.setattr(objective.chat, "render", lambda *given: rendered.append(given) or render(*given))
    objective.encode(Example("row", [ASK, CAT]))
    assert len(rendered) == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_real_templates_against_their_words_and_trls_masks(make_config, name):
    original, training = (real_objective(one, make_config) for one in (name, f"{name}_training"))
    for messages in real.ROWS.values():
        example = real.example_of(messages)
        assert real.is_right(original, example, original.encode(example))
        assert real.differences(training, example, training.encode(example)) <= {real.SPACE, real.HEADER}


def answer_with(objective, arguments):
    example = real.example_of([real.ASK, called(arguments)])
    row = objective.encode(example)
    return objective.as_written(row, row.answer_ids, objective.end_ids, None, example.tools)


@pytest.mark.parametrize("name", CALLERS)
def test_valid_call_reads_a_real_templates_own_calls(make_config, name):
    objective = real_objective(name, make_config)
    answers = [answer_with(objective, one) for one in ({"part": "a, b: {c}"}, {}, {"part": "a", "size": 3})]
    assert list(map(valid_call, answers)) == [True, False, False]
    assert answers[0].has_known_calls and not valid_call(replace(answers[0], text=answers[0].text[:-25]))


def test_a_syntax_of_its_own_is_read_by_the_tokenizers_parser_or_else_called_unknown(make):
    def outcome(objective):
        answer = answer_with(objective, {"part": "a"})
        compared = ComparedAnswer("", "", "", "", (answer, answer), row=None, room=0, ids=([], []))
        outputs = HeldOutOutputs(objective, [], [], answers=[compared])
        (found,) = Checks().measure(Task("task", checks=["valid_call"]), outputs)
        return found.passes["valid_call"], found.doubts

    assert outcome(make(AS_JSON)) == ([(False, False)], [UNKNOWN_CALLS])
    calls = {"open_pattern": r"(?P<name>\w+)(?=\{)", "close": "<|end|>", "content": "json", "repeats": True}
    calls["transform"] = {"function": {"name": "{name}", "arguments": "{content}"}}
    objective = make(AS_JSON)
    objective.tokenizer.response_template = {"start_anchor": "<|start|>assistant\n", "fields": {"tool_calls": calls}}
    assert outcome(objective) == ([(True, True)], [])
    assert not valid_call(answer_with(objective, {"size": 3}))
