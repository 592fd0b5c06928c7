"""The capability of a model to answer one input in several ways, as Whisper transcribes, translates or gives times."""

from collections.abc import Sequence

#: The key in `Example.template_kwargs` that asks for a mode.
MODE = "mode"


class HasModes:
    """A model that writes, whose `encode_prompt` reads an example's `MODE`."""

    #: The modes that it has besides the one that a row's own answer is in.
    modes: Sequence[str] = ()
