"""A step's protected passes on the further devices of `DataParallel`. Copies on the CPU stand in for those."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.modeling.replicas import spread
from retention_trainer.reference import scorer

from .. import tiny
from ..test_devices import KINDS

CPU = torch.device("cpu")


def test_devices_take_the_passes_in_turn_and_their_gradients_are_summed():
    model, places = torch.nn.Linear(1, 1, bias=False), []

    def run():
        places.append(model.weight.data_ptr())
        (len(places) * model.weight).sum().backward()
        return torch.tensor(len(places))

    assert spread([run] * 5, model, [CPU, CPU]) == [1, 2, 3, 4, 5] and model.weight.grad == 15
    assert places[0] == model.weight.data_ptr() and len(set(places)) == 3 and places[3:] == places[:2]


def test_a_layer_with_two_names_gets_its_own_weights_back(tokenizer):
    lora = LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5])
    model = get_peft_model(tiny.make_model(tokenizer, tie_word_embeddings=True), lora)
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def run():
        (loss := model(ids := torch.tensor([[5, 5, 6]]), labels=ids).loss).backward()
        return loss.detach()

    run()
    once = [weight.grad.clone() for weight in weights]
    spread([run] * 2, model, [CPU])
    assert_close([weight.grad for weight in weights], [3 * gradient for gradient in once])
    assert set(weights) <= set(model.parameters())


@pytest.mark.parametrize(
    ("kind", "adapter", "checkpointing"),
    [("causal_lm", False, True), ("causal_lm", True, False), ("image_classification", False, False)],
)
@pytest.mark.usefixtures("steps_alone")
def test_a_run_takes_the_same_steps(kind, adapter, checkpointing, trained_once, make_config, monkeypatch):
    name, teach, target, protected = KINDS[kind]()
    # Passes of a row or two, as when the target's batch is cut into each device's share.
    settings = {"max_steps": 3, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 6, "optim": "sgd"}
    settings |= {"learning_rate": 0.1, "compared_answers": 0, "gradient_checkpointing": checkpointing}

    def trained(devices):
        monkeypatch.setattr(scorer, "replica_devices", lambda *_: devices)
        lora = LoraConfig(r=4, target_modules="all-linear") if adapter else None
        parts = {"protected_datasets": dict.fromkeys("abcd", ProtectedTask(protected, allow=-1)), "peft_config": lora}
        args, on_copies = make_config(str(len(devices)), **settings), set()
        trainer = RetentionTrainer(trained_once(name, teach), args, None, target, **parts)
        weight = next(trainer.model.parameters())
        trainer.model.register_forward_pre_hook(
            lambda model, _: on_copies.update([torch.is_grad_enabled()] * (next(model.parameters()) is not weight))
        )
        trainer.train()
        assert on_copies == ({True, False} if devices else set()), "both repairs and probes"
        return tiny.weights(trainer.model), trainer._protection.step.method.estimates

    assert_close(trained([CPU, CPU]), trained([]), atol=1e-6, rtol=1e-4)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_gpu_replays_some_rows(make_trainer):
    tasks = {"protected_datasets": {"first": ProtectedTask(tiny.unseen_rows("first", 40), allow=-1)}}
    trainer, devices = make_trainer("run", tasks, use_cpu=False, max_steps=4), set()
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda layer, _, output: devices.update([output.device.index] * (output.requires_grad and not layer.training))
    )
    trainer.train()
    assert devices == set(range(torch.cuda.device_count()))
