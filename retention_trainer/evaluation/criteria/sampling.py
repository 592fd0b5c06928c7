"""Judging a model that ships with sampling, which can write a wrong token while its likeliest one is still right.

So this works out, with no draw and so no noise, the chance that an answer has every token that was nearly certain.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from ...objectives.generative.head import Coarse
from ...objectives.rows import Output, ScoredRow
from ...report.results import Column, Results, TaskResult
from ...tasks.roles import flip_limit
from ..outputs import HeldOutOutputs
from .base import Evidence, Finding, unzip
from .means import BoundedMean

#: Where the old model gives a token this probability, another token is taken for a mistake and not a choice of words.
CERTAIN = 0.95
#: How far the chance of an answer with no such mistake may fall.
LIMIT = 0.05
#: What `generate` uses if the generation config has none.
DEFAULT_TOP_K = 50
#: In the order in which `generate` applies them.
_WARPERS: dict[str, Any] = {
    "temperature": lambda value: TemperatureLogitsWarper(float(value)),
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
}


class SampledAnswers(BoundedMean):
    name = "sampled"
    what = "the rise in the share of sampled answers with a mistake"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> tuple[float, float] | None:
        """Return each model's chance of writing every token that the old one was nearly certain of."""
        old_settings, new_settings = outputs.generation
        if not new_settings.get("do_sample") or output.log_probs is None or not len(row.top_classes):
            return None
        is_certain = torch.tensor(np.exp(-row.token_losses) >= CERTAIN)
        old = [
            torch.tensor(part).view(len(is_certain), -1)[is_certain] for part in (row.top_classes, row.top_log_probs)
        ]
        new = [part.cpu()[is_certain] for part in (_with_rest(output) if isinstance(output, Coarse) else output.top())]
        tokens = old[0][:, :1]
        return _chance_of(tokens, old[0], old[1], old_settings), _chance_of(tokens, new[0], new[1], new_settings)

    def values(self, evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
        groups, chances = unzip(evidence.measured.get(self.name, []))
        before, after = chances.reshape(-1, 2).T
        return groups, before - after

    def limit(self, evidence: Evidence) -> float:
        return max(LIMIT, flip_limit(evidence.task))

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        if not measured or not np.isfinite(chances := unzip(measured)[1]).all():
            return Finding()
        return Finding.worst([self.judge_mean(evidence, alpha)], sampled=chances.mean(0).tolist())

    def columns(self, results: Results) -> list[Column]:
        def cell(task: TaskResult) -> str | None:
            return "{:.0%}->{:.0%}".format(*task.details[self.name]) if self.name in task.details else None

        return [Column(self.name, cell, is_about_answers=True)]

    def legend(self, results: Results) -> list[str]:
        line = "sampled: the chance that a sampled answer has every token that the old model was nearly certain of."
        return [line] * any(self.name in task.details for task in results.tasks)


def _with_rest(output: Coarse) -> tuple[Tensor, Tensor]:
    """Like `top`, which here has the old model's likeliest tokens. The new model's may be among the rest.

    The rest is taken for tokens of equal probability, as many as the position's entropy leaves room for.
    """
    classes, log_probs = output.top()
    known, rest = log_probs[:, :-1].exp(), log_probs[:, -1:].exp()
    spread = output.entropies[:, None] - torch.special.entr(known).sum(-1, keepdim=True)
    each = (-spread / rest).exp().nan_to_num().minimum(rest)
    left = (rest - each * torch.arange(classes.shape[1] + 1, device=rest.device)).clamp(min=0)
    shares = torch.cat([known, left[:, :-1].minimum(each), left[:, -1:]], dim=-1)
    return torch.cat([classes, torch.full_like(classes, -1)], dim=-1), shares.log()


def _chance_of(tokens: Tensor, classes: Tensor, log_probs: Tensor, settings: dict[str, Any]) -> float:
    """Return the chance that `generate` picks `tokens`, given the likeliest `classes` at each position.

    `log_probs` has one more column, for all other tokens.
    """
    if not len(tokens):
        return 1.0
    settings = {"top_k": DEFAULT_TOP_K} | settings if settings.get("do_sample") else {"top_k": 1}
    if 0 < settings["top_k"] <= classes.shape[1]:
        log_probs = log_probs[:, :-1]
    for name, warper in _WARPERS.items():
        if value := settings.get(name):
            log_probs = warper(value)(None, log_probs)
    return (log_probs.softmax(-1)[:, : classes.shape[1]] * (classes == tokens)).sum(-1).prod().item()
