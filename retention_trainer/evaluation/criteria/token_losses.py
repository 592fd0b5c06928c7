"""The change in loss on an answer's first tokens, and on its control tokens. `retention.json` has both, unjudged."""

from typing import Any

import numpy as np

from ...objectives.rows import Output, ScoredRow
from ...report.results import Deciding, Opening
from ..bounds import grouped_sample, lower_bound
from ..outputs import HeldOutOutputs
from .base import Criterion, Evidence, Finding, unzip

#: The length of an answer's opening: its first tokens, which decide how the rest goes.
OPENING_TOKENS = 4


class Openings(Criterion):
    name = "opening"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> tuple[float, bool] | None:
        """Return the change in loss on the first tokens, and whether both models would begin with the same one."""
        if output.log_probs is None or not len(row.top_classes) or not row.has_prompt:
            return None
        changes = output.losses.cpu().numpy() - row.token_losses
        first = len(changes) - len(row.answer_ids)
        return float(changes[first : first + OPENING_TOKENS].mean()), row.likeliest(first) == output.likeliest(first)

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        groups, values = unzip(measured)
        if not measured or not np.isfinite(values).all():
            return Finding()
        changes, same = values.T
        lower = sample.lower(alpha) if (sample := grouped_sample(changes, groups)) else None
        return Finding(figures={"opening": Opening(OPENING_TOKENS, float(changes.mean()), lower, float(same.mean()))})


class ControlTokens(Criterion):
    name = "deciding"

    def read_row(self, row: ScoredRow, output: Output, outputs: HeldOutOutputs) -> float | None:
        if (writer := outputs.objective.writer) is None or not len(positions := writer.control_positions(row)):
            return None
        return float((output.losses.cpu().numpy() - row.token_losses)[positions].mean())

    def judge(self, measured: list[Any], evidence: Evidence, alpha: float) -> Finding:
        groups, changes = unzip(measured)
        if not measured or not np.isfinite(changes).all():
            return Finding()
        result = Deciding(len(changes), float(changes.mean()), lower_bound(changes, groups, alpha))
        return Finding(figures={"deciding": result})
