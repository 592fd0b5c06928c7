"""A detector's step in two processes, or in two accumulation steps, against the stock loss of one batch."""

import os
import socket

import pytest
import torch
import transformers as hf
from accelerate.state import AcceleratorState, GradientState
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from ...modeling.launching import FORK, TIMEOUT
from ...tiny_kinds import scenes
from .test_detector import family

#: The halves of the batch differ in their boxes, however it is split. YOLOS has queries for only three.
BOXES = (0, 1, 0, 4)


def steady_model(name, old_of_kind, folder):
    """Save a model that has no dropout, and whose head does not have to grow."""
    if name == "Yolos":
        return old_of_kind("detector")
    model, processor = family(name)
    model.config.update({"dropout": 0.0, "auxiliary_loss": True})
    for part in (model, processor):
        part.save_pretrained(folder)
    return str(folder)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Yolos", "Detr", "DeformableDetr"])
def test_a_step_is_the_same_however_its_batch_is_spread(make_of_kind, old_of_kind, tmp_path, name):
    rows = [
        row | {"objects": [{"bbox": [n, 2 * n, 8, 6], "category": "red"} for n in range(count)]}
        for row, count in zip(scenes("old", 0, 4), BOXES, strict=True)
    ]
    parts = {"model": steady_model(name, old_of_kind, tmp_path / "old"), "train_dataset": rows}
    parts |= {"protected_datasets": {"old": scenes("old", 1000, 3)}}
    settings = {"method": "none", "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1}
    settings |= {"warmup_steps": 0, "logging_steps": 1, "weight_decay": 0, "use_cpu": True}

    def step(run, batch, accumulation):
        sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
        trainer = make_of_kind("detector", run, parts, **settings, **sizes)
        trainer.train()
        loss = torch.tensor(trainer.state.log_history[0]["loss"])
        return trainer, {"loss": loss} | {key: one.detach().clone() for key, one in trainer.model.named_parameters()}

    def as_rank(rank, port):
        os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()
        trainer, found = step("two", 2, 1)
        assert trainer.args.world_size == 2
        save_file(found, tmp_path / f"{rank}.safetensors")

    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    ranks = [FORK.Process(target=as_rank, args=(rank, port)) for rank in "01"]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(TIMEOUT)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]

    trainer, accumulated = step("accumulated", 2, 2)
    stock = hf.AutoModelForObjectDetection.from_pretrained(parts["model"]).train()
    (loss := stock(**trainer.data_collator(list(trainer.train_dataset))).loss).backward()
    expected = {key: one.data - (0 if one.grad is None else one.grad) for key, one in stock.named_parameters()}
    for found in (load_file(tmp_path / "0.safetensors"), accumulated):
        assert_close(found, expected | {"loss": loss.detach()}, atol=1e-4, rtol=1e-4)
