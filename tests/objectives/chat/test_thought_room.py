"""The default lengths of a model that thinks."""

import json
import shutil

import pytest

from retention_trainer import RetentionConfig, RetentionTrainer
from retention_trainer.checkpoint.state import STATE_KEY
from retention_trainer.cli import main
from retention_trainer.objectives.chat.template import ChatTemplate

from ... import tiny, tiny_chat

OFF = "{% if enable_thinking is false %}<think></think>{% endif %}"
OPENS = tiny_chat.TEMPLATE.replace(OFF, "<think>")
ON_REQUEST = "{% if enable_thinking %}<|start|>system\nthink<|end|>{% endif %}" + tiny_chat.TEMPLATE.replace(OFF, "")
BY_OTHER_SWITCH = tiny_chat.TEMPLATE.replace("enable_thinking is false", "not thinking")
PROMPTS = [{"prompt": row["messages"][:1], "tools": row["tools"]} for row in tiny_chat.rows("find")[:5]]


@pytest.fixture
def thinker(trained_once):
    return trained_once("thinker", tiny_chat.teach)


@pytest.fixture
def make(thinker, tmp_path):
    def trainer(**settings):
        folders = {"output_dir": str(tmp_path / "run"), "reference_cache_dir": str(tmp_path / "cache")}
        args = RetentionConfig(**folders, per_device_train_batch_size=1, max_whole_answer_tokens=0, **settings)
        return RetentionTrainer(
            thinker, args, train_dataset=tiny_chat.rows("quote")[:2], protected_datasets={"find": PROMPTS}
        )

    return trainer


@pytest.mark.parametrize(
    ("template", "kwargs", "thinks"),
    [
        (tiny.CHATML, {}, False),
        (tiny_chat.TEMPLATE, {}, True),
        (tiny_chat.TEMPLATE, {"enable_thinking": False}, False),
        (OPENS, {}, True),
        (ON_REQUEST, {}, False),
        (ON_REQUEST, {"enable_thinking": True}, True),
        (BY_OTHER_SWITCH, {}, False),
        (BY_OTHER_SWITCH, {"thinking": True}, True),
    ],
    ids=range(8),
)
def test_which_templates_think(template, kwargs, thinks):
    tokenizer = tiny.make_tokenizer(template)
    assert ChatTemplate(tokenizer, tokenizer, kwargs).thinks == thinks


@pytest.mark.parametrize(
    ("settings", "lengths"),
    [
        ({}, (2048, 3072)),
        ({"max_length": 1024}, (2048, 1024)),
        ({"max_length": None}, (2048, None)),
        ({"packing": True}, (2048, 1024)),
        ({"max_new_tokens": 64}, (64, 1024)),
        ({"chat_template_kwargs": {"enable_thinking": False}}, (64, 1024)),
    ],
)
def test_only_lengths_that_are_not_set_grow(make, settings, lengths, capsys):
    run = make(**settings)._run
    assert (run.args.max_new_tokens, run.args.max_length) == lengths
    assert run.objective.max_length == (lengths[1] or run.old.config.max_position_embeddings)
    assert capsys.readouterr().err.count("The model thinks") == (lengths[0] == 2048)


def test_the_call_after_the_thought_is_protected(make):
    trainer = make()
    ((row,),) = trainer._run.old_results(trainer.model, has_trained=False).tasks
    assert "</think><tool_call>" in trainer.processing_class.decode(row.answer_ids)


@pytest.mark.parametrize("is_named_late", [False, True])
def test_a_checkpoint_from_before_the_larger_default_resumes(make, is_named_late, tmp_path):
    make(max_new_tokens=64, max_steps=1).train()
    checkpoint = tmp_path / "run" / "checkpoint-1"
    stored = json.loads((checkpoint / "trainer_state.json").read_text())
    del stored["stateful_callbacks"][STATE_KEY]["answer_tokens"]
    (checkpoint / "trainer_state.json").write_text(json.dumps(stored))
    if is_named_late:
        checkpoint = shutil.move(tmp_path / "run", tmp_path / "earlier") / "checkpoint-1"
    trainer = make(max_steps=2)
    assert trainer.train(str(checkpoint)).global_step == 2
    assert (trainer.args.max_new_tokens, trainer._objective.max_length) == (64, 1024)


@pytest.mark.parametrize(("first", "stored"), [(64, 64), (None, 2048)])
def test_later_stages_take_the_stored_length(thinker, make_recipe, first, stored, tmp_path):
    for name, rows in (("a", tiny_chat.rows("quote")[:5]), ("b", tiny_chat.rows("quote")[5:10]), ("find", PROMPTS)):
        tiny.write_jsonl(tmp_path / f"{name}.jsonl", rows)
    stages = [{"name": name, "train": f"{name}.jsonl"} for name in "ab"]
    keys = {"model_name_or_path": thinker, "train": None, "protect": {"find": "find.jsonl"}, "max_steps": 1}
    keys |= {"compared_answers": 0, "learning_rate": 1e-6}
    assert main(["train", str(make_recipe(**keys, stages=stages[:1], max_new_tokens=first))]) == 0
    assert main(["train", str(make_recipe(**keys, stages=stages, max_new_tokens=None))]) == 0
    assert json.loads((tmp_path / "run/stage-2/protected/tasks.json").read_text())["max_new_tokens"] == stored
