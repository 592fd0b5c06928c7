"""What the mixin needs of the trainer that it is added to."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

from transformers import Trainer

from ..errors import InputError
from ..tasks.inputs import Inputs

logger = logging.getLogger("retention_trainer")


def require_trainers_loop(trainer: type, mixin: type) -> None:
    """Refuse a trainer with a loop of its own. It would never call `training_step`, which protects the tasks."""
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
    if isinstance(batch, Mapping):
        try:
            # `DataParallel` spreads the target's batch over its GPUs. A protected pass runs on one of them.
            return inputs.objective.batch_size(dict(batch)) // max(args.n_gpu, 1)
        except KeyError as error:
            logger.debug("The target's batch has no column %s, so protected rows set the size of a pass.", error)
    # Another trainer's batch may have other columns, or be prompts that it has yet to answer.
    rows = [task.replay[0].row for task in inputs.tasks[: args.tasks_per_step]]
    answer = args.max_new_tokens if inputs.objective.writer else 0
    return args.per_device_train_batch_size * (max(map(len, rows), default=1) + answer)
