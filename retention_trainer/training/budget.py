"""What a step may spend on protected rows, in tokens."""

import math
from dataclasses import dataclass

from torch import Tensor

#: A step's replay rows may have `TARGET_SHARE` times the target's tokens, or `LEAST_TOKENS` if that is more.
TARGET_SHARE, LEAST_TOKENS = 2, 4096
#: A step may probe this many times the tokens that it may replay, since a pass without gradients is cheaper.
PROBE_DISCOUNT = 3


@dataclass
class Budget:
    """Limits a step's probes and replay rows by their tokens.

    `lengths` has each constraint's mean row length. `target_tokens` counts the target's in one optimizer step, over
    all processes.
    """

    lengths: Tensor
    target_tokens: float

    @property
    def tokens(self) -> float:
        return max(TARGET_SHARE * self.target_tokens, LEAST_TOKENS)

    def replay_rows(self, multipliers: Tensor, batch_size: int) -> int:
        """Return the most rows to replay. Fewer rows weigh more each, so the gradient's mean stays the same."""
        length = (multipliers @ self.lengths / multipliers.sum()).nan_to_num(1).item()
        return min(max(int(self.tokens / length), 1), batch_size)

    def probe_interval(self, rows_read: int) -> int:
        """Return the steps from one probe to the next, if each reads `rows_read` rows."""
        return math.ceil(rows_read * self.lengths.mean().item() / (PROBE_DISCOUNT * self.tokens))
