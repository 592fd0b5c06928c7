"""Each command says how long it will take before it starts."""

import re

import pytest

from retention_trainer.cli import estimate, main, timing
from retention_trainer.reference.scores import Reference
from retention_trainer.run import Run, RunData

from ..test_devices import KINDS

PHASES = ["for the old model", "to train", "for the verdict"]


class Started(Exception):
    pass


@pytest.mark.parametrize(
    ("command", "phases"),
    [("train", PHASES), ("repair", PHASES), ("prepare", PHASES[:1]), ("check", PHASES[::2]), ("merge", PHASES[::2])],
)
def test_the_phases_come_before_the_old_models_work(
    make_recipe, tuned_model, monkeypatch, capsys, tmp_path, command, phases
):
    def stop(*_, **__):
        raise Started

    flags = ["--new", tuned_model(True)] * (command not in ("train", "prepare"))
    monkeypatch.setattr(Reference, "scores", stop)
    for speed in (1e15, 1e6):
        monkeypatch.setattr(timing, "_operations_per_second", lambda *_, speed=speed: speed)
        with pytest.raises(Started):
            main([command, str(make_recipe()), *flags, *["--to", str(tmp_path / str(speed))] * (command == "merge")])
    (line,) = re.findall("expect roughly.*", capsys.readouterr().err)  # The fast machine takes under a minute.
    total, *minutes = (int(number.replace(",", "")) for number in re.findall(r"\d[\d,]*", line))
    assert [name for name in PHASES if name in line] == phases and total == sum(minutes) and "lower max_" in line


def test_a_check_also_says_how_soon_it_may_stop(old_model, monkeypatch, capsys):
    monkeypatch.setattr(timing, "_operations_per_second", lambda *_: 1e6)
    assert main(["check", "--old", old_model, "--new", old_model, "--dry_run"]) == 0
    whole, first = re.search(r"roughly ([\d,]+) min.*\n.* ends within ([\d,]+) min", capsys.readouterr().out).groups()
    assert int(first.replace(",", "")) == pytest.approx(int(whole.replace(",", "")) / 5, rel=0.05)


@pytest.mark.parametrize(
    "kind", ["seq2seq", "text_classification", "image_classification", "token_classification", "embedding", "speech"]
)
def test_a_model_with_a_mask_has_an_estimate_too(kind, trained_once, make_config):
    name, teach, target, protected = KINDS[kind]()
    run = Run(trained_once(name, teach), make_config(objective=kind), RunData(target, None, {"old": protected}))
    assert min(estimate.minutes_by_phase(run, adds_adapter=False).values()) > 0
