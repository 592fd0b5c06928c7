"""The `prepare` command, answers made elsewhere, and the starter set."""

import json
import multiprocessing
import os
import signal

import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationMixin

from retention_trainer import InputError, ProtectedTask, Report
from retention_trainer.cli import main
from retention_trainer.evaluation.confirming import LEAST_ANSWERS
from retention_trainer.objectives.chat.answer import ends_in_a_loop
from retention_trainer.reference.cache import ScoredRows

from .. import tiny, tiny_chat

TOPICS = {"chat", "instructions", "reasoning", "code", "tools", "languages", "refusals", "multi_turn", "long_answers"}


@pytest.fixture
def recipe(make_recipe):
    protect = {"first": {"path": "first.jsonl", "answers": "model", "max_rows": 40}}
    return str(make_recipe(protect=protect, generation_batch_size=4, max_steps=20))


@pytest.fixture
def generated(monkeypatch):
    """The number of prompts in each call of `generate`. A call that is added as `None` kills the process."""
    calls, generate = [], GenerationMixin.generate

    def counted(self, **kwargs):
        if calls[:1] == [None] and len(calls) == 7:
            os.kill(os.getpid(), signal.SIGKILL)
        calls.append(len(kwargs["input_ids"]))
        return generate(self, **kwargs)

    monkeypatch.setattr(GenerationMixin, "generate", counted)
    return calls


def stored(folder):
    files = sorted(folder.glob("*.arrow"))
    return {path.name: [(row.input_ids.tolist(), row.loss) for row in ScoredRows(path)] for path in files}


def test_training_finds_all_that_it_needs(recipe, generated, tmp_path, capsys):
    assert main(["prepare", recipe]) == 0
    printed = capsys.readouterr()
    assert "first: 40 answers, 0 cut off, 0 of those looping" in printed.out
    assert "Old model, replay and validation rows" in printed.err and "<00:00" in printed.err  # The time left.
    prepared = stored(tmp_path / "cache")
    generated.clear()
    assert main(["train", recipe]) == 0
    assert stored(tmp_path / "cache") == prepared
    # The new model writes the answers that have changed, and a sample by our call and by the stock one.
    flipped = Report.load(tmp_path / "run" / "retention.json").tasks[0].flips.flipped
    assert sum(generated) == flipped + 2 * LEAST_ANSWERS


@pytest.mark.slow
def test_a_kill_loses_one_batch_even_of_sampled_answers(recipe, generated, tmp_path):
    command = ["prepare", recipe, "--generation_kwargs", '{"temperature": 2}']
    assert main([*command, "--reference_cache_dir", str(tmp_path / "unbroken")]) == 0
    batches, generated[:] = len(generated), [None]
    (job := multiprocessing.get_context("fork").Process(target=main, args=(command,))).start()
    job.join(120)
    assert job.exitcode == -signal.SIGKILL
    generated.clear()
    max((tmp_path / "cache" / "answers").iterdir(), key=os.path.getmtime).write_text('{"format_version": 1, "answ')
    assert main(command) == 0
    assert len(generated) == batches - 6 + 1
    assert stored(tmp_path / "cache") == stored(tmp_path / "unbroken")
    assert main(["prepare", recipe, "--reference_cache_dir", str(tmp_path / "greedy")]) == 0
    sampled, greedy = (sorted(stored(tmp_path / name).values()) for name in ("cache", "greedy"))
    assert sampled != greedy


def test_cut_off_and_looping_answers_are_counted(make_recipe, old_model, tokenizer, tmp_path, capsys):
    model = AutoModelForCausalLM.from_pretrained(old_model)
    model.lm_head.weight.data[:] = 0
    model.lm_head.weight.data[5:7] = torch.tensor([[1.0], [-1.0]])  # It has two tokens, and neither ends an answer.
    model.model.layers = model.model.layers[:1]
    for weight in (model.model.layers[0].self_attn.o_proj.weight, model.model.layers[0].mlp.down_proj.weight):
        weight.data[:] = 0
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path / "loops")
    tokenizer.save_pretrained(tmp_path / "loops")
    protect = {"first": {"path": "first.jsonl", "answers": "model", "max_rows": 10}}
    for keys, counts in [
        ({"max_new_tokens": 2}, "10 cut off, 0"),
        ({"max_new_tokens": 20, "model_name_or_path": "loops"}, "10 cut off, 10"),
    ]:
        assert main(["prepare", str(make_recipe(protect=protect, **keys))]) == 0
        assert f"first: 10 answers, {counts} of those looping" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("ids", "loops"),
    [([9, *[1, 2] * 8], True), ([*range(10)] * 3, True), ([*range(10)] * 2, False), ([*range(20), 1, 1, 1], False)],
)
def test_what_a_loop_is(ids, loops):
    assert ends_in_a_loop(ids) is loops


def test_answers_made_elsewhere_train_as_the_models_own(make_trainer, generated, tmp_path):
    rows = tiny.unseen_rows("last", 20)  # The old model gets these right.
    run = {"compared_answers": 0, "max_new_tokens": 8}
    (own := make_trainer("own", {"protected_datasets": {"a": ProtectedTask(rows, answers="model")}}, **run)).train()
    generated.clear()
    task = ProtectedTask(rows, answers="imported")
    (imported := make_trainer("imported", {"protected_datasets": {"a": task}}, **run)).train()
    assert not generated
    losses = [trainer.check().tasks[0].before for trainer in (own, imported)]
    assert losses[0] == pytest.approx(losses[1], rel=0.5)

    cut = ProtectedTask(
        [rows[0] | {"finish_reason": "length"}, rows[1] | {"finish_reason": "stop"}], answers="imported"
    )
    cut.watch, cut.eval = rows[2:3], rows[3:4]
    items = make_trainer(trainer={"protected_datasets": {"a": cut}})._inputs.tasks[0].replay
    assert {item.question: item.row.input_ids[-1] == 0 for item in items} == {
        rows[0]["prompt"]: False,
        rows[1]["prompt"]: True,
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--generation_kwargs", '{"temprature": 1}'], "temperature"),
        (["--generation_kwargs", '{"top_p": 2}'], "in its range"),
    ],
)
def test_bad_generation_settings_are_refused(recipe, flags, cause, capsys):
    assert main(["prepare", recipe, *flags]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_one_recipe_line_protects_the_starter_set(make_recipe, tmp_path):
    tiny_chat.make_model(tokenizer := tiny_chat.make_tokenizer(), num_hidden_layers=1).save_pretrained(tmp_path / "m")
    tokenizer.save_pretrained(tmp_path / "m")
    keys = {"model_name_or_path": "m", "max_new_tokens": 2, "max_steps": 1, "learning_rate": 0}
    keys["max_whole_answer_tokens"] = 4  # A random model never stops.
    assert main(["train", str(make_recipe(protect={"general": {"path": "starter", "judge": "pooled"}}, **keys))]) == 0
    report = json.loads((tmp_path / "run" / "retention.json").read_text())
    assert [(pool["name"], pool["verdict"]) for pool in report["pooled"]] == [("general", "kept")]
    assert {task["name"]: task["flips"]["sure"] for task in report["tasks"]} == {f"general/{t}": 0 for t in TOPICS}


def test_the_starter_sets_topics(make_trainer):
    def tasks(path, template):
        given = {"protected_datasets": {"s": path}, "processing_class": tiny.make_tokenizer(template)}
        return make_trainer(trainer=given)._inputs

    inputs = tasks("starter:code, tools", tiny.CHATML)
    assert [task.name for task in inputs.tasks] == [
        "s/code"
    ] and "tools topic is left out" in inputs.warnings.messages[0]
    with pytest.raises(InputError, match="refusals"):
        tasks("starter:refusal", tiny.CHATML)
    with pytest.raises(InputError, match="no chat template"):
        tasks("starter:code", None)
