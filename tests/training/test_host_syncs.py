"""How often the protected part of a step waits for its device. The meta device stands in for a GPU."""

import pytest
import torch
from accelerate import Accelerator
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from retention_trainer import ProtectedTask, RetentionTrainer

from ..test_devices import KINDS

aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Lists what would make the host wait for a GPU, and makes up the values that it would have read."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, operation = kwargs or {}, function.overloadpacket
        on_device = bool(args) and getattr(args[0], "is_meta", False)
        if operation is aten._local_scalar_dense and on_device:
            self.seen.append("item")
            return False if args[0].dtype == torch.bool else 0
        if operation is aten._to_copy and (target := kwargs.get("device")):
            if on_device and target.type == "cpu":
                self.seen.append("to the host")
                return torch.ones(args[0].shape, dtype=args[0].dtype)
            if not on_device and target.type == "meta" and not kwargs.get("non_blocking"):
                self.seen.append("from the host")
        if operation in (aten.index, aten.index_put, aten.index_put_) and on_device:
            indices = [index for index in args[1] if index is not None]
            self.seen += ["mask or index from the host" for i in indices if i.dtype == torch.bool or not i.is_meta]
        return function(*args, **kwargs)  # Other results of unknown size, such as `nonzero`'s, raise here.


class Constructors(TorchFunctionMode):
    """A tensor that is made from a list is copied to its device, which a dispatch mode does not see."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.tensor, torch.Tensor.new_tensor) and result.is_meta:
            self.seen.append("from the host")
        return result


def waits_of(action):
    with Waits() as waits, Constructors(waits.seen):
        action()
    return waits.seen


@pytest.mark.parametrize(
    "action",
    [
        lambda values: values.sum().item(),
        lambda values: values.tolist(),
        lambda values: bool(values.any()),
        lambda values: values[torch.tensor([0, 1])],
        lambda values: values.new_tensor([1]),
        lambda values: torch.ones(2).to(values.device),
    ],
)
def test_each_kind_of_wait_is_seen(action):
    values = torch.ones(3, device="meta")
    assert waits_of(lambda: action(values))


def step_on_the_meta_device(kind, rows, trained_once, make_config, monkeypatch):
    """Return the waits of one step, and its number of passes."""
    name, teach, target, protected = KINDS[kind]()
    args = make_config(max_steps=1, per_device_train_batch_size=rows, compared_answers=0)
    tasks = {f"task {number}": ProtectedTask(protected) for number in range(4)}
    trainer = RetentionTrainer(trained_once(name, teach), args, None, target, protected_datasets=tasks)
    trainer.train()
    passes = []
    trainer.model.to("meta").register_forward_pre_hook(lambda *_: passes.append(1))
    monkeypatch.setattr(Accelerator, "device", torch.device("meta"))
    step = trainer._protection.step
    most_rows = {"rho": [1.5] * 4, "estimates": [1.0] * 4}
    step.method.load_state_dict(step.method.state_dict() | most_rows)
    tokens = rows * len(step.constraints[0].replay_rows[0]) // 3
    return waits_of(lambda: step.begin(8, tokens)), len(passes)


@pytest.mark.parametrize("rows", [4, 32])
@pytest.mark.parametrize("kind", ["causal_lm", "image_classification"])
def test_a_step_waits_twice_whatever_its_rows(kind, rows, trained_once, make_config, monkeypatch):
    waits, passes = step_on_the_meta_device(kind, rows, trained_once, make_config, monkeypatch)
    assert passes >= 4 and waits == ["to the host"] * 2  # The probe's values, and whether the losses were finite.


@pytest.mark.parametrize("kind", ["seq2seq", "text_classification"])
def test_an_encoder_adds_only_its_own_looks_at_the_padding(kind, trained_once, make_config, monkeypatch):
    waits, passes = step_on_the_meta_device(kind, 32, trained_once, make_config, monkeypatch)
    assert [wait for wait in waits if wait != "item"] == ["to the host"] * 2
    assert waits.count("item") <= 3 * passes
