import gc
import os
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from filelock import FileLock
from huggingface_hub import constants
from hypothesis import settings
from tqdm import tqdm

from retention_trainer import RetentionConfig, RetentionTrainer
from retention_trainer.optim.methods.auto import Auto

from . import tiny, tiny_classifiers, tiny_kinds, tiny_sight

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")
# The models are too small to gain from threads, and the processes of one test would fight over them.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL reports each trainer that is made.
# Its own lock is shared with forks, and one that is killed while it holds that would hang the suite.
tqdm.set_lock(threading.RLock())
tqdm.monitor_interval = 0
#: A tiny model's time goes by its passes, not by their size. One that never stops would write 512 tokens an answer.
QUICK = {"max_new_tokens": 8, "max_whole_answer_tokens": 24, "per_device_eval_batch_size": 64}
QUICK |= {"generation_batch_size": 128}


def pytest_addoption(parser):
    parser.addoption("--training-seed", type=int, default=42, help="the seed of the tests marked outcome")


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("outcome"):
            item.add_marker("slow")
        is_simulated = tiny.ACCELERATOR == "sim" and item.get_closest_marker("simulated")
        if item.get_closest_marker("gpu") and not (torch.cuda.is_available() or is_simulated):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def seed(request):
    return request.config.getoption("training_seed") if request.node.get_closest_marker("outcome") else 42


def pytest_runtest_setup():
    # `Trainer` collects garbage at every run, and would walk through all that the imports and earlier tests left.
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.make_tokenizer()


@pytest.fixture(scope="session")
def trained_once(tmp_path_factory):
    """`trained_once(name, teach)` returns a folder that `teach(folder)` has filled, once for all xdist workers."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    root = Path(os.environ.get("TEST_MODELS_DIR") or shared / "models")
    root.mkdir(parents=True, exist_ok=True)

    def folder_of(name, teach):
        with FileLock(root / f"{name}.lock"):
            if not (done := root / f"{name}.done").exists():
                (root / name).mkdir(exist_ok=True)
                with torch.random.fork_rng(devices=[]):  # A model must not depend on which test asks for it first.
                    torch.manual_seed(0)
                    teach(root / name)
                done.touch()
        return str(root / name)

    return folder_of


@pytest.fixture(scope="session")
def old_model(trained_once):
    """The folder of a model that has learnt the old skills."""
    return trained_once("old", tiny.teach)


@pytest.fixture(scope="session")
def tuned_model(trained_once, old_model):
    """`tuned_model(lora)` is the folder of that model, after the stock `Trainer` has taught it the new skill alone."""
    return lambda lora: trained_once(f"tuned-{lora}", partial(tiny.fine_tune, old_model, lora))


@pytest.fixture
def make_config(tmp_path, seed):
    def make(name="run", **settings):
        defaults = {
            "max_steps": 4,
            "learning_rate": 3e-3,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        defaults |= QUICK | {"reference_cache_dir": str(tmp_path / "cache"), "seed": seed}
        return RetentionConfig(str(tmp_path / name), **defaults | settings)

    return make


@pytest.fixture
def make_trainer(old_model, make_config):
    """Keyword arguments go to `RetentionConfig`, and `trainer` to `RetentionTrainer`."""

    def make(name="run", trainer=None, **settings):
        arguments = {
            "model": old_model,
            "train_dataset": tiny.skill_rows("new")[:256],
            "protected_datasets": {skill: tiny.unseen_rows(skill, 40) for skill in tiny.OLD_SKILLS},
        }
        return RetentionTrainer(args=make_config(name, **settings), **arguments | (trainer or {}))

    return make


@pytest.fixture
def make_recipe(tmp_path, old_model, seed):
    """Write a recipe with its data beside it, and return its path. A key set to `None` is left out."""

    def make(**keys):
        tiny.write_jsonl(tmp_path / "new.jsonl", tiny.skill_rows("new")[:256])
        for skill in tiny.OLD_SKILLS:
            tiny.write_jsonl(tmp_path / f"{skill}.jsonl", tiny.unseen_rows(skill, 160))
        recipe = {
            "model_name_or_path": old_model,
            "train": "new.jsonl",
            "protect": {skill: f"{skill}.jsonl" for skill in tiny.OLD_SKILLS},
            "output_dir": "run",
            "reference_cache_dir": "cache",
            "max_steps": 4,
            "learning_rate": 3e-3,
            "use_cpu": True,
            **QUICK,
            "seed": None if seed == 42 else seed,
        } | keys
        path = tmp_path / "recipe.yaml"
        path.write_text(yaml.safe_dump({k: v for k, v in recipe.items() if v is not None}, sort_keys=False))
        return path

    return make


@pytest.fixture(scope="session")
def old_classifier(trained_once):
    """The folder of a classifier of one of `tiny_classifiers.CONFIGS` that has learnt the old classes."""
    return lambda kind: trained_once(kind, partial(tiny_classifiers.train_old, kind))


@pytest.fixture
def steps_alone(monkeypatch):
    """For tests of the steps themselves: there is no fit of a head, no preconditioner and no finish."""
    monkeypatch.setattr(Auto, "fits_head", False)
    monkeypatch.setattr(Auto, "shapes_weights", False)


@pytest.fixture(scope="session")
def seeing_model(trained_once):
    return trained_once("seeing", tiny_sight.teach)


@pytest.fixture(scope="session")
def old_of_kind(trained_once):
    """The folder of a model of one of `tiny_kinds.KINDS` that has learnt its old rows."""
    return lambda kind: trained_once(f"old-{kind}", tiny_kinds.KINDS[kind].teach)


@pytest.fixture
def make_of_kind(old_of_kind, make_config):
    """Like `make_trainer`, for a model of one of those kinds."""

    def make(kind, name="run", trainer=None, **settings):
        own = tiny_kinds.KINDS[kind]
        arguments = {"model": old_of_kind(kind), "train_dataset": own.rows("new", 0, 96)}
        arguments |= {} if "train_dataset" in (trainer or {}) else {"eval_dataset": own.rows("new", 500, 30)}
        arguments |= {"protected_datasets": {"old": own.rows("old", 1000, 160)}}
        return RetentionTrainer(args=make_config(name, **own.keys | settings), **arguments | (trainer or {}))

    return make
