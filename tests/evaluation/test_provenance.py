"""What a report says of its models, data and settings."""

import hashlib
import json
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from retention_trainer import ProtectedTask, Report, check
from retention_trainer.evaluation.provenance import _record
from retention_trainer.report.advice import maybe_seen

from .. import tiny

TOKEN = "hf_0123456789secret"


def sha256(*parts):
    return hashlib.sha256(Path(*parts).read_bytes()).hexdigest()


def test_a_run_names_its_models_data_and_settings_in_every_form(make_trainer, old_model, tmp_path):
    rows, run = tiny.unseen_rows("first", 70), tmp_path / "run"
    for name, part in (("old.jsonl", rows[:50]), ("test.jsonl", rows[50:])):
        tiny.write_jsonl(tmp_path / name, part)
    protected = {
        "cut": tiny.unseen_rows("last", 50),
        "tested": ProtectedTask(str(tmp_path / "old.jsonl"), eval=str(tmp_path / "test.jsonl"), allow=0.25),
        "own": ProtectedTask(tiny.unseen_rows("middle", 10), answers="model"),
    }
    arguments = {"protected_datasets": protected, "peft_config": LoraConfig(r=2)}
    kwargs = {"token": TOKEN, "offload_folder": "offloaded"}
    trainer = make_trainer(
        trainer=arguments, max_steps=1, compared_answers=1, hub_token=TOKEN, model_init_kwargs=kwargs
    )
    trainer.train()
    trainer.save_model()
    report = trainer.check()
    found = Report.load(run / "retention.json").provenance
    assert found == report.provenance and replace(report, provenance=None) == report

    old, new = sha256(old_model, "model.safetensors"), sha256(run, "adapter_model.safetensors")
    assert (found.old.name, found.old.files["model.safetensors"]) == (old_model, old)
    assert (found.new.name, found.new.files["adapter_model.safetensors"]) == (str(run), new)
    assert found.new.base == found.old
    assert [(one.name, one.source, one.rows) for one in found.data[:4]] == [
        ("target", [], {"training": 256}),
        ("cut", [], {"replay": 30, "validation": 10, "held_out": 10}),
        ("tested", [str(tmp_path / "old.jsonl")], {"replay": 40, "validation": 10}),
        ("tested", [str(tmp_path / "test.jsonl")], {"held_out": 20}),
    ]
    assert maybe_seen(report) == ["cut"]
    settings = {"learning_rate": 3e-3, "max_steps": 1, "method": "auto", "protect.tested.allow": 0.25}
    assert settings.items() <= found.settings.items() and torch.__version__.startswith(found.versions["torch"])
    assert abs((datetime.now(UTC) - datetime.fromisoformat(found.date)).total_seconds()) < 600

    card, page = ((run / name).read_text() for name in ("README.md", "retention.html"))
    card = card[card.index("## Retention") :]
    for text in (str(report), card, page, (run / "retention.json").read_text()):
        assert all(part in text for part in (old[:16], new[:16], found.data[2].hash[:16], found.date[:10]))
        assert TOKEN not in text
    assert "old.jsonl" in card and "offloaded" in page
    assert not [part for part in (tmp_path.name[:12], str(Path(old_model).parent), "offloaded") if part in card]


def test_the_hash_of_rows_ignores_their_order_and_format_and_nothing_else(old_model, make_config, tmp_path):
    rows = tiny.unseen_rows("first", 10)
    (tmp_path / "rows.json").write_text(json.dumps(rows[::-1]))
    edited = [*rows[:-1], rows[-1] | {"completion": "owl owl"}]
    protected = {"a": rows, "b": str(tmp_path / "rows.json"), "c": edited}
    found = check(old_model, old_model, protected_datasets=protected, args=make_config(compared_answers=1)).provenance
    first, same, other = (one.hash for one in found.data)
    assert first == same != other
    assert found.old == found.new and "learning_rate" not in found.settings


def test_a_model_that_was_given_in_memory_is_not_known_by_its_files(make_trainer, old_model, tokenizer):
    arguments = {"model": AutoModelForCausalLM.from_pretrained(old_model), "processing_class": tokenizer}
    arguments["protected_datasets"] = {"first": tiny.unseen_rows("first", 10)}
    found = make_trainer(trainer=arguments, compared_answers=1).check().provenance
    assert (found.old.name, found.old.files, len(found.old.fingerprint)) == (old_model, {}, 32)
    assert found.new.name == "the trainer's model" and "model.safetensors" in found.new.files


@pytest.mark.parametrize("url", ["https://me:secret@example.com/a.jsonl", "https://example.com/a.jsonl?sig=secret"])
def test_a_url_loses_its_credentials(url):
    assert _record("a", url, {}, []).source == ["https://example.com/a.jsonl"]
