"""Two real processes under each engine, against one process with the same effective batch."""

import json
import shutil

import pytest
import torch
import yaml
from safetensors.torch import load_file
from torch.testing import assert_close

from retention_trainer import Report
from retention_trainer.checkpoint.record import RECORD_NAME, FileRecord
from retention_trainer.cli import main

from .. import tiny, tiny_classifiers, tiny_sight
from ..cli.test_large_recipes import on_a_tiny_qwen
from ..objectives.contrastive import test_clip
from .launching import launch

pytestmark = pytest.mark.slow
LORA = {"r": 4, "lora_alpha": 16, "target_modules": "all-linear"}
DDP_ONLY = ("sox", "sonx", "alexr2", "seeing")
REPAIRS = ("repair", "repair-without-rows", "repair-at-its-own-rate")
# ZeRO-3 takes these through the same code of ours as ZeRO-2.
LEFT_OUT = {"ddp": (), "fsdp2": DDP_ONLY, "zero2": (*DDP_ONLY, "streamed", "vit"), "zero3": DDP_ONLY}
# SGD, because Adam would hide a gradient of the wrong size.
SHARED = {"optim": "sgd", "learning_rate": 0.1, "max_steps": 4, "save_steps": 2, "compared_answers": 0}
SHARED |= {"max_new_tokens": 6, "max_whole_answer_tokens": 8, "per_device_train_batch_size": 4, "disable_tqdm": True}
SHARED |= {"per_device_eval_batch_size": 32}


def write_recipes(folder, old_model, old_classifier, seeing_model):
    """Return the batch of one device in each recipe, by the recipe's name."""
    tiny.write_jsonl(folder / "new.jsonl", tiny.skill_rows("new")[:64])
    tiny.write_jsonl(folder / "wide.jsonl", tiny.wide_rows(128))
    tiny.write_jsonl(folder / "one_row.jsonl", tiny.unseen_rows("first")[-1:])
    for skill in tiny.OLD_SKILLS:
        tiny.write_jsonl(folder / f"{skill}.jsonl", tiny.unseen_rows(skill, 40))
    for age, classes in (("old", tiny_classifiers.OLD_CLASSES), ("new", tiny_classifiers.NEW_CLASSES)):
        tiny_classifiers.write_folders(folder / age, classes)

    colours = [row | {"image": f"{n}.png"} for n, row in enumerate(tiny_sight.colour_rows(range(12)))]
    for number, row in enumerate(colours):
        tiny_sight.picture(row["completion"], number).save(folder / row["image"])
    tiny.write_jsonl(folder / "colours.jsonl", colours[2:])
    tiny.write_jsonl(folder / "mixed.jsonl", colours[:2] + tiny.skill_rows("new")[:14])  # Some batches have no image.

    protect = {skill: f"{skill}.jsonl" for skill in tiny.OLD_SKILLS}
    text = {"model_name_or_path": old_model, "train": "new.jsonl", "eval": "one_row.jsonl", "protect": protect}
    writing = {"protect": protect | {"last": {"path": "last.jsonl", "answers": "model"}}, "compared_answers": 3}
    accumulated = text | {"gradient_accumulation_steps": 2, "gradient_checkpointing": True}
    pictures = {"model_name_or_path": old_classifier("vit"), "protect": {"old": {"path": "old", "split_by": "label"}}}
    recipes = {
        "auto": accumulated | writing,
        "auto-lora": accumulated | writing | {"lora": LORA},
        "sonex": accumulated | {"method": "sonex", "run_name": "released"},
        "sonex-lora": accumulated | {"method": "sonex", "lora": LORA},
        "riding": accumulated
        | {"method": "replay", "replay_weight": 0.1, "per_device_train_batch_size": 8, "run_name": "rides"}
        | {"train": "wide.jsonl"},
        # A step has one row to replay. It has no room in its process's batches, while the other's none has.
        "first-draws": accumulated
        | {"protect": {"last": {"path": "last.jsonl", "answers": "model"}}, "per_device_train_batch_size": 2},
        "sox": text | {"method": "sox", "lora": LORA},
        "sonx": text | {"method": "sonx", "rho": 1, "diagnostics": True},
        # Adam's first step is the gradient's sign, which rounding can flip. So that step is made small.
        "alexr2": text | {"method": "alexr2", "lora": LORA, "learning_rate": 1e-6},
        # One held-out row and one replay row a step, so that a process often has nothing of its own to do.
        "starved": text
        | {"protect": {"first": {"path": "first.jsonl", "eval": "one_row.jsonl"}}, "method": "sonex"}
        | {"per_device_train_batch_size": 1, "learning_rate": 0.03},
        "streamed": text | {"run_name": "streamed", "train_sampling_strategy": "sequential"},
        "seeing": text
        | {"model_name_or_path": seeing_model, "objective": "image_text_to_text"}
        | {"train": "mixed.jsonl", "protect": {"colours": "colours.jsonl", "first": "first.jsonl"}},
        "vit": pictures | {"train": "old"},
        "grown": pictures | {"train": "new"},
    }
    for name, recipe in recipes.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(SHARED | recipe | {"output_dir": name}))
    return {name: (SHARED | recipe)["per_device_train_batch_size"] for name, recipe in recipes.items()}


def train(recipe, output_dir, *flags):
    cache = output_dir.parent / "cache-{node}"
    return ["train", *map(str, [recipe, "--output_dir", output_dir, "--reference_cache_dir", cache, *flags])]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, old_model, old_classifier, seeing_model):
    """Each recipe, and beside it the results of one process."""
    folder = tmp_path_factory.mktemp("alone")
    for name, batch in write_recipes(folder, old_model, old_classifier, seeing_model).items():
        flags = ["--per_device_train_batch_size", 2 * batch, "--use_cpu", "--one_pass", "false"]
        assert main(train(folder / f"{name}.yaml", folder / name, *flags)) == 0
    return {recipe.stem: recipe for recipe in sorted(folder.glob("*.yaml"))}


def outcome(folder):
    state = json.loads((folder / "checkpoint-4" / "trainer_state.json").read_text())["stateful_callbacks"]
    (weights,) = folder.glob("*.safetensors")
    return load_file(weights), state["RetentionTrainer"]["constraints"], Report.load(folder / "retention.json")


def rates(folder):
    logs = json.loads((folder / "checkpoint-4" / "trainer_state.json").read_text())["log_history"]
    return [entry["learning_rate"] for entry in logs if "learning_rate" in entry]


def assert_same(expected, actual):
    one, two = outcome(expected), outcome(actual)
    assert any(multiplier > 0 for task in one[2].tasks for multiplier in task.multipliers)
    # L-BFGS magnifies rounding, so a fitted head agrees less closely. With no fit it would be off by more than 1.
    assert_close(two[0], one[0], atol=1e-3 if expected.name == "grown" else 1e-5, rtol=1e-4)
    assert_close(two[1], one[1], atol=1e-4, rtol=2e-2)  # The history is stored to three digits.
    assert_close(two[1]["method"], one[1]["method"], atol=1e-4, rtol=1e-3)
    assert_same_reports(one[2], two[2])


def assert_same_reports(expected, actual):
    for old, new in zip(expected.tasks, actual.tasks, strict=True):
        assert (new.before, new.after) == pytest.approx((old.before, old.after), abs=1e-3)
        assert (new.verdict, new.answers) == (old.verdict, old.answers)


def clip_commands(folder, model):
    """Train CLIP in one process, and return the commands that do the same in two."""
    commands, settings = (
        {},
        {"class_head_rank": 2, "optim": "sgd", "max_grad_norm": 0, "max_steps": 4, "save_steps": 2},
    )
    for name, lora in (("clip", None), ("clip-lora", test_clip.LORA)):
        recipe = shutil.copy(test_clip.write_recipe(folder, model, lora=lora, **settings), folder / f"{name}.yaml")
        assert main(train(recipe, folder / f"one-{name}", "--per_device_train_batch_size", 8)) == 0
        commands[name] = train(recipe, folder / name, "--per_device_train_batch_size", 4)
    resume = ["--per_device_train_batch_size", 4, "--resume_from_checkpoint", folder / "clip-lora" / "checkpoint-2"]
    return commands | {"clip-resumed": train(recipe, folder / "clip-resumed", *resume)}


def stage_command(recipe, folder):
    """Run a classifier's recipe as a stage in one process, and return the command that does the same in two."""
    settings = yaml.safe_load(recipe.read_text())
    settings["stages"] = [{"name": "new", "train": {"path": settings.pop("train"), "split_by": "label"}}]
    (staged := recipe.with_name("stage.yml")).write_text(yaml.safe_dump(settings))
    assert main(train(staged, folder / "one-stage", "--per_device_train_batch_size", 8, "--use_cpu")) == 0
    return train(staged, folder / "stage")


def repair_commands(recipe, tuned_model, folder):
    """Repair with and without a target in one process, and return the commands that do the same in two."""
    commands, settings = {}, yaml.safe_load(recipe.read_text())
    del settings["learning_rate"]
    (without_rate := recipe.with_name("no-rate.yml")).write_text(yaml.safe_dump(settings | {"logging_steps": 1}))
    for name, own in zip(REPAIRS, ([], ["--train", "null", "--eval", "null"], []), strict=True):
        recipe, is_lora = (without_rate, False) if name == REPAIRS[-1] else (recipe, True)
        flags = ["--new", tuned_model(is_lora), "--max_steps", 4, "--warmup_steps", 0, *own]
        alone = train(recipe, folder / f"one-{name}", *flags, "--per_device_train_batch_size", 8, "--use_cpu")
        assert main(["repair", *alone[1:]]) == 0
        commands[name] = ["repair", *train(recipe, folder / name, *flags)[1:]]
    return commands


def assert_same_host(name, model, folder):
    from ..hosts import small_run

    first, second = (load_file(folder / f"{rank}.safetensors")["weights"] for rank in range(2))
    assert torch.equal(first, second)
    assert all(task.kl > 0 < task.multiplier for task in Report.load(folder / "0" / "auto" / "retention.json").tasks)
    if name == "SFT":  # GRPO's processes sample other answers than one does.
        (alone := small_run(name, model, folder / "alone", rows_a_device=16)).train()
        assert_close(first, tiny.weights(alone.model), atol=1e-5, rtol=1e-4)


def assert_same_clip(folder):
    def files(name):
        return {file.name: load_file(file) for file in (folder / name / "checkpoint-4").glob("*.safetensors")}

    for two, one in (("clip", "one-clip"), ("clip-lora", "one-clip-lora"), ("clip-resumed", "one-clip-lora")):
        assert len(files(one)) == 3
        assert_close(files(two), files(one), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero2", "zero3"])
def test_two_processes_match_one(engine, device, alone, tmp_path, subtests, trained_once, tuned_model, old_model):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    alone = {name: recipe for name, recipe in alone.items() if name not in LEFT_OUT[engine]}
    commands = {name: train(recipe, tmp_path / name) for name, recipe in alone.items()}
    resumed = {f"resumed-{name}": name for name in ("auto", "auto-lora")}
    for name, first in resumed.items():
        flags = ["--resume_from_checkpoint", tmp_path / first / "checkpoint-2"]
        commands[name] = train(alone[first], tmp_path / name, *flags)
    commands["untouched"] = train(alone["auto-lora"], tmp_path / "untouched", "--bf16", "--learning_rate", 0)
    if engine in ("ddp", "zero2"):
        commands["plain"] = train(alone["auto"], tmp_path / "plain", "--method", "none", "--compared_answers", 0)
    if engine == "ddp":
        reentrant = ["--gradient_checkpointing_kwargs", "{use_reentrant: true}"]
        commands["reentrant"] = train(alone["auto-lora"], tmp_path / "reentrant", *reentrant)
        commands |= clip_commands(tmp_path, trained_once("clip", test_clip.teach))
        commands["stage"] = stage_command(alone["grown"], tmp_path)
    if not (is_deepspeed := engine.startswith("zero")):
        commands |= repair_commands(alone["auto"], tuned_model, tmp_path)
    hosts = ("SFT", "GRPO") if engine == "ddp" and device == "cpu" else ()
    commands |= {name: ["mixin", name, old_model, str(tmp_path / name)] for name in hosts}
    commands["check"] = ["check", *commands["auto-lora"][1:], "--report", str(tmp_path / "checked.json")]
    if engine == "fsdp2":
        commands["chat"] = on_a_tiny_qwen("recipe-all-weights.yaml", tmp_path / "chat")
    commands["fails"] = train(alone["sonex"], tmp_path / "fails", "--run_name", "fails")

    result = launch(engine, device, commands, tmp_path)
    assert result.returncode != 0 and "one process failed" in result.stderr, result.stderr[-6000:]
    ended = {name: json.loads((tmp_path / f"{name}-1.json").read_text()) for name in list(commands)[:-1]}
    assert result.stdout.count("Verdict:") == len(ended) - is_deepspeed - len(hosts)

    for name, first in ({name: name for name in alone} | resumed).items():
        with subtests.test(name):
            assert_same(alone[first].with_suffix(""), tmp_path / name)
    with subtests.test("rounding is not taken for forgetting"):
        tasks = Report.load(tmp_path / "untouched" / "retention.json").tasks
        assert [task.change for task in tasks] == pytest.approx([0] * 3, abs=1e-6)
        assert max(abs(estimate) for task in tasks for estimate in task.estimates) < 0.005
    with subtests.test("every process's files are recorded"):
        written = {path for path in (tmp_path / "auto").rglob("*") if path.is_file()}
        assert written - set(FileRecord(tmp_path / "auto").owned()) == {tmp_path / "auto" / RECORD_NAME}
    for name in () if is_deepspeed else REPAIRS:
        with subtests.test(name):
            assert_same(tmp_path / f"one-{name}", tmp_path / name)
            assert rates(tmp_path / name) == pytest.approx(rates(tmp_path / f"one-{name}"))
    with subtests.test("check"):
        assert (ended["check"]["code"] == 2) == is_deepspeed
        assert ended["check"]["sharded"] == ([] if is_deepspeed else [engine == "fsdp2"])
        if not is_deepspeed:
            assert main([*commands["check"][:-1], str(tmp_path / "alone.json"), "--use_cpu"]) == ended["check"]["code"]
            assert_same_reports(*(Report.load(tmp_path / f"{name}.json") for name in ("alone", "checked")))
    for name in hosts:
        with subtests.test(f"the mixin on {name}Trainer"):
            assert_same_host(name, old_model, tmp_path / name)
    if engine == "ddp":
        with subtests.test("CLIP"):
            assert_same_clip(tmp_path)
        with subtests.test("a stage, with its fits of the head"):
            two, one = (load_file(tmp_path / name / "model.safetensors") for name in ("stage", "one-stage"))
            assert_close(two, one, atol=1e-2, rtol=0)  # L-BFGS stops a little short, and not in the same place.
        with subtests.test("reentrant checkpointing"):
            assert_same(alone["auto-lora"].with_suffix(""), tmp_path / "reentrant")
        with subtests.test("a step adds one collective"):
            added = [ended[name]["collectives"]["3"] - ended[name]["collectives"]["2"] for name in ("auto", "plain")]
            assert added[0] == added[1] + 1
        with subtests.test("one process resumes what two began"):
            shutil.rmtree(tmp_path / "auto-lora" / "checkpoint-4")
            flags = ["--per_device_train_batch_size", "8", "--use_cpu", "--resume_from_checkpoint"]
            assert main(commands["auto-lora"] + flags) == 0
            assert_same(alone["auto-lora"].with_suffix(""), tmp_path / "auto-lora")
    else:
        assert engine != "fsdp2" or Report.load(tmp_path / "chat" / "run" / "retention.json").tasks[0].kl > 0
        assert main(commands["auto"] + ["--resume_from_checkpoint"]) == 2
