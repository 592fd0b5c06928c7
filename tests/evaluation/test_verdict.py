import numpy as np
import pytest

from retention_trainer import InputError, Report
from retention_trainer.evaluation.bounds import Sample
from retention_trainer.evaluation.criteria.base import Evidence
from retention_trainer.evaluation.criteria.collapse import collapse
from retention_trainer.evaluation.verdict import judge_task, judge_tasks, run_verdict
from retention_trainer.report.results import AnswerPair, TargetResult
from retention_trainer.tasks.task import Task

TARGET = TargetResult(2.0, 1.0, 10, True)
# Each has mean 0.
NOISE = {
    "normal": lambda random, n: random.normal(size=n),
    "exponential": lambda random, n: random.exponential(size=n) - 1,
    "log-normal": lambda random, n: random.lognormal(size=n) - np.exp(0.5),
    "heavy tails": lambda random, n: random.standard_t(3, size=n),
    "improving tail": lambda random, n: 1 - random.exponential(size=n),
}


def evidence(changes, name="task", collapsed=0, groups=None, **settings):
    groups = range(len(changes)) if groups is None else groups
    measured = {
        "loss": [(group, (1.0, 1.0 + change, 0.0)) for group, change in zip(groups, changes, strict=True)],
        "collapse": [AnswerPair("p", "old", "new", "echo" if i < collapsed else None) for i in range(40)],
    }
    return Evidence(Task(name, **settings), len(changes), measured)


def judge(tasks, target=TARGET, warnings=()):
    results, pooled = judge_tasks(tasks)
    return Report(run_verdict(results + pooled), target, results, pooled, list(warnings))


def test_bounds_by_hand():
    sample = Sample.of(np.array([0.0, 0.1, 0.2, 0.3]))
    # se = 0.0645497 and t = 2.353363, so (2 t^2 + 1) / (6 sqrt(4)) = 1.006386; the skewness floors are 6 and 3.
    assert sample.upper() == pytest.approx(0.15 + 0.0645497 * (2.353363 + 6 * 1.006386), abs=1e-6)
    assert sample.lower() == pytest.approx(0.15 - 0.0645497 * (2.353363 + 3 * 1.006386), abs=1e-6)


@pytest.mark.parametrize("rows", [30, 100])
@pytest.mark.parametrize("noise", NOISE)
def test_a_task_just_past_the_tolerance_is_seldom_called_kept(noise, rows):
    random = np.random.default_rng(0)
    kept = [Sample.of(0.05 + 0.1 * NOISE[noise](random, rows)).upper() <= 0.05 for _ in range(2000)]
    assert np.mean(kept) <= 0.065  # 5%, and three standard errors of this simulation


@pytest.mark.parametrize("noise", NOISE)
def test_a_run_of_eight_tasks_at_the_tolerance_is_seldom_called_forgot(noise):
    random = np.random.default_rng(0)
    runs = ([evidence(0.05 + 0.1 * NOISE[noise](random, 30), str(k)) for k in range(8)] for _ in range(100))
    assert np.mean([judge(tasks, TARGET, []).verdict == "forgot" for tasks in runs]) <= 0.11  # 5%, as above


@pytest.mark.parametrize(("mean", "verdict"), [(0.0, "kept"), (0.12, "forgot")])
def test_clear_cases_are_settled(mean, verdict):
    random = np.random.default_rng(0)
    results = [judge_task(evidence(random.normal(mean, 0.1, 100))) for _ in range(100)]
    assert np.mean([result.verdict == verdict for result in results]) >= 0.95


@pytest.mark.parametrize("mean", [0.03, 0.07])
def test_the_suggested_rows_settle_an_unsure_task(mean):
    result = judge_task(evidence(mean + np.resize([-0.1, 0.1], 30)))
    assert result.verdict == "unsure"
    enough, fewer = (int(result.rows_needed * share) // 2 * 2 for share in (1.02, 0.85))
    assert judge_task(evidence(mean + np.resize([-0.1, 0.1], enough))).verdict != "unsure"
    assert judge_task(evidence(mean + np.resize([-0.1, 0.1], fewer))).verdict == "unsure"


def test_nobody_is_asked_for_hundreds_of_thousands_of_rows():
    result = judge_task(evidence(0.0497 + np.resize([-0.1, 0.1], 30)))  # (1.645 * 0.1 / 0.0003) ** 2 is 300,000.
    assert (result.verdict, result.rows_needed) == ("unsure", None) and "raise tolerance" in result.advice[0]


@pytest.mark.parametrize(
    ("task", "verdict"),
    [
        (evidence([0.0] * 30), "kept"),
        (evidence([0.0] * 29), "unsure"),
        (evidence([]), "unsure"),
        (evidence([0.0] * 60, groups=[i % 3 for i in range(60)]), "unsure"),
        (evidence([1.0] * 10), "forgot"),
        (evidence([1.0] * 9), "unsure"),
        (evidence([0.2] * 30, allow=0.2), "kept"),
        (evidence([0.0] * 30, allow=-0.1), "forgot"),
        (evidence([0.0] * 50 + [np.nan]), "forgot"),
        (evidence([0.0] * 50 + [np.inf]), "forgot"),
        (evidence([0.0] * 30, collapsed=5), "kept"),
        (evidence([0.0] * 30, collapsed=8), "forgot"),
    ],
)
def test_verdicts_survive_the_json(task, verdict, tmp_path):
    report = judge([evidence([0.0] * 30, "sound"), task], TARGET, ["a warning"])
    assert (report.verdict, report.tasks[1].verdict) == (verdict, verdict)
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report
    assert str(report).endswith(f"Verdict: {verdict}")


def test_a_pool_is_kept_on_rows_too_few_for_its_members_unless_one_forgot():
    members = [evidence([-0.1] * 12, str(k), groups=range(12 * k, 12 * k + 12), pool="group") for k in range(30)]
    report = judge(members, TARGET, [])
    assert (report.verdict, report.tasks[0].verdict, report.pooled[0].rows) == ("kept", "unsure", 360)
    assert "weaker claim" in str(report)
    assert judge([*members, evidence([0.5] * 12, "lost", pool="group")], TARGET, []).verdict == "forgot"


def test_a_newer_report_is_refused(tmp_path):
    (tmp_path / "report.json").write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="format is 2"):
        Report.load(tmp_path / "report.json")


def test_names_stay_text_in_the_terminal():
    text = str(judge([evidence([0.0] * 30, "[red]:smile:\x1b[2J")], TARGET, []))
    assert "[red]:smile:" in text
    assert "\x1b" not in text


PROMPT = "Answer in a few words.\nwhen did the war end"
OLD = "It came to an end in the autumn of 1918."


@pytest.mark.parametrize(
    ("new", "sound", "expected"),
    [
        ("When did the war end?", [OLD], "echo"),
        ("When did the war end? It was over in November of 1918.", [OLD], None),
        ("When did the war end?", [OLD, "when did the war end"], None),
        ("When did the war end?", ["When did the war end? In 1918."], "echo"),
        ("The war did end in 1918.", ["When did the war end? In 1918."], None),
        ("1918", [OLD], "short"),
        ("1918", [OLD, "In 1918."], None),
        ("", ["1918"], "short"),
        ("It ended in 1918.", [OLD], None),
    ],
)
def test_collapse(new, sound, expected):
    assert collapse(PROMPT, new, sound) == expected


@pytest.mark.parametrize(
    ("new", "expected"),
    [("Warm air slowly passes over a mass of cold air.", "echo"), ("(A) Snow will fall.", None), ("B", None)],
)
def test_an_echo_is_found_where_sound_answers_copy_an_option(new, expected):
    prompt = "Warm air slowly passes over a mass of cold air. What follows?\n(A) Snow will fall. (B) Rain will fall."
    assert collapse(prompt, new, ["(B) Rain will fall."]) == expected


def test_another_option_is_no_echo():
    assert collapse("What is left?\n(C) a crater (D) a sinkhole", "(C) a crater", ["(C) a sinkhole"]) is None


def test_a_prompt_of_one_word_can_be_echoed():
    assert collapse("Why?", "why", ["Because."]) == "echo"
