"""A large target: encoded by several processes, and kept for the next run."""

import pytest

from retention_trainer import InputError
from retention_trainer.objectives.registry import make_objective
from retention_trainer.tasks import encoded_rows, target_cache
from retention_trainer.tasks.inputs import Inputs

from .. import tiny

PROTECTED = tiny.unseen_rows("first", 40)
#: Clean rows, with a few in each third that are empty, cut, too long to learn, or protected rows in other letters.
ROWS = tiny.skill_rows("new")[:300]
for start in (10, 140, 280):
    ROWS[start] = ROWS[start] | {"completion": ""}
    ROWS[start + 1] = ROWS[start + 1] | {"completion": "owl " * 40, "author": "unread"}
    ROWS[start + 2] = ROWS[start + 2] | {"prompt": "owl " * 40}
ROWS += [row | {"prompt": row["prompt"].upper()} for row in PROTECTED[:20]]


@pytest.fixture
def read(make_config, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(target_cache, "LARGE_TARGET", 300)
    model = tiny.make_model(tokenizer)

    def read(rows=ROWS, processor=tokenizer, will_train=True, **settings):
        objective = make_objective(model, make_config(**{"max_length": 32} | settings), processor)
        path = tiny.write_jsonl(tmp_path / "target.jsonl", rows)
        return Inputs(path, None, {"old": PROTECTED}, objective, will_train=will_train)

    return read


def outcome(inputs):
    sample = [item.row.input_ids.tolist() for item in inputs.target.items]
    return (
        list(inputs.target.train),
        inputs.warnings.messages,
        sample,
        [one.row_key for one in inputs.tasks[0].held_out],
    )


def test_several_processes_and_the_cache_give_what_one_pass_gives(read, tokenizer, tmp_path, monkeypatch):
    records, warnings, sample, held_out = alone = outcome(read(reference_cache_dir=str(tmp_path / "other")))
    assert records[:10] == [tiny.tokenise(tokenizer, row) for row in ROWS[:10]] and len(records) == 320 - 6
    for sign in ("dropped 3 of 320", "dropped 3 of 317", "3 of 320 rows (such as", '"author"', "also trained on"):
        assert any(sign in warning for warning in warnings), sign
    assert len(sample) > 90 and 0 < len(held_out) < 8

    assert outcome(read(dataset_num_proc=3)) == alone
    assert len(list((tmp_path / "cache" / "targets").glob("*/rows-*.arrow"))) == 3
    monkeypatch.setattr(encoded_rows.Encoding, "write", lambda *_: pytest.fail("it is cached"))
    assert outcome(read()) == outcome(read(will_train=False)) == alone


def test_nothing_stale_is_read(read, tmp_path):
    edited = [*ROWS[:-1], ROWS[-1] | {"completion": "owl"}]
    runs = [{}, {"rows": edited}, {"max_length": 24}, {"processor": tiny.make_tokenizer(tiny.CHATML)}]
    results = [list(read(**run).target.train) for run in runs]
    assert all(result not in results[:number] for number, result in enumerate(results))
    for path in (tmp_path / "cache" / "targets").glob("*/rows-0.arrow"):
        path.write_bytes(path.read_bytes()[:-1000])
    assert list(read().target.train) == results[0]


def test_a_small_target_is_not_kept(read, tmp_path):
    assert len(read(ROWS[20:100], dataset_num_proc=2).target.train) == 80 and not (tmp_path / "cache").exists()


def test_a_check_searches_a_large_target_and_stores_nothing(read, tmp_path):
    searched = read(will_train=False)
    assert searched.target.train is None and not (tmp_path / "cache").exists()
    assert [item.row_key for item in searched.tasks[0].held_out] == outcome(read())[3]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [([{"prompt": "a", "completion": ""}], "4 of 321 rows cannot be used"), ([{"what": "a"}], "line 321")],
)
def test_a_workers_fault_is_named_and_leaves_nothing_to_find(read, bad, cause):
    for _ in range(2):
        with pytest.raises(InputError, match=cause):
            read(ROWS + bad, dataset_num_proc=2)
