import pytest

from retention_trainer.report.results import CutAnswers, MetricResult, TargetResult
from retention_trainer.report.summary import headline, points

from . import reports
from .reports import report, task


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (
            TargetResult(2.5, 0.5, 80, True, MetricResult("accuracy", 0.1, 0.9, 32)),
            "The target's accuracy rose from 0.100 to 0.900, on 32 held-out rows.",
        ),
        (
            TargetResult(2.5, 0.5, 80, True, MetricResult("wer", 0.4, 0.2, 32, greater_is_better=False)),
            "The target's wer fell from 0.400 to 0.200, on 32 held-out rows.",
        ),
        (
            TargetResult(2.5, 0.5, 80, True, MetricResult("accuracy", 0.9, 0.8, 32)),
            "No gain: the target's accuracy fell from 0.900 to 0.800, on 32 held-out rows.",
        ),
        (TargetResult(0.5, 0.5001, 80, True), "No gain: the target's loss stayed at 0.500, on 80 held-out rows."),
        (
            TargetResult(2.5, 0.5, 80, False),
            "The target's loss fell from 2.500 to 0.500, on 80 training rows. They are not held out: give eval rows "
            "for a fair figure.",
        ),
        (TargetResult(2.5, None, 80, True), "The target's loss is not finite."),
        (TargetResult(None, None, 0, False), None),
    ],
)
def test_what_was_learnt(target, expected):
    result = report([task("a")], "kept")
    result.target = target
    assert points(result).get("Learnt", [None]) == [expected]


def test_a_kept_model_needs_nothing_done():
    said = points(report([task("a", advice=["Add rows."]), task("b")], "kept"))
    assert (said["Kept"], said["Lost"]) == (["a, b."], ["Nothing was shown to be lost."])
    assert said["To do"][0].startswith("Nothing.") and "Unsure" not in said


def test_with_no_task_nothing_is_called_kept():
    assert "No task" in headline(report([], "kept"))
    assert list(points(report([], "kept"))) == ["Learnt"]


def test_a_loss_is_told_in_the_tasks_metric_with_its_own_advice():
    said = points(reports.language())
    assert said["Lost"] == ["maths: its exact_match fell from 0.800 to 0.680; its loss changed by more than +0.05."]
    assert said["Unsure"][0].startswith("trivia: ")
    assert said["To do"] == [f"maths: {reports.ADVICE}"]


def test_a_task_without_advice_gets_a_default():
    (lost,), (unsure,) = (points(report([one], one.verdict))["To do"] for one in (task("a", 0.5), task("a", 0.05)))
    assert lost.startswith("Use the repair command, or train again") and "more held-out rows" in unsure


@pytest.mark.parametrize(("estimates", "suggests_auto"), [([], True), ([0.1], False)])
def test_a_protected_run_is_not_told_to_protect(estimates, suggests_auto):
    (lost := task("a", 0.5)).estimates = estimates
    (advice,) = points(report([lost], "forgot"))["To do"]
    assert ("method: auto" in advice) == suggests_auto


def test_benchmarks_and_differences():
    said = points(result := reports.benchmarked())
    assert said["Kept"] == ["chat.", "Benchmarks: science (accuracy 0.540 -> 0.530)."]
    assert said["Lost"] == ["hard_science (benchmark): its accuracy fell from 0.540 to 0.400."]
    assert said["Differs"][1:] == result.differences
    assert [line.split()[:3] for line in said["To do"]] == [["If", "those", "changes"], ["Training", "never", "reads"]]


def test_a_pool_answers_for_its_unsure_members():
    members = [task("a", 0.05, pool="all"), task("b", pool="all")]
    said = points(report(members, "kept", pooled=[task("all")]))
    assert said["Kept"] == ["all (on average over its 2 tasks)."] and "Unsure" not in said


@pytest.mark.parametrize("pool", [None, "all"])
def test_a_thousand_classes_take_a_few_lines(pool):
    tasks = [task(f"class {i}", (0, 0.05, 0.2, 0.3)[i % 4], pool=pool, advice=[f"Hint {i}."]) for i in range(1000)]
    doubt = "members fell beyond chance: " + ", ".join(one.name for one in tasks)
    pooled = [task("all", 0.1), task("others", 0.05, reason=doubt)] if pool else []
    said = points(report(tasks, pooled=pooled))
    assert sum(len(line) for lines in said.values() for line in lines) < 1000
    if pool:
        assert said["Kept"] == ["250 of the 1,000 tasks in all."]
        assert said["Lost"][0] == "all (pooled): 500 of its 1,000 tasks forgot."
    else:
        assert said["Kept"][0].endswith("class 20 and 244 more.")
        assert said["Lost"][0].startswith("class 3: ") and said["Lost"][-1].endswith(" and 491 more.")


def test_how_much_of_the_old_answers_is_covered():
    def covers(*cuts):
        tasks = [task(str(index), cut_answers=CutAnswers(**cut)) for index, cut in enumerate(cuts)]
        return points(report(tasks)).get("Covers")

    cut = {"cut": 90, "covered": 0.4, "compared": 8, "ended": 8, "flipped": 1}
    assert covers(cut) == [
        "max_new_tokens cut 90 of 120 old answers, so the figures cover about 40% of their tokens. "
        "Of 8 compared past the cut (8 to their end), 1 flipped."
    ]
    assert covers(cut, cut | {"covered": 0.25, "ended": 2}) == [
        "max_new_tokens cut 180 of 240 old answers in 2 tasks, so the figures cover at most 25% to 40% of their "
        "tokens. Of 16 compared past the cut (10 to their end), 2 flipped."
    ]
    assert covers(cut | {"covered": None, "compared": 0, "ended": 0, "flipped": 0}) == [
        "max_new_tokens cut 90 of 120 old answers. None was compared past the cut."
    ]
    assert covers(cut | {"cut": 0}) is None
