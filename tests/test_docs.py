"""The manual: its guides' commands on tiny models, its links and its length."""

import re
import shlex
import shutil
from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import pytest
import yaml
from transformers import AutoModelForCausalLM

from retention_trainer import Report
from retention_trainer.cli import main
from retention_trainer.integrations.axolotl_settings import mixin_arguments

from . import tiny
from . import tiny_classifiers as classifiers
from .served.servers import TEMPLATE, transformers_serve

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
#: Added to each command, and to each trainer.
QUICK = {"max_new_tokens": 2, "max_whole_answer_tokens": 0, "compared_answers": 2, "reference_cache_dir": "cache"}
FLAGS = [
    word
    for key, value in (QUICK | {"max_steps": 2, "max_checked_rows": 12}).items()
    for word in (f"--{key}", str(value))
]


def with_template(folder, name):
    tiny.make_tokenizer(TEMPLATE).save_pretrained(shutil.copytree(folder, name))
    return name


@pytest.fixture
def users_files(tmp_path, monkeypatch, old_model, tuned_model, old_classifier):
    """Lay out the files that the guides speak of, and return the tiny model that stands for each pretrained one."""
    monkeypatch.chdir(tmp_path)
    new = tiny.skill_rows("new")
    for suffix, rows in (("", new[:16]), ("_test", new[16:24])):
        tiny.write_jsonl(tmp_path / f"support{suffix}.jsonl", rows)
        tiny.write_jsonl(tmp_path / f"corpus{suffix}.jsonl", [{"text": "".join(row.values())} for row in rows])
        for age, classes in (("old", classifiers.OLD_CLASSES), ("new", classifiers.NEW_CLASSES)):
            table = pd.DataFrame(classifiers.rows("bert", classes, 200 if suffix else 100, 10))
            table.to_csv(f"{age}{suffix}.csv", index=False)
    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in tiny.unseen_rows("first", 20)])
    shutil.copytree(old_classifier("bert"), "old-model")
    with_template(tuned_model(False), "tuned")
    return {
        "HuggingFaceTB/SmolLM2-135M-Instruct": with_template(old_model, "chat"),
        "distilbert/distilgpt2": old_model,
    }


def follow(guide, models):
    """Run a guide's blocks in order, and return the names that its Python leaves."""
    text, names, urls = (ROOT / "docs" / "guides" / guide).read_text(), {}, {}
    for name, stand_in in models.items():
        text = text.replace(name, stand_in)
    with ExitStack() as stack:
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
            if language == "python":
                block = block.replace("SFTConfig(", "partial(SFTConfig, max_steps=2)(")
                block = block.replace("    protected_datasets=", f"    retention_kwargs={QUICK}, protected_datasets=")
                exec(f"from functools import partial\n{block}", names)
            elif language == "yaml" and block.startswith("# "):
                Path(block.split()[1]).write_text(block)
            elif language == "yaml":
                names["axolotl"] = mixin_arguments(yaml.safe_load(block))
            for program, *words in (
                shlex.split(line, comments=True) for line in block.splitlines() if language == "bash"
            ):
                if program == "transformers":
                    urls[f"http://127.0.0.1:{words[3]}/v1"] = stack.enter_context(transformers_serve(words[1]))
                else:
                    assert program == "retention-trainer"
                    assert main([urls.get(word, word) for word in words] + FLAGS) in (0, 3, 4), words
    return names


@pytest.mark.slow
@pytest.mark.parametrize(
    ("guide", "folder"),
    [
        ("chat.md", "runs/support-merged"),
        ("classifier.md", "runs/classes"),
        ("pretraining.md", "runs/corpus"),
        ("check-and-repair.md", "fixed"),
        ("trl.md", "runs/sft"),
    ],
)
def test_a_guide_leads_to_a_judged_model(users_files, guide, folder):
    names = follow(guide, users_files)
    assert (report := Report.load(Path(folder, "retention.json"))).tasks
    assert not any("pad_token_id" in line for line in report.differences)
    if guide == "classifier.md":
        assert set(names["classify"].model.config.label2id) == {*classifiers.OLD_CLASSES, *classifiers.NEW_CLASSES}
    else:
        AutoModelForCausalLM.from_pretrained(folder)
    assert len(list(ROOT.glob("docs/guides/*.md"))) == 5


def test_every_link_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)$", page.read_text(), re.M)
        return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *ROOT.glob("recipes/*/README.md")]:
        for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text()):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, link))
    assert broken == []


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in PAGES) <= 22_000
