"""The kinds of model, and which of them a given model is."""

from collections.abc import Callable
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin

from ..config import RetentionConfig
from ..errors import InputError, suggest
from ..modeling.loading import ModelSource, config_of, processor_of
from ..modeling.sentence_transformers import is_sentence_transformer
from .base import Objective
from .classification.image import ImageClassification
from .classification.text import TextClassification
from .classification.tokens import TokenClassification
from .contrastive.clip import Contrastive
from .custom import Custom
from .detection.detector import ObjectDetection
from .embedding.embedder import Embedding
from .generative.causal_lm import CausalLM
from .generative.image_text_to_text import ImageTextToText
from .generative.seq2seq import Seq2Seq
from .generative.speech import Speech

#: Every kind of model, in the order in which they are tried on a backbone that has no head.
OBJECTIVES: list[type[Objective]] = [
    Seq2Seq,
    CausalLM,
    ImageTextToText,
    Contrastive,
    ImageClassification,
    TextClassification,
    TokenClassification,
    ObjectDetection,
    Speech,
    Embedding,
]
#: A checkpoint with one of these heads matches only a kind with that `architecture`. It never counts as a backbone.
_TASK_HEADS = ("ForQuestionAnswering", "ForMultipleChoice")


def make_objective(
    model: Any,
    args: RetentionConfig,
    processor: Any = None,
    collator: Callable[..., Any] | None = None,
    row_loss: Callable[..., Any] | None = None,
) -> Objective:
    """Return the objective for a model or a `ModelSource`; or, if `model` is `None`, the one that `args` names."""
    check_objective_name(args.objective)
    config = config_of(model)
    name = args.objective or (Embedding.name if is_sentence_transformer(model) else None)
    kind = Custom if row_loss is not None else _choose(config, name, model)
    if kind is ImageTextToText and args.objective is None and isinstance(processor, PreTrainedTokenizerBase):
        kind = CausalLM  # A tokenizer reads no images.
    _check_settings(kind, args)
    if args.packing and collator is not None:
        raise InputError("packing is for causal_lm, with no data_collator of your own. Remove one of them.")
    if processor is None and is_sentence_transformer(model):
        processor = model.tokenizer
    if processor is None:
        processor = processor_of(model, kind.processor_class, **args.processor_kwargs or {})
    arguments = processor, config, args, collator
    objective = kind(*arguments) if row_loss is None else Custom(*arguments, row_loss)
    objective.meet(model)
    if isinstance(model, ModelSource):
        objective.model_class = objective.class_for(model)
    return objective


def _choose(config: Any, name: str | None, model: Any) -> type[Objective]:
    if config is None and name in (Speech.name, Embedding.name, ObjectDetection.name):
        raise InputError(f"{name} needs the model before training starts. Pass it as model, and not by model_init.")
    if config is None:
        return next(kind for kind in OBJECTIVES if kind.name == (name or CausalLM.name))
    saved_as = "".join(config.architectures or ())
    loading = [kind for kind in OBJECTIVES if config.model_type in kind.model_types]
    if not loading and hasattr(config, "auto_map"):  # A model with code of its own may be of any kind.
        loading = OBJECTIVES
    fitting = [kind for kind in loading if kind.accepts(config, model) and (name or not kind.needs_naming)]
    if name == CausalLM.name and ImageTextToText in fitting:  # Any vision-language model can learn from text alone.
        return CausalLM
    by_head = [kind for kind in fitting if kind.architecture and kind.architecture in saved_as]
    if name is not None:
        fitting = [kind for kind in fitting if kind.name == name]
    elif by_head or any(head in saved_as for head in _TASK_HEADS):
        fitting = by_head
    if not fitting:
        what = f"cannot be trained as {name}" if name else "has no built-in objective"
        raise InputError(
            f"{config.name_or_path}: a {saved_as or config.model_type} model {what}. "
            "Choose another model or objective, or give its loss as row_loss."
        )
    return fitting[0]


def _check_settings(chosen: type[Objective], args: RetentionConfig) -> None:
    for setting in dict.fromkeys(setting for kind in OBJECTIVES for setting in kind.settings):
        if getattr(args, setting) and setting not in chosen.settings:
            takers = " and ".join(kind.description or kind.name for kind in OBJECTIVES if setting in kind.settings)
            raise InputError(f"{setting} is for {takers}, and the objective is {chosen.name}. Remove it.")


def check_objective_name(name: str | None) -> None:
    names = [kind.name for kind in OBJECTIVES]
    if name is not None and name not in names:
        raise InputError(f'objective cannot be "{name}". {suggest(str(name), names)}')


def hosts_objective(model: Any, processor: Any) -> str | None:
    """Return the objective that another trainer's choice of processor implies, if it implies one."""
    reads_images = isinstance(processor, ProcessorMixin) and hasattr(processor, "image_processor")
    return ImageTextToText.name if reads_images and model.can_generate() else None
