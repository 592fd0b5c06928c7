import threading

import pytest
import torch

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.objectives import image_processing

from .. import tiny, tiny_classifiers
from ..tiny_classifiers import NEW_CLASSES, OLD_CLASSES


@pytest.mark.parametrize("method", ["auto", "sonex"])
@pytest.mark.usefixtures("steps_alone")
def test_workers_decode_protected_images_ahead_and_change_nothing(old_classifier, make_config, monkeypatch, method):
    open_image, in_training_thread = image_processing.open_image, []

    def opened(file):
        in_training_thread.append(threading.current_thread() is threading.main_thread())
        return open_image(file)

    def trained(workers):
        args = make_config(f"run-{workers}", method=method, max_steps=12, dataloader_num_workers=workers)
        task = ProtectedTask(tiny_classifiers.rows("vit", OLD_CLASSES, 100, 30), split_by="label", allow=-0.1)
        target = tiny_classifiers.rows("vit", NEW_CLASSES, 100, 48)
        trainer = RetentionTrainer(old_classifier("vit"), args, None, target, protected_datasets={"old": task})
        trainer._prepare_run(None)
        with monkeypatch.context() as patch:
            patch.setattr(image_processing, "open_image", opened)
            in_training_thread.clear()
            trainer.train()
        return tiny.weights(trainer.model), sum(in_training_thread)

    (alone, all_images), (helped, missed) = trained(0), trained(1)
    assert torch.equal(alone, helped)
    assert 0 < missed < (all_images - 12 * 8) / 4  # Without workers, the target's are decoded here too.
