"""How a kind of model is loaded, given an adapter and saved. The defaults suit a plain Transformers model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch.nn import Module
from transformers import AutoTokenizer

from ..errors import InputError
from ..modeling.loading import ModelSource


class ModelHooks:
    """The part of `Objective` that handles the model itself."""

    model_class: Any
    processor_class: ClassVar[Any] = AutoTokenizer
    peft_task: ClassVar[str | None] = None
    processor: Any
    #: What `compare_with` has found that the new model does in another way, besides what its processor does.
    new_differences: Sequence[str] = ()

    def meet(self, model: Any) -> None:
        """Read what the rows depend on from the old model or its `ModelSource`, such as files stored with it."""
        return

    def meet_host(self, trainer: Any) -> None:
        """Give another trainer, which encodes the target itself, what the model needs of that encoding."""
        return

    def class_for(self, source: ModelSource) -> Any:
        """Return the class to load `source` as. An old and a new model may differ in it."""
        return self.model_class

    def load(self, source: ModelSource) -> Any:
        return source.with_adapter(source.load_base(self.class_for(source)))

    def adapt(self, model: Any) -> None:
        """Change a loaded model as the target needs, by growing its head, say. Runs before a new adapter is added."""
        return

    def adapt_processor(self, processor: Any) -> None:
        """Give a tokenizer or processor that is to be saved the settings that the rows are encoded with."""
        return

    def complete_adapter(self, model: Any) -> None:
        """Make trainable what the adapter of `model` lacks to learn the target. No output may change."""
        return

    def review_adapter(self, model: Any) -> list[str]:
        """Return what the user should know about the adapter that `model` has."""
        return []

    def modules_to_save(self, model: Any) -> list[str]:
        """Return the names to add to PEFT's `modules_to_save`, such as a classifier's head."""
        return []

    def extra_trainable_module(self, model: Any) -> Module | None:
        """Return what `adapt` has added that trains along with an adapter, and that `save` writes."""
        return None

    def save(self, model: Any, folder: Path) -> None:
        """Write what `save_pretrained` leaves out."""
        return

    def finish_saving(self, model: Any, folder: Path) -> None:
        """Correct what `Trainer` has saved of the final model."""
        return

    def resume(self, model: Any, checkpoint: Path) -> None:
        """Read back from a checkpoint what `save` wrote of the run's progress."""
        return

    def mark_learnt(self) -> None:
        """Count what `adapt` added as part of the old model from now on."""
        return

    def continue_from(self, earlier: "ModelHooks") -> None:
        """Count what an earlier stage adds, such as its new classes, as part of the old model."""
        return

    def compare_with(self, new: ModelSource, old_name: str) -> None:
        """Get ready to read `new` as well as the old model, or refuse it if their losses are not of the same thing."""
        ours, theirs = (
            getattr(one, "tokenizer", one) for one in (self.processor, new.processor(self.processor_class))
        )
        both_tokenise = hasattr(ours, "get_vocab") and hasattr(theirs, "get_vocab")
        if both_tokenise and not ours.get_vocab().items() <= theirs.get_vocab().items():
            raise incomparable(new, "tokenizer is not that", old_name)


def incomparable(new: ModelSource, difference: str, old_name: str) -> InputError:
    return InputError(
        f"{new.name}: its {difference} of {old_name}, so their losses cannot be compared. "
        "Judge a model that was trained from that one, or name its own with --old."
    )
