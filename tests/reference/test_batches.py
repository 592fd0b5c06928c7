"""How a step's protected rows are grouped into passes."""

import pytest

from retention_trainer import RetentionConfig, RetentionTrainer
from retention_trainer.objectives.rows import Row
from retention_trainer.reference.batches import token_batches

from .. import tiny_classifiers


@pytest.mark.parametrize(
    ("budget", "most_padding", "expected"),
    [
        (2000, 2000, [[400, 110, 100, 90, 50]]),
        (800, 2000, [[400, 110], [100, 90, 50]]),
        (800, 30, [[400], [110, 100, 90], [50]]),
        (800, 29, [[400], [110, 100], [90], [50]]),
        (300, 2000, [[400], [110, 100], [90, 50]]),
    ],
)
def test_a_batch_ends_at_its_budget_or_where_padding_would_cost_more_than_a_pass(budget, most_padding, expected):
    rows = [Row.of([0] * length) for length in (100, 400, 50, 110, 90)]
    assert [[len(rows[i]) for i in batch] for batch in token_batches(rows, budget, most_padding)] == expected


@pytest.mark.parametrize(("settings", "size"), [({}, 32), ({"per_device_eval_batch_size": 8}, 8)])
def test_a_classifier_reads_more_rows_at_once_unless_told_how_many(old_classifier, tmp_path, settings, size):
    args = RetentionConfig(tmp_path, use_cpu=True, reference_cache_dir=str(tmp_path / "cache"), **settings)
    rows, sizes = tiny_classifiers.rows("bert", tiny_classifiers.OLD_CLASSES, 0, 100), []
    trainer = RetentionTrainer(old_classifier("bert"), args, None, rows[:8], protected_datasets={"old": rows[8:]})
    trainer.model.classifier.register_forward_hook(lambda _, __, logits: sizes.append(len(logits)))
    trainer._run.old_results(trainer.model, has_trained=False)
    assert max(sizes) == size
