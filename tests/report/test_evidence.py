"""The first line, the target's classes, the advice and the record, on made-up reports."""

import re

import pytest

from retention_trainer.report import html
from retention_trainer.report.card import add_to_model_card
from retention_trainer.report.learning import shortfall
from retention_trainer.report.results import (
    ClassResult,
    DataRecord,
    Flips,
    MetricResult,
    ModelRecord,
    Provenance,
    TargetResult,
)
from retention_trainer.report.summary import headline, points
from retention_trainer.run_warnings import SEE_THE_REPORT

from . import reports
from .reports import report, task


@pytest.fixture
def forms(tmp_path):
    """Return a report's text in the terminal, on the page and in the card."""

    def forms(result):
        add_to_model_card(tmp_path / "README.md", result)
        page = re.sub(r"<[^>]*>", " ", html.render(result).partition("</h1>")[2]).replace("&#39;", "'")
        card = re.sub(r"[\\*]", "", (tmp_path / "README.md").read_text().partition("## Retention")[2])
        return [" ".join(text.split()) for text in (str(result), page, card)]

    return forms


def flipping(name, change=0.0, lower=0.0, upper=None, flipped=0, **fields):
    return task(name, change, flips=Flips(rows=120, flipped=flipped, lower=lower, upper=upper), **fields)


def classes(*scores):
    found = [ClassResult(f"c{number}", 20, "accuracy", 0.0, score) for number, score in enumerate(scores)]
    return TargetResult(9.0, 3.0, 80, True, MetricResult("accuracy", 0.0, sum(scores) / len(scores), 80), found)


def test_the_first_line_has_the_worst_bound_rounded_outwards():
    members = [flipping("a", upper=0.4, pool="all"), flipping("b", upper=0.011)]
    kept = report(members, "kept", pooled=[flipping("all", upper=0.02212)])
    assert (
        headline(kept)
        == "The new model kept everything that was judged: at most 2.3% of answers changed, near ties aside."
    )
    unsure = report([flipping("a", 0.05, upper=0.07)], "unsure")
    assert headline(unsure).endswith(": up to 7% of answers may have changed.")
    assert headline(report([flipping("a", 0.5, lower=0.1289)])).endswith(": at least 12.8% of answers changed in a.")
    assert "%" not in headline(report([flipping("a", upper=0.01), task("has no flips")], "kept"))


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (classes(0.0, 0.05, 0.9, 1.0), "in 2 of its target's 4 classes: c0, c1."),
        (classes(0.0, 0.1), "of its target."),
        (classes(0.0, 0.15), "of its target."),
        (classes(0.3, 0.9), None),
        (TargetResult(6.78, 6.61, 80, False), "of its target."),
        (TargetResult(6.78, 6.0, 80, False), None),
        (TargetResult(2.0, 1.0, 80, True, MetricResult("exact_match", 0.0, 0.0, 32)), None),
        (TargetResult(0.1, 0.1, 80, True, MetricResult("accuracy", 0.98, 0.98, 80)), None),
        (TargetResult(1.0, 1.0, 80, True, MetricResult("wer", 0.95, 0.95, 80, greater_is_better=False)), "target."),
        (TargetResult(None, None, 0, False), None),
    ],
)
def test_what_counts_as_next_to_nothing(target, expected):
    assert shortfall(target).endswith(expected) if expected else shortfall(target) is None


def test_a_class_that_was_not_learnt_comes_first_in_every_form(forms):
    result = report([task("a")], "kept")
    result.target = classes(0.0, 0.0, 0.875, 1.0)
    for text in forms(result):
        assert text.startswith("The new model learnt next to nothing in 2 of")
        assert "c2 0.000 0.875 20" in text.replace("| ", "") and not re.search(r"To do:? Nothing", text)
    assert '<section id="verdict" class="unsure">' in html.render(result)


@pytest.mark.parametrize(
    ("target", "flipped", "expected"),
    [(classes(0.9, 1.0), 3, "a third"), (classes(0.0, 0.0), 3, "ten times"), (classes(0.0, 0.5), 100, "a tenth")],
)
def test_one_line_says_which_way_to_move_the_rate(target, flipped, expected):
    result = report([flipping("a", 0.5, flipped=flipped, estimates=[0.5], advice=[f"At the cap. {SEE_THE_REPORT}"])])
    result.target = target
    (line,) = points(result)["To do"]
    assert expected in line


def test_advice_stands_once(forms):
    tasks = [task(name, 0.05, advice=["add rows.", "it fell. To see, add rows, or accept."]) for name in "ab"]
    result = report([*tasks, task("c", advice=["mend it."])], "unsure", warnings=["c: mend it."])
    terminal, page, card = forms(result)
    assert [text.count("add rows") for text in (terminal, page, card)] == [1, 1, 1]
    assert [text.count("mend it") for text in (terminal, page)] == [1, 1]


def described(result, **data):
    source = DataRecord("old", ["C:\\Users\\ann\\old.jsonl"], True, {"replay": 3}, "ab" * 32, **data)
    old, new = ModelRecord("org/model"), ModelRecord("/home/ann b/run/checkpoint-3", True)
    settings = {"metric": "ann/score.py:f", "chat_template_kwargs.system": "You are ann.", "seed": 7}
    result.provenance = Provenance(old=old, new=new, data=[source], settings=settings, versions={}, date="2026")
    return result


def test_the_card_has_no_local_path(forms):
    loaded = ["/home/ann b/run has no final model.", "Its base, D:\\ann\\base, is gone.", "~/ann/old stood in."]
    terminal, _, card = forms(described(report([task("old/a")], "kept", loaded=loaded)))
    assert "/home/ann b/run" in terminal and not re.search(r"\bann\b|home|Users", card)
    assert all(part in card for part in ("org/model", "checkpoint-3", "old.jsonl", "old/a", "seed=7", "base, is gone"))


@pytest.mark.parametrize("may_be_seen", [True, False])
def test_rows_that_the_old_model_may_have_seen_call_for_a_test_file(forms, may_be_seen):
    for text in forms(described(report([task("old")], "kept"), may_be_seen=may_be_seen)):
        assert ("by heart" in text) == ("--protect.old.eval" in text) == may_be_seen


def test_a_report_in_python():
    result = reports.language()
    assert repr(result) == "<Report forgot: 1 forgot, 1 unsure, 2 kept>"
    assert result.task("chat") is result.tasks[0]
    with pytest.raises(KeyError, match='Did you mean "maths"'):
        result.task("math")
    frame = result.to_pandas()
    assert list(frame.index) == [one.name for one in result.tasks] and "estimates" not in frame
    assert list(frame.loc["maths", ["verdict", "metric.before", "checks.stops.after"]]) == ["forgot", 0.8, 49]
    assert list(reports.classes(3).to_pandas()["is_pool"]) == [True, False, False, False]
    assert report([], "kept").to_pandas().empty
