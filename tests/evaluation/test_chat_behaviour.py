"""Thinking and tool calls, on a model that was taught them."""

import pytest
from transformers import AutoModelForCausalLM

from retention_trainer import InputError, ProtectedTask, Report, RetentionTrainer

from .. import tiny, tiny_chat

CALLS = tiny_chat.rows("find")[200:360]
PROMPTS = [row | {"messages": row["messages"][:1]} for row in CALLS]
TARGET = tiny_chat.rows("quote")[:164]


@pytest.fixture(scope="module")
def thinker(trained_once):
    return trained_once("thinker", tiny_chat.teach)


@pytest.fixture
def make(thinker, make_config):
    def make(task=PROMPTS, name="run", model=thinker, **settings):
        defaults = {"max_new_tokens": 300, "per_device_train_batch_size": 2}
        args = make_config(name, **defaults | settings)
        return RetentionTrainer(model, args, None, TARGET[4:], TARGET[:4], protected_datasets={"calls": task})

    return make


def passes(task):
    return {check.name: (check.before, check.after) for check in task.checks}


@pytest.mark.outcome
def test_a_lost_call_that_the_mean_loss_misses_is_caught_and_prevented(make, tmp_path):
    held_out = [row | {"messages": row["messages"][:1]} for row in tiny_chat.rows("find")[360:420]]
    task, reports = ProtectedTask(PROMPTS[:128], eval=held_out), {}
    for method in ("replay", "auto"):
        trainer = make(task, name=method, method=method, replay_weight=0.3, max_steps=80, learning_rate=1e-3)
        trainer.train()
        reports[method] = trainer.check()
    lost, kept = (report.tasks[0] for report in reports.values())

    assert lost.upper < lost.tolerance and lost.answers.collapsed == 0
    assert passes(lost) == {"stops": (60, 60), "no_loop": (60, 60), "thinks": (60, 60), "valid_call": (60, 0)}
    assert lost.verdict == "forgot" and lost.flips.flipped == 60 and "valid_call fell" in lost.reason
    assert "</think><tool_call>" in "".join(str(reports["replay"]).split())  # Shown from where the answers part.
    assert kept.verdict == "kept" and passes(kept)["valid_call"] == (60, 60)
    assert reports["auto"].target.metric.after == 1 > reports["auto"].target.metric.before
    assert Report.load(tmp_path / "replay" / "retention.json").tasks[0].checks == lost.checks


def mentions_an_owl(prompt, answer):
    return prompt.endswith("find") and "owl" in answer


@pytest.mark.slow
def test_checks_fail_a_model_that_neither_thinks_nor_stops(make, thinker):
    model = AutoModelForCausalLM.from_pretrained(thinker)
    trainer = make(
        ProtectedTask(PROMPTS[:60], checks=["stops", "thinks", mentions_an_owl]), model=model, max_new_tokens=600
    )
    assert set(passes(trainer.check().tasks[0]).values()) == {(12, 12)}

    model.lm_head.weight.data[trainer.processing_class.convert_tokens_to_ids(["<think>", "<|end|>"])] = 0
    model.lm_head.weight.data[trainer.processing_class.encode("owl")] = 0
    task = trainer.check().tasks[0]
    assert passes(task) == dict.fromkeys(["stops", "thinks", "mentions_an_owl"], (12, 0))
    assert "stops fell from 12 to 0" in task.reason


def test_a_rows_tools_reasoning_and_template_arguments_reach_the_template(make):
    trainer = make(CALLS[:1])
    tokenizer, row = trainer.processing_class, trainer._inputs.tasks[0].replay[0].row
    expected = tiny_chat.tokenise(tokenizer, CALLS[0])
    assert (row.input_ids.tolist(), row.labels.tolist()) == (expected["input_ids"], expected["labels"])

    rows = [PROMPTS[0] | {"chat_template_kwargs": {"enable_thinking": thinks}} for thinks in (True, False)]
    task = make(ProtectedTask(rows, eval=PROMPTS[1:2], watch=PROMPTS[2:3]))._inputs.tasks[0]
    endings = {tokenizer.decode(item.row.input_ids).rpartition("assistant\n")[2] for item in task.replay}
    assert endings == {"", "<think></think>"}


@pytest.mark.outcome
def test_a_call_that_is_lost_after_the_cut_is_caught_in_the_answers_that_are_followed(make):
    task = ProtectedTask(PROMPTS[:32], watch=PROMPTS[32:40], eval=PROMPTS[40:52])
    (trainer := make(task, max_steps=80, learning_rate=1e-3, max_new_tokens=16, max_whole_answer_tokens=300)).train()
    (found,) = trainer.check().tasks
    assert found.flips.flipped == 0 and found.cut_answers.flipped == 12 and found.verdict == "forgot"


def with_turn(**parts):
    return {"messages": [CALLS[0]["messages"][0], {"role": "assistant", "content": "owl", **parts}]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (CALLS[0] | {"tools": {"name": "look"}}, '"tools" is not a list'),
        (CALLS[0] | {"tools": "[{"}, "not JSON"),
        (CALLS[0] | {"chat_template_kwargs": [1]}, "is not an object"),
        (CALLS[0] | {"chat_template_kwargs": {"tokenize": True}}, 'sets "tokenize"'),
        (with_turn(tool_calls=["look"]), "not a list of calls"),
        (with_turn(reasoning_content={"a": 1}), "reasoning_content"),
        (with_turn(content=[{"type": "image"}]), "image_text_to_text"),
    ],
)
def test_a_bad_row_is_named(make, tmp_path, row, cause):
    path = tiny.write_jsonl(tmp_path / "calls.jsonl", [CALLS[1], row])
    with pytest.raises(InputError, match=rf"calls.jsonl.*2.*{cause}"):
        make(path)


def judged_after_a_change(trainer):
    """A model whose outputs are as they were is kept, whatever the doubts."""
    trainer.model.lm_head.weight.data *= 0.9
    return trainer.check().tasks[0]


def test_answers_that_are_cut_within_their_thought_cannot_show_kept(make, caplog):
    trainer = make(max_new_tokens=8, max_whole_answer_tokens=16, learning_rate=1e-4, max_steps=1)
    trainer.train()
    assert "calls: most of the old model's answers are cut off within their thought" in caplog.text
    task = judged_after_a_change(trainer)
    assert task.verdict == "unsure" and "Raise max_new_tokens" in task.reason


def test_a_check_with_a_bug_is_named(make):
    settings = {"max_new_tokens": 2, "learning_rate": 1e-4, "max_steps": 1, "method": "none"}
    settings["max_whole_answer_tokens"] = 0
    (trainer := make(ProtectedTask(CALLS, checks=[lambda prompt, answer: 1 / 0]), **settings)).train()
    task = judged_after_a_change(trainer)
    assert task.verdict == "unsure" and "ZeroDivisionError" in task.reason
