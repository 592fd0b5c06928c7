"""How large a pass should be on a device."""

import torch

from ..config import RetentionConfig, Unset

#: The sizes of passes and of logit chunks are set for a device with this much memory.
SMALL_DEVICE_BYTES = 8 * 2**30
MOST_BATCH_FACTOR = 8


def pass_overhead(device: torch.device) -> int:
    """Return about how many tokens take as long as starting one more pass. A batch with more padding is split."""
    return 64 if device.type == "cpu" else 1024


def memory_factor(device: torch.device) -> int:
    """Return how many times those sizes `device` can take. A CPU gains nothing from larger ones."""
    if device.type != "cuda":
        return 1
    return max(torch.cuda.get_device_properties(device).total_memory // SMALL_DEVICE_BYTES, 1)


def batch_factor(args: RetentionConfig, device: torch.device) -> int:
    """Return how many times `generation_batch_size` prompts a device answers at once. Only its default grows."""
    return min(memory_factor(device), MOST_BATCH_FACTOR) if isinstance(args.generation_batch_size, Unset) else 1
