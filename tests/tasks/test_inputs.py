import random
import tracemalloc
from collections import Counter
from itertools import count
from pathlib import Path

import datasets
import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaConfig

from retention_trainer import InputError, ProtectedTask
from retention_trainer.data.examples import Example
from retention_trainer.data.sources import Source
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.reference import cache
from retention_trainer.run_warnings import MOST_LOGGED
from retention_trainer.tasks.inputs import Inputs
from retention_trainer.tasks.roles import MAX_TASKS, ONE_IN, cut, sample

from .. import tiny

ROWS = tiny.skill_rows("first")
TARGET = tiny.skill_rows("new")[:20]


@pytest.fixture
def read(make_config, tokenizer):
    def read(task, train=TARGET, evaluation=None, **settings):
        return Inputs(train, evaluation, {"t": task}, CausalLM(tokenizer, LlamaConfig(), make_config(**settings)))

    return read


def questions(task):
    return [[item.question for item in items] for items in (task.replay, task.validation, task.held_out)]


@pytest.mark.parametrize(
    ("rows", "counts"), [(1, (1, 0, 0)), (3, (1, 1, 1)), (100, (60, 20, 20)), (5000, (4400, 300, 300))]
)
def test_a_fifth_each_up_to_300_rows(rows, counts):
    roles = Counter(cut(list(range(rows)), ONE_IN))
    assert (roles["replay"], roles["validation"], roles["held_out"]) == counts


@given(st.lists(st.integers(0, 12), min_size=1))
def test_a_group_has_one_role_and_some_rows_are_replayed(groups):
    roles = cut(groups, ONE_IN)
    assert len(set(zip(groups, roles, strict=True))) == len(set(groups))
    assert "replay" in roles


def test_the_sample_and_its_roles_do_not_depend_on_order(read):
    shuffled = random.Random(0).sample(ROWS, len(ROWS))
    first, second = (questions(read(ProtectedTask(rows, max_rows=100)).tasks[0]) for rows in (ROWS, shuffled))
    assert first == second
    assert list(map(len, first)) == [60, 20, 20]


def test_repeats_and_groups_fall_together(read):
    repeats = [row | {"completion": word} for row in ROWS[:30] for word in tiny.WORDS[:3]]
    assert sum(len(set(role)) for role in questions(read(repeats).tasks[0])) == 30
    grouped = ProtectedTask([row | {"video": row["prompt"].split()[1]} for row in ROWS], group_by="video")
    assert sum(len({question.split()[1] for question in role}) for role in questions(read(grouped).tasks[0])) == 8


def test_split_by_makes_a_task_of_each_value(read):
    rows = [row | {"Skill": skill} for skill in ("last", "first") for row in tiny.skill_rows(skill)[:20]]
    tasks = read(ProtectedTask(rows, eval=[ROWS[30] | {"Skill": "first"}], split_by="skill", tolerance=0.2)).tasks
    assert [(task.name, task.tolerance, len(task.held_out)) for task in tasks] == [
        ("t/first", 0.2, 1),
        ("t/last", 0.2, 4),
    ]
    assert all(question.startswith(task.name[2:]) for task in tasks for role in questions(task) for question in role)


def test_split_by_an_id_is_refused_at_the_first_task_past_the_limit():
    endless = (Example(f"row {number}", text="a", kept={"id": str(number)}) for number in count(1))
    assert MAX_TASKS >= 20_000
    with pytest.raises(InputError, match=f"row {MAX_TASKS + 1}: split_by: id makes more than 50,000 tasks.*group_by"):
        sample(endless, 10, "id")


def test_the_limit_counts_the_tasks_of_the_whole_run(make_config, tokenizer, monkeypatch):
    monkeypatch.setattr("retention_trainer.tasks.protected.MAX_TASKS", 3)
    family = ProtectedTask(ROWS[:2], split_by="prompt")
    with pytest.raises(InputError, match='task "b": the run has more than 3 tasks'):
        Inputs(TARGET, None, {"a": family, "b": family}, CausalLM(tokenizer, LlamaConfig(), make_config()))


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="counts the mappings that Linux lists")
def test_the_scores_of_very_many_tasks_are_not_all_mapped_at_once(tmp_path):
    ids = np.array([1, 2], np.int32)
    cache.write(tmp_path / "scores.arrow", [[cache.ScoredRow(ids, ids, np.array([0.5], np.float32), 0.0)]])
    tasks = [cache.ScoredRows(tmp_path / "scores.arrow") for _ in range(cache.MOST_MAPPED_FILES + 10)]
    assert tasks[0][0].loss == 0.5
    assert Path("/proc/self/maps").read_text().count(str(tmp_path)) == cache.MOST_MAPPED_FILES


def test_a_warning_for_each_of_many_tasks_does_not_flood_the_log(read, caplog):
    rows = [row | {"id": number} for number, row in enumerate(ROWS[:80])]
    warnings = read(ProtectedTask(rows, eval=rows, split_by="id")).warnings.messages
    assert sum("also trained on" in warning for warning in warnings) == 80
    assert sum(record.name == "retention_trainer" for record in caplog.records) == MOST_LOGGED + 1


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_large_file_is_sampled_and_never_held(tmp_path, suffix):
    draw, path = random.Random(0).randbytes, tmp_path / f"a.{suffix}"
    dataset = datasets.Dataset.from_dict({"text": [draw(2000).hex() for _ in range(4000)]})
    getattr(dataset, f"to_{suffix.removesuffix('l')}")(path)
    in_arrow = []

    def watched(examples):
        for number, example in enumerate(examples):
            if number % 500 == 0:
                in_arrow.append(pyarrow.total_allocated_bytes())
            yield example

    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        chosen = sample(watched(Source(path, "rows").examples()), max_rows=20)[""]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(chosen) == 20
    assert max(int(example.place.split()[-1]) for example in chosen) > 3000
    assert peak < path.stat().st_size / 8
    assert max(in_arrow) - before < path.stat().st_size / 2


def test_held_out_rows_that_are_trained_on_are_counted_and_left_out(read):
    inputs = read(ProtectedTask(ROWS[:50], eval=ROWS[47:60]), evaluation=tiny.skill_rows("new")[18:25])
    assert (len(inputs.tasks[0].held_out), len(inputs.target.items)) == (10, 5)
    warnings = " ".join(inputs.warnings.messages)
    assert 'task "t": 3 of 13 held-out rows' in warnings
    assert "the target: 2 of 7 held-out rows" in warnings
    assert "t: fewer than 59 distinct held-out rows" in warnings


def test_a_prompt_with_two_answers_is_warned_about(read):
    inputs = read(ROWS[:50], train=[ROWS[0], ROWS[1] | {"completion": "other"}])
    assert any("1 of its inputs are also in the target" in warning for warning in inputs.warnings.messages)


def test_rows_whose_answer_is_cut_off_are_dropped_and_counted(read):
    long = [{"prompt": "red " * 30 + word, "completion": "cat"} for word in tiny.WORDS]
    inputs = read(ROWS[:10] + long, train=TARGET + long[:2], max_length=20)
    assert (sum(map(len, questions(inputs.tasks[0]))), len(inputs.target.train)) == (10, 20)
    warnings = " ".join(inputs.warnings.messages)
    assert 'task "t": dropped 8 of 18 rows' in warnings
    assert "the target: dropped 2 of 22 rows" in warnings
    with pytest.raises(InputError, match='task "t" is empty'):
        read(long, max_length=20)


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ([], "no rows"),
        ([ROWS[0], {"prompt": "red"}, {"prompt": "cat"}], "row [23]: no answer.*answers: model"),
        (ProtectedTask([{"text": "red"}], answers="model"), "row 1: answers: model needs a prompt"),
        (ProtectedTask(ROWS, split_by="skill"), 'row 1: no "skill" column'),
        (ProtectedTask([ROWS[0] | {"s": "a"}], eval=[ROWS[1] | {"s": "b"}], split_by="s"), 's is "b"'),
        (ProtectedTask(ROWS, columns={"question": "prompt"}), "Our name goes first"),
        ({"train": ROWS}, "one split of a dataset"),
    ],
)
def test_bad_tasks(read, task, message):
    with pytest.raises(InputError, match=message):
        read(task)


def test_tokenised_rows_with_one_prompt_get_one_role(read, tokenizer):
    rows = [tiny.tokenise(tokenizer, row | {"completion": word}) for row in ROWS[:50] for word in tiny.WORDS[:4]]
    (task,) = read(ProtectedTask(rows, answers="model")).tasks
    repair, held_out = ({tuple(item.row.prompt_ids) for item in items} for items in (task.replay, task.held_out))
    assert (len(repair), len(held_out), repair & held_out) == (30, 10, set())


def test_tokenised_held_out_prompts_are_found_in_the_target(read, tokenizer):
    rows = [tiny.tokenise(tokenizer, row) for row in ROWS[:50]]
    train = [tiny.tokenise(tokenizer, ROWS[49] | {"completion": "owl"})]
    assert len(read(ProtectedTask(rows[:40], eval=rows[40:]), train).tasks[0].held_out) == 9


def test_columns_that_look_meant_for_the_model_are_not_ignored_silently(read):
    rows = [{"id": 1, "prompt": row["prompt"], "response": row["completion"]} for row in ROWS[:300]]
    (warning,) = read(rows).warnings.messages
    assert "columns: {completion: response}" in warning
    assert read(ProtectedTask(rows, answers="model")).warnings.messages == []
    assert read(ProtectedTask(rows, columns={"completion": "response"})).warnings.messages == []

    (warning,) = read(ROWS, [{"instruction": "a", "input": "b", "topic": "c", "output": "d"}]).warnings.messages
    assert 'train_dataset: the "topic" column is not read' in warning
