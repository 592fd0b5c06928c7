"""Flips, the distance moved, and falls beyond chance."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

from retention_trainer import ProtectedTask, Report, RetentionTrainer
from retention_trainer.evaluation.criteria.base import Evidence
from retention_trainer.evaluation.criteria.falls import Fall
from retention_trainer.evaluation.criteria.flips import FlipCount, FlippedRows, RowFlip
from retention_trainer.evaluation.metrics import Metric, Prediction
from retention_trainer.evaluation.outputs import HeldOutOutputs
from retention_trainer.evaluation.verdict import judge_task, judge_tasks
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.objectives.rows import Output, ScoredRow
from retention_trainer.tasks.task import Task

from .. import tiny, tiny_classifiers

ROWS = tiny.unseen_rows("last", 70)
PROMPTS = [{"prompt": row["prompt"]} for row in ROWS]


def evidence(rows, sure=0, lost=0, won=0, name="task", first=0, **settings):
    """A task whose loss holds. Its first `sure` rows flip, its first `lost` go wrong, and its last `won` go right."""
    numbers = range(first, first + rows)
    measured = {
        "loss": [(number, (1.0, 1.0, 0.0)) for number in numbers],
        "flips": [RowFlip(n, None, i < sure, i < lost, i >= rows - won) for i, n in enumerate(numbers)],
        "metric": [Prediction(n, 0, int(i >= rows - won), int(i < lost)) for i, n in enumerate(numbers)],
    }
    return Evidence(Task(name, metric="accuracy", **settings), rows, measured, Metric("accuracy", [0, 1]))


@pytest.mark.parametrize(("lost", "won"), [(5, 0), (4, 0), (13, 3), (6, 3), (14, 13), (30, 17), (30, 18)])
def test_a_fall_is_beyond_chance_just_when_mcnemars_test_says_so(lost, won):
    fall = Fall.of(np.array([1] * lost + [-1] * won + [0] * 200))
    assert (fall.lower() > 0) == (stats.binomtest(lost, lost + won, alternative="greater").pvalue < 0.05)


@pytest.mark.parametrize(
    ("task", "verdict"),
    [
        (evidence(58), "unsure"),
        (evidence(59), "kept"),
        (evidence(32, flip_tolerance=0.05), "kept"),
        (evidence(30, sure=1), "unsure"),
        (evidence(30, sure=2), "forgot"),
        (evidence(300, sure=3), "kept"),
        (evidence(300, sure=4), "unsure"),
        (evidence(300, sure=12), "forgot"),
        (evidence(300, sure=12, flip_tolerance=0.05), "kept"),
        (evidence(300, lost=20, won=17), "kept"),
        (evidence(300, lost=20), "forgot"),
        (evidence(300, lost=20, sure=20, metric_tolerance=0.15), "kept"),
        (evidence(3000, lost=10), "unsure"),
        (evidence(60, lost=4), "unsure"),
    ],
)
def test_verdicts_and_every_unsure_one_has_a_next_step(task, verdict):
    result = judge_task(task)
    assert result.verdict == verdict
    assert verdict != "unsure" or "held-out rows" in result.advice[0]


@pytest.mark.parametrize(("rows", "lost", "won"), [(90, 30, 60), (300, 40, 35), (300, 23, 23), (300, 22, 22)])
def test_rows_that_are_won_do_not_hide_many_that_were_lost_at_near_ties(rows, lost, won):
    is_over = stats.binomtest(lost, rows, 0.05, alternative="greater").pvalue < 0.05
    result = judge_task(evidence(rows, lost=lost, won=won))
    assert result.verdict == ("unsure" if is_over else "kept")
    assert not is_over or "read the flipped rows" in result.advice[0]


def flips_alone(flipped, groups=None, **settings):
    """A task with a loss that holds, whose rows flip where `flipped` is true."""
    groups = range(len(flipped)) if groups is None else groups
    measured = {
        "loss": [(group, (1.0, 1.0, 0.0)) for group in groups],
        "flips": [RowFlip(group, None, bool(one)) for group, one in zip(groups, flipped, strict=True)],
    }
    return Evidence(Task(**{"name": "task"} | settings), len(flipped), measured)


@pytest.mark.parametrize("limit", [0, 0.01, 0.05, 0.2])
def test_a_true_share_four_points_over_the_limit_is_kept_at_most_one_time_in_twenty(limit):
    for rows in [*range(1, 130), 200, 300, 1000]:
        counts = range(min(int(limit * rows) + 3, rows + 1))
        kept = [count for count in counts if FlipCount(rows, count, count).verdict(limit, 0.05) == "kept"]
        assert all(count / rows <= limit for count in kept)
        assert stats.binom.pmf(kept, rows, limit + 0.04).sum() <= 0.05
        assert (0 in kept) == (stats.binom.pmf(0, rows, limit + 0.04) <= 0.05)


@pytest.mark.parametrize("rows", [30, 58, 59, 60, 99, 100, 201])
def test_a_task_and_a_pool_keep_just_the_counts_that_this_allows(rows):
    allowed = [n for n in range(4) if n <= rows / 100 and stats.binom.cdf(n, rows, 0.05) <= 0.05]
    for count in range(4):
        flipped, halves = np.arange(rows) < count, (range(0, rows, 2), range(1, rows, 2))
        members = [flips_alone(flipped[own], own, name=str(own), pool="all") for own in halves]
        for result in (judge_task(flips_alone(flipped)), judge_tasks(members)[1][0]):
            assert (result.verdict == "kept") == (count in allowed)
            assert stats.binom.cdf(count, rows, result.flips.upper) == pytest.approx(0.05)


@pytest.mark.parametrize(
    "task",
    [
        flips_alone([0] * 580, groups=[n % 58 for n in range(580)]),
        flips_alone([1] * 50 + [0] * 199, groups=[0] * 50 + list(range(1, 200))),
        replace(flips_alone([0] * 58), identical_rows=58),
    ],
    ids=["repeats add no rows", "repeats hide no flips", "equal losses are no proof"],
)
def test_no_shortcut_leads_to_kept(task):
    assert judge_task(task).verdict == "unsure"


def test_rows_with_no_written_answer_prove_nothing_about_generation_settings():
    task = replace(flips_alone([0] * 300), answer_cap=20, identical_rows=300)
    task.measured["flips"][:20] = [RowFlip(number, None, False, in_answer=False) for number in range(20)]
    result = judge_task(task)
    assert result.verdict == "unsure" and "compared_answers" in result.advice[0]
    assert result.flips.upper == pytest.approx(1 - 0.05 ** (1 / 20))


def test_bounds_on_flips_are_clopper_and_pearsons():
    flips = judge_task(evidence(80, sure=3)).flips
    interval = stats.binomtest(3, 80).proportion_ci(0.9, method="exact")
    assert (flips.lower, flips.upper) == pytest.approx((interval.low, interval.high))


def test_the_rows_that_an_unsure_task_asks_for_settle_it():
    needed = judge_task(evidence(30, sure=1)).rows_needed
    assert judge_task(evidence(30 * (times := -(-needed // 30)), sure=times)).verdict != "unsure"


@pytest.mark.parametrize(
    ("small", "verdict"), [({"sure": 3, "lost": 3, "rows": 3}, "forgot"), ({"lost": 6, "rows": 6}, "unsure")]
)
def test_a_small_class_that_is_wiped_out_among_many_fails_its_pool(small, verdict):
    others = [evidence(30, won=1, name=str(k), first=30 * k, pool="all") for k in range(1, 100)]
    assert judge_tasks(others)[1][0].verdict == "kept"
    (pool,) = judge_tasks([evidence(**small, name="rare", pool="all"), *others])[1]
    assert pool.verdict == verdict and "rare" in pool.reason


@pytest.mark.parametrize(
    ("old", "new", "flipped"),
    [
        ([0.9, 0.9, 0.9], [0.9, 0.4, 0.9], (1, True)),  # A sure token is lost.
        ([0.9, 0.55, 0.9], [0.9, 0.45, 0.9], (1, False)),  # A near tie goes the other way.
        ([0.9, 0.61, 0.9], [0.9, 0.39, 0.9], (1, True)),  # An unsure token's probability collapses.
        ([0.6, 0.55, 0.9], [0.49, 0.1, 0.9], (1, True)),  # The surer of two lost tokens does not hide the other.
        ([0.9, 0.9, 0.4], [0.9, 0.4, 0.6], (1, True)),  # One token is lost and one is won.
        ([0.9, 0.9, 0.9], [0.6, 0.6, 0.6], None),
    ],
)
def test_a_given_answers_flip_by_hand(old, new, flipped, make_config):
    """Each number is a model's probability of the label, which is token 0 of two."""
    old, new = (torch.tensor([[p, 1 - p] for p in probabilities]).log() for probabilities in (old, new))
    classes, log_probs = Output(-old[:, 0], old).top()
    ids = np.zeros(4, dtype=np.int32)
    row = ScoredRow(ids, ids, -old[:, 0].numpy(), 0.0, classes.flatten().numpy(), log_probs.flatten().numpy())
    outputs = HeldOutOutputs(CausalLM(None, None, make_config()), [], [])
    change = FlippedRows().read_row(row, Output(-new[:, 0], new), outputs).surest_right
    assert (change and (change.position, change.counts)) == flipped


@pytest.fixture
def judged(make_trainer, old_model):
    """Judge the old model, after `change` has altered it, on its own answers to 60 prompts."""

    def judge(change, rows=PROMPTS, task=None, **settings):
        model = AutoModelForCausalLM.from_pretrained(old_model)
        protected = {"last": ProtectedTask(rows[:10], eval=rows[10:], **task or {})}
        trainer = make_trainer(trainer={"model": model, "protected_datasets": protected}, **settings)
        trainer.check()
        with torch.no_grad():
            change(model)
        return model, trainer.check()

    return judge


def swap_owl_and_cat(model):
    ids = [AutoTokenizer.from_pretrained(model.name_or_path).encode(word)[0] for word in (" owl", " cat")]
    model.lm_head.weight[ids] = model.lm_head.weight[ids[::-1]]


def right_answers(model, tokenizer, rows):
    """By stock `generate`."""
    prompts = tokenizer([row["prompt"] for row in rows], return_tensors="pt")
    written = model.generate(**prompts, max_new_tokens=8)[:, prompts["input_ids"].shape[1] :]
    return [text == row["completion"] for text, row in zip(tokenizer.batch_decode(written, True), rows, strict=True)]


@pytest.mark.parametrize("max_new_tokens", [8, 2])
def test_flips_are_the_answers_that_generate_gets_wrong_also_past_the_cut(judged, tokenizer, max_new_tokens, tmp_path):
    model, report = judged(swap_owl_and_cat, task={"tolerance": 10}, max_new_tokens=max_new_tokens)
    (task,), wrong = report.tasks, right_answers(model, tokenizer, ROWS[10:]).count(False)
    assert task.verdict == "forgot" and wrong > 5
    if max_new_tokens == 8:
        assert (task.flips.flipped, task.flips.won, task.cut_answers) == (wrong, None, None)
    else:
        cut, length = task.cut_answers, len(tokenizer.encode(ROWS[0]["completion"])) + 1
        assert (task.flips.flipped, cut.cut, cut.compared, cut.ended) == (0, 60, 60, 60)
        assert cut.covered == pytest.approx(2 / length) and cut.flipped == wrong
        assert any("raise max_new_tokens" in line for line in task.advice)
    example = task.flips.examples[0]
    assert example.before == "the end is" and {example.old, example.new} == {" owl", " cat"}
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


def test_a_later_cut_is_not_advised_for_a_task_that_is_lost_before_the_cut(judged):
    (task,) = judged(lambda model: model.lm_head.weight.neg_(), max_new_tokens=2)[1].tasks
    assert (task.verdict, task.flips.flipped, task.cut_answers.flipped) == ("forgot", 60, 60)
    assert "compared whole" not in task.reason and not any("max_new_tokens" in line for line in task.advice)


def test_own_answers_are_scored_against_given_ones(judged, tokenizer):
    rows = [row | {"completion": "no"} if number % 4 == 0 else row for number, row in enumerate(ROWS)]
    model, report = judged(swap_owl_and_cat, rows, {"answers": "model", "metric": "exact_match"})
    metric = report.tasks[0].metric
    assert (metric.before, metric.after) == (0.75, np.mean(right_answers(model, tokenizer, rows[10:])))


def test_mere_confidence_in_own_answers_is_a_move_and_no_gain(make_trainer, tokenizer):
    model = tiny.make_model(tokenizer)
    protected = {"last": ProtectedTask(PROMPTS[:10], eval=PROMPTS[10:])}
    arguments = {"model": model, "processing_class": tokenizer, "protected_datasets": protected}
    trainer = make_trainer(trainer=arguments, max_whole_answer_tokens=0)
    assert trainer.check().verdict == "kept"
    model.lm_head.weight.data *= 16
    (task,) = trainer.check().tasks
    assert task.upper < 0 and task.flips.flipped == 0
    assert task.verdict == "forgot" and task.distance.lower > task.tolerance


@pytest.mark.parametrize("rows", [ROWS, PROMPTS], ids=["scored", "unscored"])
def test_a_move_that_leaves_every_answer_right_is_not_called_forgot(judged, tokenizer, rows):
    model, report = judged(lambda model: model.lm_head.weight.mul_(0.5), rows, {"answers": "model"})
    (task,) = report.tasks
    assert all(right_answers(model, tokenizer, ROWS[10:])) and task.lower > task.tolerance
    assert task.verdict == "unsure" and "Raise tolerance" in task.advice[0]


def test_a_model_with_no_chat_template_has_to_stop(judged):
    _, report = judged(lambda model: model.lm_head.weight[0].zero_(), max_new_tokens=40)
    assert "stops fell from 60 to 0" in report.tasks[0].reason


def test_a_cap_on_answers_is_named_and_an_identical_model_is_kept_despite_it(judged):
    task = {"metric_tolerance": 0.001, "tolerance": 10}
    assert judged(lambda _: None, ROWS, task, compared_answers=3)[1].verdict == "kept"
    (result,) = judged(lambda model: model.lm_head.weight.mul_(0.9), ROWS, task, compared_answers=3)[1].tasks
    assert (result.verdict, result.rows_needed) == ("unsure", 30)
    assert result.advice == ["raise compared_answers, which caps each task's answers at 3."]


def test_a_classifiers_flips_are_the_rows_that_it_lost(old_classifier, make_config):
    model = tiny_classifiers.model_class("bert").from_pretrained(old_classifier("bert"))
    rows, (red, blue) = tiny_classifiers.rows("bert", tiny_classifiers.OLD_CLASSES, 100, 14), tiny.WORDS[:2]
    # Both models are wrong by three of these labels, which swapping two classes then makes right.
    held_out = [row | {"label": blue} if row["label"] == red and n < 12 else row for n, row in enumerate(rows[16:])]
    protected = {"old": ProtectedTask(rows[8:16], eval=held_out)}
    trainer = RetentionTrainer(model, make_config(), train_dataset=rows[:8], protected_datasets=protected)
    trainer.check()
    for weight in model.classifier.parameters():
        weight.data[[0, 1]] = weight.data[[1, 0]]
    (task,) = trainer.check().tasks
    assert (task.flips.rows, task.flips.flipped, task.flips.lost, task.flips.won) == (40, 17, 17, 3)
    assert {task.flips.examples[0].old, task.flips.examples[0].new} == {red, blue}
