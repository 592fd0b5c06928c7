"""What a verdict rests on. A task gets the worst finding of these, and the report shows them in this order."""

from .base import Criterion
from .checks import Checks
from .classes import EachClass
from .collapse import CollapsedAnswers
from .cut_answers import WholeAnswers
from .drift import VectorDrift
from .flips import FlippedRows
from .grown_head import GrownHead
from .kl import KlDivergence
from .later_classes import LaterClasses
from .loss import MeanLoss
from .metric import TaskMetric
from .sampling import SampledAnswers

CRITERIA: list[Criterion] = [
    FlippedRows(),
    TaskMetric(),
    EachClass(),
    LaterClasses(),
    VectorDrift(),
    Checks(),
    CollapsedAnswers(),
    WholeAnswers(),
    SampledAnswers(),
    MeanLoss(),
    GrownHead(),
    KlDivergence(),
]
