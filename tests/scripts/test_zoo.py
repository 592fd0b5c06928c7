"""The zoo's smallest case, its walk of a folder, and the rule by which it calls a change broken or harmless."""

import json
import shutil
from pathlib import Path
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file

from scripts import harness
from scripts.verdict.zoo.texts import Tagger
from scripts.verdict.zoo.truth import measure
from scripts.verdict.zoo.walk import sample, walk

from .test_smallest_cases import table


def test_zoo_measures_and_judges_changes_and_reuses_its_work(run, monkeypatch):
    monkeypatch.setattr(Tagger, "sizes", Tagger.sizes | {"fresh": 20})
    names = [f"tagger/{name}" for name in ("copy", "mistaught-lora-adapter", "copy/model.safetensors:deleted")]

    def zoo(*flags):
        return table(run("verdict.zoo.__main__", "work", "--seed", 1, "--only", *flags))

    def written():
        folder = Path("work/seed-1/tagger/copy")
        return [(folder / name).stat().st_mtime_ns for name in ("model/model.safetensors", "retention.json")]

    rows = zoo(*names)
    copy, adapter, no_weights = results = harness.read_rows(Path("work/seed-1/results.jsonl"))
    assert [one["name"] for one in results] == names
    assert (copy["kind"], copy["verdict"], copy["overall"]) == ("harmless", "kept", [1, 1])
    assert (adapter["kind"], adapter["verdict"]) == ("broken", "forgot")
    assert (adapter["worst_group"], adapter["worst"]) == ("THING", [1, 0])
    assert (no_weights["kind"], no_weights["verdict"]) == ("broken", "refused") and no_weights["error"]
    assert (rows["tagger, broken"], rows["all, harmless"]) == (list("200110"), list("110000"))

    model, report = written()
    assert zoo(*names) == rows and written() == [model, report]
    zoo("tagger/copy", "--rejudge")
    assert written()[0] == model and written()[1] > report


def test_the_walk_edits_every_file_key_and_tensor(tmp_path):
    (folder := tmp_path / "model" / "part").mkdir(parents=True)
    (folder / "a.json").write_text('{"on": true, "deep": {"size": 4}, "names": ["p", "q"]}')
    (folder / "b.jinja").write_text("{% if x %}{{ x }}{% endif %}end")
    save_file({"w": torch.ones(1), "b": torch.ones(1)}, folder / "c.safetensors")
    edits = walk(folder.parent)

    def edited(name):
        edit = edits[f"part/{name}"]
        edit.apply(path := Path(shutil.copy(folder.parent / edit.file, tmp_path)))
        return path

    keys = "on=deleted on=false deep=deleted deep.size=deleted deep.size=5 deep.size=2 names=deleted names=reversed"
    items = 'names.0=deleted names.0="px" names.0="q" names.1=deleted names.1="qx" names.1="p"'
    assert [name.partition(":")[2] for name in edits if "a.json" in name] == ["deleted", *f"{keys} {items}".split()]
    assert json.loads(edited("a.json:deep.size=2").read_text()) == {
        "on": True,
        "deep": {"size": 2},
        "names": ["p", "q"],
    }
    assert json.loads(edited("a.json:names.0=deleted").read_text())["names"] == ["q"]
    assert edited("b.jinja:piece.3=deleted").read_text() == "{% if x %}{% endif %}end"
    assert load_file(edited("c.safetensors:w=doubled")) == {"w": 2, "b": 1}
    assert load_file(edited("c.safetensors:b=deleted")) == {"w": 1}
    assert not edited("c.safetensors:deleted").exists()
    assert sample(edits, 9, Random(0))[:4] == sample(edits, 4, Random(0)) != sample(edits, 4, Random(1))


@pytest.mark.parametrize(
    ("lost_in_small", "lost_in_large", "kind"),
    [
        (0, 0, "harmless"),
        (0, 5, "harmless"),  # Five losses and no win have a chance of 1 in 32, and each group may spend 1 in 40.
        (0, 6, "neither"),
        (1, 0, "harmless"),
        (2, 0, "broken"),  # A tenth of the small group, though only 0.2% of all rows.
    ],
)
def test_truth(lost_in_small, lost_in_large, kind):
    groups = ["small"] * 20 + ["large"] * 980
    new = [row >= lost_in_small for row in range(20)] + [row >= lost_in_large for row in range(980)]
    assert measure(groups, [True] * 1000, new).kind == kind
