"""The call that users make on a saved model of each kind, as a source of predictions."""

from ..base import Objective
from .base import StockCall
from .pipelines import Detections, ImageLabels, Tags, TextLabels, ZeroShotLabels
from .vectors import SentenceVectors
from .writing import Answers

_CALLS: dict[str, type[StockCall]] = {
    "text_classification": TextLabels,
    "image_classification": ImageLabels,
    "token_classification": Tags,
    "object_detection": Detections,
    "contrastive": ZeroShotLabels,
    "embedding": SentenceVectors,
    **dict.fromkeys(["causal_lm", "seq2seq", "image_text_to_text", "speech"], Answers),
}


def stock_call(objective: Objective) -> StockCall | None:
    """Return the call for the old model's objective, or `None` for a kind that no library loads."""
    return _CALLS[objective.name](objective) if objective.name in _CALLS else None
