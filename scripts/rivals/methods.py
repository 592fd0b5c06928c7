"""The rivals of `auto`, and `auto` with each part taken out. All of them run through `RetentionTrainer`.

Those that weigh protected rows are registered methods. Those that edit the weights or the gradient are subclasses of
the trainer, since a method sees numbers only.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from peft import OSFConfig
from torch import Tensor

from retention_trainer import RetentionTrainer
from retention_trainer.modeling.modes import eval_mode
from retention_trainer.objectives.rows import Row
from retention_trainer.optim.methods import register_method
from retention_trainer.optim.methods.auto import Auto, Controller, row_loss
from retention_trainer.optim.methods.base import Method, Plan, TaskInfo, TrackingMethod
from retention_trainer.optim.methods.baselines import Replay, Unprotected
from retention_trainer.optim.sampling import proportional_draws, seeded
from retention_trainer.reference.batches import chunks
from scripts.rivals.kernel_lda import KernelLDA

FISHER_ROWS = 1000


@dataclass
class Variant:
    """How a run differs from the defaults."""

    args: dict[str, Any] = field(default_factory=dict)
    trainer: Callable[..., RetentionTrainer] = RetentionTrainer
    rate_factor: float = 1.0


class Rival(RetentionTrainer):
    """A method of one setting, `knob`, that starts from plain fine-tuning and may use every protected row."""

    def __init__(self, knob: float, **parts: Any) -> None:
        super().__init__(**parts)
        self.knob, self.random = knob, random.Random(self.args.seed)
        self.rows = [item.row for task in self._inputs.tasks for item in task.replay + task.validation]
        self.weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.old_weights = [weight.detach().clone() for weight in self.weights]

    def gradient(self, rows: list[Row]) -> tuple[Tensor, ...]:
        with eval_mode(self.model):
            loss = torch.stack([output.losses.mean() for output in self._objective.forward(self.model, rows)]).mean()
            return torch.autograd.grad(loss, self.weights)


class Interpolation(Rival):
    """WiSE-FT (Wortsman et al., 2022): after training, keep the share `knob` of the change in the weights."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        for weight, old in zip(self.weights, self.old_weights, strict=True):
            weight.data.lerp_(old, 1 - self.knob)
        return output


class EWC(Rival):
    """Kirkpatrick et al. (2017): adds `(knob / 2) sum_i F_i (w_i - old_i)^2`, with the empirical Fisher `F`."""

    def __init__(self, knob: float, **parts: Any) -> None:
        super().__init__(knob, **parts)
        rows = self.random.sample(self.rows, min(FISHER_ROWS, len(self.rows)))
        sums = [torch.zeros_like(weight) for weight in self.weights]
        for row in rows:
            for total, gradient in zip(sums, self.gradient([row]), strict=True):
                total.addcmul_(gradient, gradient)
        self.fisher = [total / len(rows) for total in sums]

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        for weight, old, fisher in zip(self.weights, self.old_weights, self.fisher, strict=True):
            weight.grad.addcmul_(fisher, weight.detach() - old, value=self.knob)
        return loss


class AGEM(Rival):
    """Chaudhry et al. (2019): removes the part of the gradient that opposes that of `knob` protected rows."""

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        pairs = list(zip(self.weights, self.gradient(self.random.sample(self.rows, int(self.knob))), strict=True))
        if (overlap := sum((weight.grad * memory).sum() for weight, memory in pairs)) < 0:
            share = overlap / sum(memory.square().sum() for _, memory in pairs)
            for weight, memory in pairs:
                weight.grad -= share * memory
        return loss


class Together(Rival):
    """Shuffles every protected row in with the target's, and takes `knob` times the steps."""

    def __init__(self, knob: float, **parts: Any) -> None:
        super().__init__(knob, **parts)
        self.train_dataset = [*self.train_dataset, *(self._objective.record(row, True) for row in self.rows)]
        self.args.max_steps = round(self.args.max_steps * knob)


class FrozenKernelLDA(Rival):
    """Trains nothing, and replaces the head with a `KernelLDA` of width `knob`, fitted on all the rows."""

    def __init__(self, knob: float, **parts: Any) -> None:
        super().__init__(knob, **parts)
        self.args.max_steps = 1  # The fit takes the place of one step, so that it is timed as training is.

    @torch.no_grad()
    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        records = [*self.train_dataset, *(self._objective.record(row, False) for row in self.rows)]
        features: list[Tensor] = []
        with self.model.classifier.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            for batch in chunks(records, 256):
                self.model.eval()(**self._objective.collate(batch))
        labels = torch.tensor([record["labels"] for record in records])
        self.model.classifier = KernelLDA(torch.cat(features), labels, self.model.config.num_labels, self.knob)
        return torch.zeros(())


def _replanned(parent: type[Method], loss: dict[str, float] | None = None, **changes: bool) -> Any:
    """Return a `plan` that is `parent`'s, with these changes to its row loss and to its other fields."""

    def plan(args: Any, task: TaskInfo) -> Plan:
        own = parent.plan(args, task)
        return replace(own, loss=replace(own.loss, **loss or {}), **changes)  # type: ignore[arg-type]

    return staticmethod(plan)


@register_method
class Plain(Unprotected):
    """`none`, but with the target's loss computed as under `auto`, so that their times compare."""

    name = "plain"


@register_method
class AnchoredReplay(Replay):
    name = "anchored_replay"
    settings = (*Replay.settings, "anchor_weight")

    @classmethod
    def plan(cls, args: Any, task: TaskInfo) -> Plan:
        return Plan(row_loss(args.anchor_weight, task))


@register_method
class Distillation(AnchoredReplay):
    """The scoreboard's rival: `auto`'s row loss and its help for a grown head, at one fixed weight."""

    name = "distillation"
    fits_head = True


@register_method
class UnsoftenedReplay(AnchoredReplay):
    name = "unsoftened_anchored_replay"
    plan = _replanned(AnchoredReplay, {"temperature": 1.0})


@register_method
class NoSoftening(Auto):
    name = "no_softening"
    plan = _replanned(Auto, {"temperature": 1.0})


@register_method
class FixedPenalties(Auto):
    name = "fixed_penalties"
    controller = Controller(rate=0)


@register_method
class AlwaysProbes(Auto):
    name = "always_probes"
    probes_at = TrackingMethod.probes_at


@register_method
class NoDistance(Auto):
    name = "no_distance"
    plan = _replanned(Auto, probes_kl=False)


@register_method
class NoRise(Auto):
    name = "no_rise"
    plan = _replanned(Auto, {"rise": 0.0})


@register_method
class NoFlips(Auto):
    name = "no_flips"
    plan = _replanned(Auto, probes_flips=False)


@register_method
class NoSparing(Auto):
    name = "no_sparing"
    plan = _replanned(Auto, {"spares_mistakes": False})


@register_method
class NoValidationRows(Auto):
    """Trains on every row, and probes those that have given gradients already."""

    name = "no_validation_rows"
    plan = _replanned(Auto, validates=False)

    def probe_row(self, constraint: int, draw: int, rows: int, rows_replayed: int) -> int:
        trained = min(max(rows_replayed, 1), rows)
        return int(torch.randint(trained, (), generator=seeded(self.seed, "probe", constraint, draw)))


@register_method
class UniformDraws(Auto):
    """Draws as many rows from every task, and weighs them by the multipliers."""

    name = "uniform_draws"

    def draws(self, step: int, batch_size: int) -> tuple[Tensor, Tensor]:
        mean = self.multipliers.mean()
        even = mean.expand_as(self.start)
        rows = batch_size * min(1.0, float(even.sum()))
        tasks, weights = proportional_draws(even, rows, seeded(self.seed, "draws", step))
        return tasks, weights * self.multipliers[tasks] / mean


def _plain(trainer: type[Rival]) -> Callable[[float], Variant]:
    return lambda knob: Variant({"method": Plain.name}, partial(trainer, knob))


def _replay(method: type[Replay]) -> Callable[[float], Variant]:
    return lambda weight: Variant({"method": method.name, "replay_weight": weight})


def _auto(method: type[Auto]) -> Variant:
    return Variant({"method": method.name})


def _osf(frozen_share: float) -> Variant:
    config = OSFConfig(effective_rank=frozen_share, target_modules="all-linear")
    return Variant({"method": Plain.name}, partial(RetentionTrainer, peft_config=config))


#: For each rival, the values of its knob that are swept, and the run for one of them.
RIVALS: dict[str, tuple[tuple[float, ...], Callable[[float], Variant]]] = {
    "replay": ((0.3, 1, 3, 10, 30), _replay(Replay)),
    "anchored replay": ((0.3, 1, 3, 10, 30), _replay(AnchoredReplay)),
    "unsoftened anchored replay": ((0.3, 1, 3, 10, 30), _replay(UnsoftenedReplay)),
    "sonex": ((0.3, 1, 3, 10, 30), lambda rho: Variant({"method": "sonex", "rho": rho})),
    "lower rate": ((0.03, 0.1, 0.3), lambda factor: Variant({"method": Plain.name}, rate_factor=factor)),
    "interpolation": ((0.4, 0.6, 0.8), _plain(Interpolation)),
    "EWC": ((10, 100, 1000, 10_000), _plain(EWC)),
    "A-GEM": ((16, 64), _plain(AGEM)),
    "OSF": ((0.2, 0.5, 0.8), _osf),
    "everything together": ((1, 2, 4), _plain(Together)),
    "kernel LDA": ((0.5, 1, 2), _plain(FrozenKernelLDA)),
}
#: A further value at each end, tried if the best is at that end. A-GEM always gains from more rows, and pays for them.
WIDER = dict.fromkeys(("replay", "anchored replay", "unsoftened anchored replay", "sonex"), (0.1, 100)) | {
    "lower rate": (0.01, 0.6),
    "interpolation": (0.2, 0.9),
    "EWC": (1, 100_000),
    "OSF": (0.05, 0.95),
    "everything together": (0.5, 8),
    "kernel LDA": (0.25, 4),
}
UNTUNED = {"none": Variant({"method": Plain.name}), "auto": Variant()}
#: The other published methods, at their defaults.
DEFAULTS = {method: Variant({"method": method}) for method in ("sox", "sonx", "alexr2")}
READ_NO_PROTECTED_ROWS = ("none", "lower rate", "interpolation", "OSF")
ABLATIONS = {
    "no validation rows": _auto(NoValidationRows),
    "no anchor": Variant({"anchor_weight": 0}),
    "no MSVR correction": Variant({"gamma_prime": 0}),
    "fixed penalties": _auto(FixedPenalties),
    "uniform draws": _auto(UniformDraws),
    "always probes": _auto(AlwaysProbes),
    "no softening": _auto(NoSoftening),
    "probes read the loss": _auto(NoDistance),
    "no rise": _auto(NoRise),
    "no flips": _auto(NoFlips),
    "held to its mistakes": _auto(NoSparing),
    "no preconditioner": Variant({"preconditioner": "none"}),
    "no finish": Variant({"finish": False}),
}


FOR_CLASSIFIERS = ("unsoftened anchored replay", "kernel LDA", "no softening")
FOR_OWN_ANSWERS = ("probes read the loss", "no rise")
#: Replay at its best weight, with as many more steps as fit in `auto`'s time.
EQUAL_TIME = "replay, equal time"


def variant(method: str, knob: float | None) -> Variant:
    if knob is None:
        return (UNTUNED | ABLATIONS | DEFAULTS)[method]
    return RIVALS["replay" if method == EQUAL_TIME else method][1](knob)
