"""A run removes or replaces only what a run wrote."""

import json
import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator
from torch import nn
from transformers import AutoModelForCausalLM, TrainerCallback

from retention_trainer import InputError, RetentionConfig, RetentionTrainer
from retention_trainer.checkpoint.record import RECORD_NAME, FileRecord, signature
from retention_trainer.checkpoint.results import remove_results
from retention_trainer.checkpoint.scratch import scratch_for_read_only_cache
from retention_trainer.cli import main
from retention_trainer.modeling.placement import place_for_scoring
from retention_trainer.tasks.trained import TRAINED_ROWS_NAME

from .. import tiny

SMALL = {"max_steps": 2, "compared_answers": 0, "per_device_train_batch_size": 2, "disable_tqdm": True}
OVERWRITE = "--overwrite_output_dir"


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


@pytest.fixture(scope="module")
def finished(tmp_path_factory, old_model):
    """A project whose `run` holds an adapter, two checkpoints and a report."""
    folder = tmp_path_factory.mktemp("finished")
    tiny.write_jsonl(folder / "new.jsonl", tiny.skill_rows("new")[:8])
    tiny.write_jsonl(folder / "last.jsonl", tiny.unseen_rows("last", 10))
    recipe = {"model_name_or_path": old_model, "train": "new.jsonl", "protect": {"last": "last.jsonl"}}
    recipe |= {"output_dir": "run", "reference_cache_dir": "cache", "save_steps": 1, "lora": {"r": 2}}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | SMALL | {"use_cpu": True}))
    assert main(["train", str(folder / "recipe.yaml")]) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)  # With new times.
    return tmp_path / "run"


def command(run, *flags, name="train"):
    return main([name, str(run.parent / "recipe.yaml"), *map(str, flags)])


def test_all_that_a_run_wrote_goes_and_nothing_else(run):
    mine = ["train.log", "checkpoint-1/notes.txt", "checkpoint-9/config.json", "stage-1/rows.csv", "vocab.json"]
    put(run, mine := dict.fromkeys(mine, b"mine"))
    remove_results(run, with_stages=True)
    (run / RECORD_NAME).unlink()
    assert contents(run) == mine


def test_a_folder_with_no_record_is_the_users(run):
    (run / RECORD_NAME).unlink()
    (run / "README.md").unlink()  # The report's section is taken out of anybody's card.
    before = contents(run)
    remove_results(run, with_stages=True)
    assert contents(run) == before and not FileRecord(run).owned()


def test_overwriting_keeps_the_users_card_and_nothing_of_the_old_verdict(run):
    card = (run / "README.md").read_bytes()
    (run / "README.md").write_bytes(b"Mine\n\n" + card[card.index(b"<!-- retention-trainer") :])
    trainer = RetentionTrainer(
        json.loads((run / "adapter_config.json").read_text())["base_model_name_or_path"],
        RetentionConfig(str(run), overwrite_output_dir=True, reference_cache_dir=run.parent / "cache", **SMALL),
        train_dataset=run.parent / "new.jsonl",
        protected_datasets={"last": run.parent / "last.jsonl"},
    )
    trainer.train()
    trainer.create_model_card()
    assert (run / "README.md").read_bytes() == b"Mine\n\n"
    assert {path.name for path in run.iterdir()} == {"README.md", "checkpoint-2", RECORD_NAME, TRAINED_ROWS_NAME}


@pytest.mark.parametrize("name", ["adapter_config.json", "special_tokens_map.json", "checkpoint-2/tokenizer.json"])
@pytest.mark.parametrize("how", ["edited", "linked"])
def test_a_users_file_in_the_way_is_refused(run, capsys, name, how):
    if how == "linked":
        (run / name).touch()
        (run / name).symlink_to((run / name).rename(run.parent / "elsewhere"))
    else:
        with (run / name).open("a") as file:
            file.write(" ")
    before = contents(run)
    assert command(run, OVERWRITE) == 2
    assert f"({name})" in capsys.readouterr().err
    assert contents(run) == before


@pytest.mark.parametrize("kind", ["data", "linked model", "adapter's base"])
def test_an_input_that_would_be_removed_is_refused(run, capsys, kind):
    (model := run.parent / "model").mkdir()
    if kind == "data":
        (run.parent / "last.jsonl").unlink()
        (run.parent / "last.jsonl").symlink_to(run / "retention.json")
    elif kind == "linked model":
        (model / "model.safetensors").symlink_to(run / "checkpoint-1" / "adapter_model.safetensors")
    else:
        (model / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(run / "checkpoint-1")}))
    assert command(run, OVERWRITE, "--model_name_or_path", model) == 2
    assert f"output_dir holds {'the run' if kind == 'data' else 'the old model'}" in capsys.readouterr().err


def test_a_report_replaces_only_a_report(run, capsys):
    for path, message in ((run.parent / "new.jsonl", "the run's data"), (run / "README.md", "is not a report")):
        assert command(run, OVERWRITE, "--report", path, name="check") == 2
        assert message in capsys.readouterr().err
    assert command(run, OVERWRITE, "--report", run / "retention.json", name="check") != 2
    assert FileRecord(run).owns(run / "retention.json")


def test_a_resume_refuses_another_target_and_names_what_it_ignores(run, capsys, caplog):
    assert command(run, "--resume_from_checkpoint", "--max_steps", 3, "--learning_rate", 0.5) == 0
    assert "learning_rate: 0.5 is ignored" in caplog.text and "weight_decay" not in caplog.text
    tiny.write_jsonl(run.parent / "new.jsonl", tiny.skill_rows("new")[1:9])
    assert command(run, "--resume_from_checkpoint", "--max_steps", 4) == 2
    assert "changed since it was saved: the target's rows." in capsys.readouterr().err


def test_what_the_user_does_during_a_run_is_kept_and_a_second_run_is_refused(make_trainer, run):
    mine = dict.fromkeys(["checkpoint-1/notes.txt", "checkpoint-best/model.safetensors", "config.json"], b"mine")

    class User(TrainerCallback):
        def on_save(self, args, state, control, **_):
            if state.global_step == 1:
                with pytest.raises(InputError, match="another run is using output_dir"):
                    second.train()
                put(run, mine)

    data = {"train_dataset": run.parent / "new.jsonl", "protected_datasets": {"last": run.parent / "last.jsonl"}}
    settings = SMALL | {"overwrite_output_dir": True, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    second = make_trainer(trainer=data, **settings)
    trainer = make_trainer(trainer=data | {"callbacks": [User()]}, **settings)
    trainer.train()
    trainer.save_model()
    assert trainer.args.save_total_limit == 1
    assert list(contents(run / "checkpoint-1")) == ["notes.txt"]
    remove_results(run, with_stages=True)
    (run / RECORD_NAME).unlink()
    mine["yours-1-config.json"] = mine.pop("config.json")
    assert contents(run) == mine


def test_a_record_reaches_nothing_outside_its_folder_and_a_later_format_is_refused(run):
    outside = run.parent / "new.jsonl"
    files = {"../new.jsonl": [signature(outside)], str(outside): [signature(outside)]}
    (run / RECORD_NAME).write_text(json.dumps({"format_version": 1, "files": files, "expected": []}))
    assert FileRecord(run).owned() == []
    (run / RECORD_NAME).write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="its format is 2"):
        FileRecord(run)


@pytest.mark.slow
def test_a_warm_cache_may_be_read_only(finished, make_trainer, old_model):
    with tempfile.TemporaryDirectory() as name:  # Any user has to be able to reach it.
        (folder := Path(name)).chmod(0o777)
        shutil.copytree(finished / "cache", cache := folder / "cache")
        before = contents(cache)
        given = {"train_dataset": tiny.skill_rows("new")[8:16]}  # The cache lacks these.
        given |= {"protected_datasets": {"last": finished / "last.jsonl"}}
        given |= {"model": str(shutil.copytree(old_model, folder / "old"))}
        for file in (folder / "old").iterdir():
            file.chmod(0o444)
        trainer = make_trainer(folder / "run", given, reference_cache_dir=str(cache), **SMALL)
        (folder / "run").chmod(0o777)
        cache.chmod(0o555)

        def train_without_privileges():
            if os.getuid() == 0:
                os.setuid(65534)
            tempfile.tempdir = name
            assert scratch_for_read_only_cache(trainer.args)
            trainer.train()
            trainer.check()

        (job := multiprocessing.get_context("fork").Process(target=train_without_privileges)).start()
        job.join()
        assert job.exitcode == 0
        assert contents(cache) == before and (folder / "run" / "retention.json").exists()


def test_model_init_keeps_batch_norms_statistics(make_trainer, old_model, tokenizer, finished):
    def model_init():
        model = AutoModelForCausalLM.from_pretrained(old_model)
        model.model.norm = nn.Sequential(nn.Unflatten(1, (1, -1)), nn.BatchNorm2d(1), nn.Flatten(1, 2))
        return model

    given = {"model": None, "model_init": model_init, "processing_class": tokenizer}
    given |= {"train_dataset": finished / "new.jsonl", "protected_datasets": {"last": finished / "last.jsonl"}}
    trainer = make_trainer(trainer=given, **SMALL)
    trainer.train()
    assert trainer.model.model.norm[1].num_batches_tracked == 0


def test_the_model_is_on_its_device_when_it_is_read_before_a_full_evaluation():
    args = SimpleNamespace(bf16_full_eval=True, use_liger_kernel=False, device=torch.device("meta"))
    place_for_scoring(model := nn.Linear(1, 1), args, Accelerator(cpu=True))
    assert model.weight.is_meta
