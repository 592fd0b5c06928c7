"""What a release stored, opened by this one."""

import json
import shutil
from dataclasses import asdict
from pathlib import Path

import pytest
import torch

from retention_trainer import Report
from retention_trainer.checkpoint.state import stored_run
from retention_trainer.cli import main
from retention_trainer.errors import InputError
from retention_trainer.optim.methods.auto import Auto, Controller

from .. import tiny


@pytest.fixture(params=sorted(Path(__file__).parents[1].glob("stored/format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return Path(shutil.copytree(request.param, tmp_path / request.param.name))


def is_second(stored):
    return stored.name.endswith("encoding-2")


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def leaves(value, path=()):
    if not isinstance(value, dict | list):
        return {path: value}
    parts = value.items() if isinstance(value, dict) else enumerate(value)
    return {place: leaf for key, part in parts for place, leaf in leaves(part, (*path, key)).items()}


def test_the_report_opens_whole(stored):
    written = read(stored / "run" / "retention.json")
    del written["format_version"]
    assert leaves(written).items() <= leaves(asdict(Report.load(stored / "run" / "retention.json"))).items()


def test_the_cache_and_the_checkpoint_give_the_stored_report_again(stored):
    def cache_files():
        return {path.name: path.stat().st_mtime_ns for path in (stored / "cache").glob("*.arrow")}

    written, cached = read(stored / "run" / "retention.json"), cache_files()
    command = ["train", str(stored / "recipe.yaml"), "--resume_from_checkpoint"]
    assert main([*command, "--max_whole_answer_tokens", "0"]) == 0
    # Neither release stored the distributions of all validation rows, and the first no whole answers.
    assert cache_files().items() >= cached.items() and len(cache_files()) == len(cached) + 1
    cached = cache_files()
    assert main(command) == 0
    assert cache_files() == cached if is_second(stored) else cache_files().items() > cached.items()
    for old, new in zip(written["tasks"], read(stored / "run" / "retention.json")["tasks"], strict=True):
        for field in ("before", "after", "kl", "estimates", "multipliers"):
            assert new[field] == pytest.approx(old[field], abs=1e-4)


@pytest.mark.parametrize("from_checkpoint", [True, False])
def test_stages_go_on_from_one_that_finished_and_one_that_was_cut_off(stored, from_checkpoint):
    first = read(stored / "stages" / "stage-1" / "protected" / "tasks.json")["readings"]["first"]
    if not from_checkpoint:
        shutil.rmtree(stored / "stages" / "stage-2")
    assert main(["train", str(stored / "recipe-stages.yaml")]) == 0
    report = Report.load(stored / "stages" / "retention.json")
    assert report.stages.stages == ["first", "second"]
    assert report.tasks[0].before == pytest.approx(first[0]["loss"])
    # The first release set a fifth of a stage's ten rows aside to watch, and its checkpoint holds the run to that.
    learnt = read(stored / "stages" / "stage-2" / "protected" / "tasks.json")["tasks"][-1]
    assert len(learnt["watch"]) == (2 if from_checkpoint and not is_second(stored) else 1)


def test_the_checkpoint_trains_on_from_its_counters(stored):
    assert main(["train", str(stored / "recipe.yaml"), "--resume_from_checkpoint", "--max_steps", "4"]) == 0
    before, after = (
        read(stored / "run" / name / "trainer_state.json")["stateful_callbacks"]["RetentionTrainer"]["constraints"]
        for name in ("checkpoint-3", "checkpoint-4")
    )
    assert (after["probes_made"], after["probes_read"]) == (4, [5, 5])
    # A batch has two rows, and own answers are drawn less often than that.
    assert sum(after["repairs_read"]) - sum(before["repairs_read"]) == 1
    assert after["history"]["estimates"][:3] == before["history"]["estimates"]


def test_a_constraint_on_control_tokens_leaves_its_penalty_to_its_task(stored, monkeypatch):
    monkeypatch.setattr(Auto, "controller", Controller(rate=0))
    path = stored / "run" / "checkpoint-3" / "trainer_state.json"
    saved = (state := read(path))["stateful_callbacks"]["RetentionTrainer"]["constraints"]
    rho, history = list(saved["method"]["rho"]), saved["history"]
    for values in (*saved["method"].values(), *history["estimates"], *history["multipliers"]):
        values.append(1.0)
    for name in ("probes_read", "repairs_read"):
        saved[name].append(3)
    saved |= {"deciding": [1], "next_probes": [*saved["next_probes"], {"task": 2, "row": 0, "previous": 0.0}]}
    path.write_text(json.dumps(state))

    assert main(["train", str(stored / "recipe.yaml"), "--resume_from_checkpoint", "--max_steps", "4"]) == 0
    after = read(stored / "run" / "checkpoint-4" / "trainer_state.json")["stateful_callbacks"]["RetentionTrainer"]
    assert after["constraints"]["method"]["rho"] == pytest.approx([rho[0], rho[1] + 1])


@pytest.mark.parametrize("is_elsewhere", [False, True])
def test_an_earlier_encodings_checkpoint_goes_on_with_its_roles_and_todays_tokens(
    make_trainer, tmp_path, is_elsewhere
):
    # The first release left out an Alpaca row's system prompt.
    bare = [{"instruction": row["prompt"], "output": row["completion"]} for row in tiny.unseen_rows("last", 40)]
    full = {"protected_datasets": {"old": [row | {"system": "owl"} for row in bare]}}
    settings = {"save_strategy": "steps", "save_steps": 2, "compared_answers": 0}
    first = make_trainer("run", {"protected_datasets": {"old": bare}}, **settings)
    first.train()
    shutil.rmtree(tmp_path / "run" / "checkpoint-4")
    checkpoint = tmp_path / "run" / "checkpoint-2"
    with pytest.raises(InputError, match='the data of task "old"'):
        make_trainer("run", full, **settings).train(True)

    state = json.loads((checkpoint / "trainer_state.json").read_text())
    for name in ("encoding", "roles", "date"):
        del state["stateful_callbacks"]["RetentionTrainer"][name]
    (checkpoint / "trainer_state.json").write_text(json.dumps(state, indent=2, sort_keys=True))
    (tmp_path / "run" / "_retention_files.json").unlink()
    resumed = make_trainer("other" if is_elsewhere else "run", full, **settings)
    assert resumed.train(str(checkpoint) if is_elsewhere else True).global_step == 4
    (before,), (after,) = first._inputs.tasks, resumed._inputs.tasks
    for role in ("replay", "validation", "held_out"):
        questions = {f"owl\n\n{item.question}" for item in getattr(before, role)}
        assert {item.question for item in getattr(after, role)} == questions
    assert all(resumed.processing_class.decode(item.row.input_ids).startswith("owl") for item in after.held_out)
    assert 'now give other tokens: the data of task "old"' in " ".join(resumed.check().warnings)
    assert stored_run(Path(resumed.args.output_dir))["roles"] == 1


def test_the_optimizers_state_carries_over(tmp_path):
    stored = Path(shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1-encoding-2", tmp_path / "moved"))
    assert main(["train", str(stored / "recipe.yaml"), "--resume_from_checkpoint", "--max_steps", "4"]) == 0
    before, after = (torch.load(stored / "run" / f"checkpoint-{step}" / "optimizer.pt")["state"] for step in (3, 4))
    for old, new in zip(before.values(), after.values(), strict=True):
        assert new["step"] == 4 and (new["exp_avg_sq"] >= 0.998 * old["exp_avg_sq"]).all()
