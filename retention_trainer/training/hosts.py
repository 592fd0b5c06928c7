"""What the mixin needs of the trainer that it is added to."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from transformers import Trainer

from ..errors import InputError
from ..tasks.inputs import Inputs


def require_trainers_loop(trainer: type, mixin: type) -> None:
    """The constraints' gradient is added in `training_step`, which a trainer with a loop of its own never calls."""
    hosts = trainer.__mro__[trainer.__mro__.index(mixin) + 1 :]
    if Trainer not in hosts:
        raise InputError(
            f"{trainer.__name__}: RetentionMixin needs a subclass of transformers.Trainer after it, as in class "
            "RetentionSFTTrainer(RetentionMixin, SFTTrainer)."
        )
    for host in (host for host in hosts[: hosts.index(Trainer)] if "train" in vars(host)):
        called = set(inspect.unwrap(vars(host)["train"]).__code__.co_names)
        if called.isdisjoint({"super", "training_step", *(base.__name__ for base in host.__mro__[1:])}):
            raise InputError(
                f"{host.__name__} has a training loop of its own, which would protect nothing. Train with it alone, "
                "and then run retention-trainer repair."
            )


def batch_tokens(batch: Any, inputs: Inputs) -> int:
    """Return how large a protected pass may be: as large as the target's on one device, in the units of `len(row)`."""
    args = inputs.objective.args
    with suppress(
        KeyError
    ):  # Another trainer's batch may have other columns, or be prompts that it has yet to answer.
        if isinstance(batch, Mapping):
            # `DataParallel` spreads the target's batch over its GPUs. A protected pass runs on one of them.
            return inputs.objective.batch_size(dict(batch)) // max(args.n_gpu, 1)
    rows = [task.repair[0].row for task in inputs.tasks[: args.tasks_per_step]]
    answer = args.max_new_tokens if inputs.objective.writer else 0
    return args.per_device_train_batch_size * (max(map(len, rows), default=1) + answer)
