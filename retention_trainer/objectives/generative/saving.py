"""What a model that writes answers is saved with besides its weights, so that it answers elsewhere as it does here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from transformers.utils import GENERATION_CONFIG_NAME

#: What a processor stores beside its tokenizer.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def set_chat_template(processor: Any, template: str) -> None:
    """Make `template`, which is Jinja or the name of one of the processor's own, its default."""
    own = processor.chat_template
    default = own | {"default": own[template]} if isinstance(own, dict) and template in own else template
    processor.chat_template = getattr(processor, "tokenizer", processor).chat_template = default


def configured_stops(model: Any) -> list[int]:
    stops = model.generation_config.eos_token_id
    return [stop for stop in (stops if isinstance(stops, list) else [stops]) if stop is not None]


def save_generation_config(model: Any, end_ids: Sequence[int], folder: Path) -> None:
    """Add `end_ids` to the model's stop tokens, and write its generation config, which an adapter would leave out."""
    config, stops = model.generation_config, configured_stops(model)
    if not set(end_ids) <= set(stops):
        config.eos_token_id = list(dict.fromkeys([*stops, *end_ids]))
    # Many published configs have an unused setting, such as a temperature without sampling. `save_pretrained` refuses
    # such a config once it is edited, and `Trainer` edits its token ids. Reloading it makes it count as unedited.
    config.to_json_file(folder / GENERATION_CONFIG_NAME)
    model.generation_config = type(config).from_pretrained(folder)
