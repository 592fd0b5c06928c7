"""Every script runs to its end on tiny data. The figures mean nothing at that size, so these look at what is shown."""

import json
import math
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM

from retention_trainer import Report, RetentionConfig
from retention_trainer.report.results import VERDICTS
from scripts import harness
from scripts.cost import large_model
from scripts.data import kinds, small_llama
from scripts.retention import clip_signs
from scripts.rivals import frontier, kernel_lda, methods, settings
from scripts.scoreboard import __main__ as scoreboard
from scripts.scoreboard import settings as scoreboard_settings
from scripts.scoreboard import weak_class
from scripts.solvers import fashion, many, signs
from scripts.verdict import many_tasks, smollm2

from .. import tiny
from .conftest import sounds

SCRIPTS = Path(harness.__file__).parent
#: For the scripts that pass their flags on to a recipe's runs.
SHORT = ["--max_steps", 2, "--max_new_tokens", 2, "--bf16", "false", "--use_cpu", "--save_strategy", "no"]
SHORT += ["--reference_cache_dir", "cache", "--max_whole_answer_tokens", 4]
slow = pytest.mark.slow


def table(text):
    """Return the rows of the tables in `text`, by their first cell."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]
    return {row[0]: row[1:] for row in rows}


def are_finite(cells):
    """Whether there are cells, and each begins with a finite number."""
    return bool(cells) and all(re.match(r"[-+(]?\d", cell) for cell in cells)


def reports(work):
    """Return the runs under `none` and `auto`, of which only the second has weighed any task."""
    plain, auto = (Report.load(work / name / "retention.json") for name in ("none", "auto"))
    assert (plain.tasks[0].multiplier, auto.tasks[0].multiplier > 0) == (None, True)
    return plain, auto


@pytest.fixture(autouse=True)
def small_old_models(monkeypatch):
    monkeypatch.setattr(small_llama, "PRETRAINING_ROWS", 2)
    monkeypatch.setattr(small_llama, "SKILLS", small_llama.SKILLS[:2])
    monkeypatch.setattr(settings, "VALIDATION_ROWS", 3)
    monkeypatch.setattr(clip_signs, "OLD_STEPS", 1)


def test_every_script_has_a_smallest_case():
    """To add one, call the fixture `run` with the script's name, in any file of this folder."""
    paths = [path for path in SCRIPTS.rglob("*.py") if '__name__ == "__main__"' in path.read_text(encoding="utf-8")]
    tests = "".join(path.read_text(encoding="utf-8") for path in Path(__file__).parent.glob("test_*.py"))
    names = {".".join(path.relative_to(SCRIPTS).with_suffix("").parts) for path in paths}
    assert names == set(re.findall(r'\brun\(\s*"(\w+\.[\w.]+|api|quickstart)"', tests))


def test_no_script_patches_the_package():
    assert not [
        path for path in SCRIPTS.rglob("*.py") if re.search(r"import .*\bmock|\bmock import", path.read_text())
    ]


def test_quickstart_writes_the_data_in_the_repository(run, tmp_path):
    run("data.quickstart", tmp_path)
    written, stored = (
        {path.name: path.read_text() for path in folder.glob("*.jsonl")}
        for folder in (tmp_path, harness.RECIPES / "quickstart" / "data")
    )
    assert written == stored != {}


def test_the_apis_page_is_that_of_the_docstrings(run, tmp_path):
    run("api", PAGE=tmp_path / "api.md")
    assert (tmp_path / "api.md").read_text() == (SCRIPTS.parent / "docs" / "api.md").read_text(), "run scripts.api"


@slow
def test_the_quick_start_fits_a_screen(run, models, tmp_path):
    flags = ["--model_name_or_path", models / "llama", *SHORT, "--protect.general.max_rows", 10]
    shown = run("quickstart", *flags, "--output_dir", "run", "--reference_cache_dir", "cache", SHOWN_TOKENS=2)
    assert shown.count("  Plain fine-tuning:") == shown.count("  With protection:") == 2
    assert f"Verdict: {Report.load('run/retention.json').verdict}" in shown and shown.count("\n") < 45


def test_chat_templates(run):
    shown = run("data.chat_templates", "qwen3_training")
    assert re.search(r"\b6 training rows right\n", shown) and re.search(r"\b6 rows compared\n", shown)


def test_verdict_rates(run):
    (cell,) = table(run("verdict.rates", TRIALS=400, ROWS=(30,)))["normal"]
    plain_t_bound = float(re.search(r"\((.*)%\)", cell)[1])
    assert plain_t_bound == pytest.approx(5, abs=3)


def test_penalties(run):
    rows = table(run("solvers.penalties", "work", STEPS=3, ROWS=4, VIOLATIONS=(10, 1), RHOS=[1, 2]))
    assert rows["`hinge`"] == ["1 (1 to 1)", "1 (1 to 1)", "0.00"]  # Three steps cannot violate by so much.
    assert table(Path("work/penalties.md").read_text()) == rows


def test_fairness(run, data):
    rows = table(run("solvers.fairness", data, "work", STEPS=2, CHECKS=1, SEEDS=(0, 1)))
    assert all(are_finite(rows[name][1:]) for name in ("unconstrained", "`alexr2`", "`sonx`", "`sox`", "`conex`"))


@pytest.mark.parametrize("is_cooper", [False, True], ids=["ours", "cooper"])
def test_many(run, is_cooper):
    if is_cooper:
        pytest.importorskip("cooper")
    names = [name for name in many.KNOBS if name.startswith("cooper") == is_cooper]
    # Any residual is small enough, so each run ends at its second check.
    sizes = {"LIMITS": {2: 100, 3: 100}, "RESIDUAL": math.inf, "CHECKS": 1, "FIRST_CHECK": 1}
    rows = table(run("solvers.many", "work", "--methods", *names, SEEDS=(0,), STRENGTHS=(1,), RATES=(0.01,), **sizes))
    assert all(re.fullmatch(r"[\d.]+ s, .*M", cell) for name in names for cell in rows[name])


def test_a_plot_is_drawn(tmp_path):
    pytest.importorskip("matplotlib", reason="without it, the scripts' tests cover their tables and not their plots")
    harness.publish(tmp_path / "result", "", lambda figure: harness.panels(figure, 1).plot([0, 1]))
    assert (tmp_path / "result.png").read_bytes().startswith(b"\x89PNG")


@slow
def test_solvers_on_signs(run, data):
    first_values = {name: (*own, values[:1]) for name, (*own, values) in signs.METHODS.items()}
    sizes = {"SEEDS": (0,), "SHARED": signs.SHARED | {"max_steps": 1, "use_cpu": True}, "METHODS": first_values}
    rows = table(run("solvers.signs", data, "work", **sizes))
    assert all(are_finite(rows[name][1:]) for name in signs.METHODS)


def scoreboard_of(run, data, name, *flags):
    """Run one setting, and return its runs' figures, after looking at their table."""
    rows = table(run("scoreboard.__main__", data, "work", "--settings", name, *flags))
    runs = json.loads(Path("work/scoreboard.json").read_text())[name]["runs"]
    assert rows["`auto`"][3] == runs["auto"]["verdict"] in VERDICTS
    assert all(are_finite([rows[one][0], rows[one][2], *rows[one][5:]]) for one in rows.keys() & {"Plain", "`auto`"})
    return runs


@slow
@pytest.mark.parametrize(
    ("setting", "model"),
    [("base-model", "base"), ("seq2seq", "t5"), ("signs", "resnet"), ("stages", "bert"), ("labels", "bert")],
)
def test_scoreboard(run, data, models, monkeypatch, setting, model):
    monkeypatch.setattr(scoreboard_settings, "STAGES", 2)
    flags = ["--protect.starter", "{path: starter, max_rows: 10}"] * (setting == "base-model")
    runs = scoreboard_of(run, data, setting, "--model", models / model, "--runs", "auto", "together", *SHORT, *flags)
    assert runs["auto"]["rows"] > 0 and runs["auto"]["old"] is not None


@slow
@pytest.mark.parametrize(
    ("setting", "kind"),
    [("tagger", "tagger"), ("detector", "detector"), ("embeddings", "embedder"), ("speech", "whisper")],
)
def test_scoreboard_of_kinds(run, data, old_of_kind, monkeypatch, setting, kind):
    monkeypatch.setattr(kinds, "MORE_TEST_IMAGES", 1)
    monkeypatch.setattr(kinds, "spoken", lambda text: sounds("old", len(text), 1)[0])  # It would need espeak-ng.
    flags = ["--model", old_of_kind(kind), "--runs", "auto", "--processor_kwargs", "null", *SHORT]
    assert scoreboard_of(run, data, setting, *flags)["auto"]["old"] is not None


@slow
@pytest.mark.parametrize(("setting", "model"), [("chat-repair", "llama"), ("intents-repair", "bert")])
def test_scoreboard_of_a_repair_resumes_and_publishes(run, data, models, monkeypatch, tmp_path, setting, model):
    flags = ["--model", models / model, *SHORT]
    flags += ["--protect.starter", "{path: 'starter:chat,code', max_rows: 5}"] * (model == "llama")
    runs = scoreboard_of(run, data, setting, *flags)
    assert list(runs) == ["plain", "auto", "distillation"]
    assert len({one["target_before"] for one in runs.values()}) == 1 or model == "bert"  # New classes start at random.

    monkeypatch.setattr(scoreboard, "DOCS", docs := tmp_path / "docs")
    docs.mkdir()
    for page, name in ((docs / "results.md", "runs"), (tmp_path / "README.md", "headline")):
        page.write_text(f"Before\n<!-- scoreboard: {name} -->\nstale\n<!-- end -->\nAfter\n")
    earlier = {"title": "Earlier", "runs": runs}
    (docs / "scoreboard.json").write_text(json.dumps({"speech": earlier, setting: earlier}))
    assert scoreboard_of(run, data, setting, *flags, "--publish") == runs  # Its seconds would differ in a new run.
    published = json.loads((docs / "scoreboard.json").read_text())
    assert published["speech"] == earlier != published[setting] and published[setting]["runs"] == runs
    assert table((docs / "results.md").read_text())["Plain"][3] == runs["plain"]["verdict"]
    assert re.fullmatch(r"Before\n<!--.*\| Repair, .*-->\nAfter\n", text := Path("README.md").read_text(), re.S)
    assert "stale" not in text


@slow
def test_scoreboard_of_a_weak_class(run, data, small_fashion, monkeypatch):
    monkeypatch.setattr(weak_class, "STEPS", 2)
    runs = scoreboard_of(run, data, "weak-class", "--fashion", small_fashion)
    assert [len(one["seeds"]) for one in runs.values()] == [2, 2, 2]


@slow
def test_clip_signs(run, data):
    rows = table(run("retention.clip_signs", "signs", data, "work", *SHORT))
    assert rows["auto"][-1] == reports(Path("work"))[1].verdict
    assert Path("work/auto-heads/class_heads.safetensors").exists()


@slow
def test_vision_language(run, data, seeing_model):
    flags = ["--model_name_or_path", seeing_model, "--protect.chat.max_rows", 5, *SHORT]
    run("retention.vision_language", "signs", data, "work", *flags, TRAINING_ROWS=5, TEST_ROWS=2)
    assert [task.name for task in reports(Path("work"))[1].tasks] == ["pictures", "chat"]


@slow
@pytest.mark.parametrize(
    ("setting", "model", "rivals"),
    [
        ("skills", None, ["OSF"]),
        ("own-answers", None, ["no rise"]),
        ("intents", "bert", ["anchored replay", "always probes", "no anchor", "sox", "kernel LDA"]),
        ("signs-5", None, ["replay", "everything together"]),
    ],
)
def test_frontier(run, data, models, monkeypatch, setting, model, rivals):
    for name, (knobs, make) in methods.RIVALS.items():
        monkeypatch.setitem(methods.RIVALS, name, (knobs[:1], make))
    monkeypatch.setattr(RetentionConfig, "whole_answer_tokens", 0)  # A random model never stops.
    monkeypatch.setattr(kernel_lda, "FOURIER_FEATURES", 50)
    flags = ["--settings", setting, "--steps", 2, "--jobs", 1, *(["--model", models / model] if model else [])]
    sizes = {"SEEDS": (0,), "WIDER": {}, "COMPARED_ANSWERS": 1}
    rows = table(run("rivals.frontier", data, "work", *flags, "--methods", *rivals, **sizes))
    shown = {name.removeprefix("`auto`, ").strip("`"): cells for name, cells in rows.items() if name != "Method"}
    equal_time = [methods.EQUAL_TIME] if setting == "signs-5" else []
    assert shown.keys() == {"none", "auto", *rivals, *equal_time} - {"always probes"}
    assert (
        all(are_finite([cells[1], cells[3], *cells[5:]]) for cells in shown.values()) and shown["none"][-1] == "1.0x"
    )
    assert Path("work/frontier.png").exists() == bool(find_spec("matplotlib"))
    frontier.load.cache_clear()


@slow
def test_fashion(run, small_fashion):
    tried = {name: (own | {"max_steps": 1}, knob, values[:1]) for name, (own, knob, values) in fashion.METHODS.items()}
    sizes = {"PROTECTED_ROWS": (5,), "METHODS": tried}
    rows = [
        line.split(" | ")
        for line in run("solvers.fashion", small_fashion, "work", **sizes).splitlines()[-len(tried) :]
    ]
    assert [row[1] for row in rows] == list(tried) and all(are_finite(row[3:]) for row in rows)


@slow
@pytest.mark.parametrize("mode", ["random", "scaling"])
def test_speed(run, mode):
    flags = {"random": [], "scaling": ["--scaling"]}
    short = ["--device", "cpu", "--size", "tiny", "--steps", 2, "--batch_size", 2]
    sizes = {"TASK_ROWS": 5, "MANY_ROWS": 6, "MANY_TASKS": 2, "ALLOW": {"every task violated": -100.0}}
    _, _, *rows = run("cost.speed", *short, *flags[mode], **sizes).strip().splitlines()
    assert len(rows) == {"random": 8, "scaling": 3}[mode]
    assert all(are_finite(row.split(" | ")[-3:]) for row in rows)


@slow
@pytest.mark.parametrize(("setting", "model"), [("smollm2", "llama"), ("flan-t5", "t5"), ("resnet", "resnet")])
def test_cost_of_pretrained_models(run, data, models, setting, model):
    flags = ["--backbone" if setting == "resnet" else "--model_name_or_path", models / model, *SHORT, "--max_steps", 3]
    flags += ["--protect.starter.max_rows", 5] * (setting == "smollm2")
    rows = table(run("cost.pretrained", data, "work", "--setting", setting, *flags, PLAIN_INTERVAL=1))
    *parts, whole = (
        float(rows[name][0][:-1]) for name in ("set-up", "old model", "steps", "finish and verdict", "in all")
    )
    assert min(parts) > 0 and whole == pytest.approx(sum(parts), abs=0.03)


@slow
@pytest.mark.parametrize(("feature", "door"), [("train", "mixin"), ("check", "python"), ("repair", "command")])
def test_cost_through_other_doors(run, data, feature, door):
    sizes = {"STEPS": 2, "PROMPTS": 10, "SMALL": "tiny", "PLAIN_INTERVAL": 1}
    options = ["--setting", "small", "--feature", feature, "--door", door, "--new", "work/old", "--use_cpu"]
    options += ["--learning_rate", 1e-3, "--max_steps", 2, "--max_new_tokens", 4]
    assert are_finite(table(run("cost.pretrained", data, "work", *options, **sizes))["old model"])


@slow
def test_large_target(run, models):
    pytest.importorskip("trl")
    rows = table(run("cost.large_target", "--rows", 20, "--model", models / "llama"))
    assert len(rows) == 5 and all(are_finite(cells) for name, cells in rows.items() if name != "Preparation")


@slow
def test_large_files(run):
    rows = table(run("cost.large_files", "--rows", 20))
    assert all(re.fullmatch(r"[\d,]+ MiB, \d+ s", rows[name][0]) for name in ("JSONL", "CSV", "Parquet", "JSON array"))


def test_long_rows(run):
    assert "of one row's logits (0.0 GB)" in run("cost.long_rows", "--tokens", 16, VOCABULARY=100, TARGET_TOKENS=8)


@slow
def test_scoring_memory(run):
    shown = run("cost.scoring_memory", "--runs", 1, VOCABULARY=1000, FEW_ROWS=2, MANY_ROWS=4)
    assert re.match(r"4 rows against 2: \d+\.\d+x", shown)


def test_harmless_changes(run, models):
    rows = table(run("verdict.harmless", "--model", models / "llama", JUDGED_ROWS=3, STEPS=1, BATCH=2, NEW_TOKENS=3))
    assert len(rows) == 4 and all(0 <= float(cells[-1]) < 0.01 for name, cells in rows.items() if name != "Change")


@slow
def test_agreement_with_the_harness(run, data, models):
    rows = table(run("verdict.agreement", data, "--model", models / "llama"))
    assert all(rows[name][:2] == ["2", "2"] for name in smollm2.BENCHMARK_ROWS)


@slow
@pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")
def test_exports_on_llama_cpp(run, tmp_path):
    tokenizer = tiny.make_tokenizer("{{ messages[-1].content[:20] }}")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(tokenizer), eos_token_id=0, bos_token_id=2))
    model.lm_head.weight.data[:259] = 0  # It then writes whole words, and never part of a character.
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "old")
    get_peft_model(LlamaForCausalLM.from_pretrained(tmp_path / "old"), LoraConfig()).save_pretrained("adapter")
    rows = table(run("verdict.exports", "work", "adapter", "--max_new_tokens", 16, PROMPTS_A_TOPIC=4, WINDOW=16))
    verdicts_aside = [cell for cell in rows["F16"] if cell not in VERDICTS]
    assert verdicts_aside[1:] == ["0/16", "0.000", "0/16", "0.000", "0.000"] and are_finite(rows["Q4_0"][-2:])
    assert "chat template is not the old model's" in Report.load("work/served-template.json").faults[0]


@slow
def test_smollm2_comparison(run, data, models):
    flags = [
        "--model_name_or_path",
        models / "llama",
        "--protect.starter.max_rows",
        10,
        "--max_whole_answer_tokens",
        4,
    ]
    shown = run("verdict.smollm2", data, "work", *SHORT, *flags)
    assert all(are_finite(table(shown)[f"`{method}`"][:4]) for method in smollm2.METHODS)
    assert shown.count("Benchmark rows lost") == 6


@slow
def test_many_tasks(run, data, monkeypatch):
    monkeypatch.setattr(many_tasks.Lookups, "steps", 10)
    flags = ["--subjects", "lookups", "--repeats", 1]
    shown = run("verdict.many_tasks", data, "work", *flags, TASKS=2, TASK_COUNTS=(2,), TUNING_STEPS=1)
    counts = [line.split("|")[4:7] for line in shown.splitlines() if line.startswith("| lookups")]
    assert len(counts) == 2 and sum(int(cell) for row in counts for cell in row) == len(many_tasks.Lookups.rates)


def test_large_model(run):
    shown = run("cost.large_model", SIZES=large_model.SIZES | {"num_hidden_layers": 1})
    weights, *passes = map(float, re.findall(r"\| ([\d.]+) \|", shown))
    assert weights == 2.5 and min(passes) > weights  # By hand: 2 bytes each of 2 x 545M and 233M weights.


def test_live_bytes_follow_tensors_and_not_their_views():
    with large_model.LiveBytes() as live:
        first = torch.empty(10, device="meta")
        view = (first + 1)[:5]
        del first
        assert (live.now, live.peak, len(view)) == (40, 80, 5)
