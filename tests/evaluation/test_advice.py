"""What a run says of a task that it cannot hold."""

import pytest
import torch

from retention_trainer import ProtectedTask
from retention_trainer.report.learning import shortfall
from retention_trainer.report.summary import points
from retention_trainer.training.history import MOST_SNAPSHOTS, History

from .. import tiny


@pytest.mark.outcome
def test_a_task_that_the_target_overpowers_is_named_in_training_and_in_the_report(make_trainer, caplog):
    opposite = [row | {"completion": "owl owl owl"} for row in tiny.skill_rows("last")[:250]]
    # No model can gain a nat where the loss is near 0 already.
    protected = {"last": ProtectedTask(tiny.unseen_rows("last", 100), allow=-1), "first": tiny.unseen_rows("first")}
    trainer = make_trainer(trainer={"train_dataset": opposite, "protected_datasets": protected}, max_steps=50)
    trainer.train()
    assert "last: the penalty is at its cap" in caplog.text
    report = trainer.check()
    last, first = report.tasks
    assert [advice.split(" and ")[0] for advice in last.advice] == ["the penalty is at its cap"]
    assert "learning_rate" not in " ".join(points(report)["To do"])  # No rate would give that gain.
    assert last.multipliers[-1] == pytest.approx(1.5 * 6 / 2)
    assert last.mean_multiplier > first.mean_multiplier
    assert len(last.estimates) == len(last.multipliers) == len(report.steps) == 50


@pytest.mark.outcome
@pytest.mark.parametrize(
    ("rate", "advice", "next_rate"), [(3e-6, "ten times as high", 3e-5), (3e-2, "a third of the learning_rate", 1e-2)]
)
def test_the_advised_rate_helps(make_trainer, rate, advice, next_rate):
    def run(rate):
        trainer = make_trainer(str(rate), learning_rate=rate, max_steps=30, compared_answers=1)
        trainer.train()
        return trainer.check()

    first, second = run(rate), run(next_rate)
    (line,) = [line for line in points(first)["To do"] if "learning_rate" in line]
    assert advice in line
    if next_rate > rate:
        assert shortfall(first.target) and not shortfall(second.target)
    else:
        assert sum(task.change for task in second.tasks) < sum(task.change for task in first.tasks) / 2


def test_an_input_with_two_answers_is_in_the_tasks_advice(make_trainer):
    opposite = [row | {"completion": "owl"} for row in tiny.unseen_rows("last", 40)]
    advice = {task.name: task.advice for task in make_trainer(trainer={"train_dataset": opposite}).check().tasks}
    assert not [one for one in advice["first"] if "also in the target" in one]
    assert advice["last"][0].startswith("40 of its inputs are also in the target, with another answer")


def test_validation_rows_that_the_old_model_learnt_by_heart(make_trainer, tokenizer, tmp_path):
    # The answers follow no rule, so they can only be memorised.
    rows = [row | {"completion": tiny.WORDS[number % 8]} for number, row in enumerate(tiny.skill_rows("first"))]
    model = tiny.make_model(tokenizer)
    tiny.stock_trainer(model, rows[:16], tmp_path, max_steps=80, learning_rate=1e-2).train()
    protected = {
        name: ProtectedTask(rows[100:130], watch=watch, eval=rows[200:240])
        for name, watch in (("seen", rows[:16]), ("unseen", rows[16:32]))
    }
    arguments = {"model": model, "processing_class": tokenizer, "protected_datasets": protected}
    trainer = make_trainer(trainer=arguments, max_steps=16)
    trainer.train()
    (warning,) = [warning for warning in trainer.check().warnings if "as if it had been trained on them" in warning]
    assert warning.startswith("seen: ")


def test_the_history_stays_small_and_evenly_spaced():
    history = History()
    for step in range(1000):
        history.record(step, torch.tensor([float(step)]), torch.tensor([1.0]))
    assert history.steps == list(range(0, 1000, 16)) == history.of_task(0)[0]
    assert len(history.steps) <= MOST_SNAPSHOTS
