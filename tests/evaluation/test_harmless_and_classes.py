"""What many tasks, many classes and a grown head do to the verdict."""

from itertools import chain, islice

import numpy as np
import pytest
import torch
from scipy import stats

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.evaluation.criteria.base import Evidence
from retention_trainer.evaluation.criteria.flips import RowFlip
from retention_trainer.evaluation.metrics import Metric, Prediction
from retention_trainer.evaluation.verdict import judge_task, judge_tasks, run_verdict, shared_alpha
from retention_trainer.objectives.values import Compared
from retention_trainer.tasks.task import Task

from .. import tiny, tiny_classifiers


def task(changes, number=0, flipped=0, **measured):
    """A classifier's task whose loss changes by these amounts, and whose first rows flip."""
    groups = range(1000 * number, 1000 * number + len(changes))
    measured["loss"] = [(group, (1.0, 1.0 + change, 0.0)) for group, change in zip(groups, changes, strict=True)]
    measured["flips"] = [RowFlip(group, None, n < flipped, n < flipped, False) for n, group in enumerate(groups)]
    return Evidence(Task(str(number)), len(changes), measured)


@pytest.mark.parametrize("count", [5, 10, 50])
def test_more_harmless_tasks_do_not_mean_a_worse_verdict(count):
    random = np.random.default_rng(0)
    runs = [[task(random.normal(0, 0.12, 60), number) for number in range(count)] for _ in range(20)]
    assert sum(judge_task(one).verdict != "kept" for one in islice(chain(*runs), 100)) >= 10
    assert sum(run_verdict(judge_tasks(run)[0]) == "kept" for run in runs) >= 18


def test_other_tasks_do_not_excuse_a_loss_that_is_over_the_limit_or_that_all_leave_open():
    noise = np.resize([-0.3, 0.3], 60)
    results, _ = judge_tasks([task(0.06 + noise), *(task(noise, number) for number in range(1, 20))])
    assert [one.verdict for one in results] == ["unsure"] + ["kept"] * 19
    assert {one.verdict for one in judge_tasks([task(0.04 + noise, number) for number in range(5)])[0]} == {"unsure"}
    assert judge_tasks([task(0.04 + noise), task(noise - 1, 1)])[0][0].verdict == "unsure"


def test_a_small_fall_that_one_of_fifty_tasks_would_show_by_chance_is_no_doubt():
    def scored(number, falls):
        one = task([0.0] * 60, number, metric=[Prediction(n, 0, 0.5, 0.5 - fall) for n, fall in enumerate(falls)])
        one.metric = Metric(lambda predictions, references: np.mean(predictions), [0.5])
        return one

    falls = 0.016 + np.resize([-0.05, 0.05], 60)
    assert 0.05 / 50 < stats.ttest_1samp(falls, 0, alternative="greater").pvalue < 0.05
    assert judge_task(scored(0, falls)).verdict == "unsure"
    assert run_verdict(judge_tasks([scored(0, falls), *(task([0.0] * 60, n) for n in range(1, 50))])[0]) == "kept"


@pytest.mark.parametrize(("flipped", "verdict"), [(0, "unsure"), (1, "forgot")])
def test_a_higher_loss_is_forgot_only_with_flips(flipped, verdict):
    assert judge_task(task([0.3] * 60, flipped=flipped)).verdict == verdict


@pytest.mark.parametrize(("now", "counts"), [(0.45, False), (0.3, True)])
def test_a_lost_finding_counts_if_its_probability_has_collapsed(now, counts):
    assert Compared(["a"], ["a"], []).by_findings(["a"], {"a": 0.55}, [], {"a": now}.get).is_sure == counts


@pytest.fixture
def classifier(old_classifier, make_config):
    """`classifier(held_out, target)` returns a model and its trainer, which has scored it as the old model."""

    def make(held_out, target=None, **settings):
        model = tiny_classifiers.model_class("bert").from_pretrained(old_classifier("bert"))
        rows = tiny_classifiers.rows("bert", tiny_classifiers.OLD_CLASSES, 400, 4)
        replay = [{column: row[column] for column in held_out[0]} for row in rows[8:]]
        protected = {"old": ProtectedTask(replay, eval=held_out, **settings)}
        trainer = RetentionTrainer(
            model, make_config(), train_dataset=target or rows[:8], protected_datasets=protected
        )
        return model, trainer

    return make


@pytest.mark.parametrize("has_labels", [True, False])
def test_one_rare_class_that_is_wiped_out_is_forgot_with_no_split(classifier, has_labels):
    rare, *others = tiny_classifiers.OLD_CLASSES
    rows = tiny_classifiers.rows("bert", [rare], 100, 3) + tiny_classifiers.rows("bert", others, 100, 40)
    rows = rows if has_labels else [{"text": row["text"]} for row in rows]
    model, trainer = classifier(rows, tolerance=100, flip_tolerance=0.05)
    assert trainer.check().verdict == "kept"
    model.classifier.bias.data[model.config.label2id[rare]] -= 30
    (result,) = trainer.check().tasks
    assert result.flips.sure / result.flips.rows < 0.05
    assert result.verdict == "forgot" and f"{rare} (3 of 3 rows flipped)" in result.reason


def test_a_head_that_merely_grew_is_kept_until_a_new_class_wins_rows(classifier):
    rows = tiny_classifiers.rows("bert", tiny_classifiers.OLD_CLASSES, 100, 20)
    model, trainer = classifier(rows, tiny_classifiers.rows("bert", tiny.WORDS[4:6], 0, 4))
    trainer.check()
    layer = model.classifier
    with torch.no_grad():  # The new class gets half of the first class's probability on every row.
        layer.weight[4], layer.bias[4] = layer.weight[0], layer.bias[0] - np.log(2)
    (result,) = trainer.check().tasks
    assert result.change == pytest.approx(np.log(1.5) / 4, abs=0.02) and result.verdict == "kept"
    assert result.details["old_classes"] == pytest.approx(0, abs=1e-5)
    layer.bias.data[4] += 2 * np.log(2)
    assert trainer.check().verdict == "forgot"


def test_a_second_look_does_not_help_a_pool_to_be_kept():
    """Each of a check's two looks asks more proof of "forgot", which one member's loss may then just fail to give."""
    noise, found = np.resize([-0.2, 0.2], 60), set()
    for rise in np.arange(0.1, 0.2, 0.003):
        members = [task(noise + (-0.02 if number else rise), number) for number in range(5)]
        for one in members:
            one.task.pool = "pool"
        alpha = shared_alpha([one.task for one in members])
        found.add(tuple(judge_tasks(members, alpha * share)[1][0].verdict for share in (1, 0.5)))
    assert found == {("kept", "kept"), ("unsure", "unsure")}
