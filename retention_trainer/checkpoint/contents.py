"""The names of the files that make up a result. A name with `*` in it is a glob."""

from collections.abc import Iterable
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from ..modeling.adapter_base import BASE_NAME
from ..modeling.loading import CLASSES_NAME
from ..modeling.sentence_transformers import INPUT_SETTINGS_NAME, MODEL_SETTINGS_NAME, MODULES_NAME
from ..report.results import REPORT_NAME

#: Where a finished stage keeps the tasks that it hands on.
FOLDER_NAME = "protected"
INDEX_NAME, ROWS_NAME = "tasks.json", "rows.arrow"
PAGE_NAME = "retention.html"
#: What saving a model writes, or loading one reads.
MODEL_FILES = (
    *("config.json", "generation_config.json", "adapter_config.json", BASE_NAME, CLASSES_NAME, TRAINING_ARGS_NAME),
    *("model.safetensors", "model-*-of-*.safetensors", "model.safetensors.index.json"),
    *("adapter_model.safetensors", "class_heads.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "vocab.json"),
    *("merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *(MODULES_NAME, INPUT_SETTINGS_NAME, MODEL_SETTINGS_NAME),
    *("*_Pooling/config.json", "*_Normalize/config.json", "*_Dense/config.json", "*_Dense/model.safetensors"),
)
#: What `Trainer`, FSDP and DeepSpeed put beside the model in a checkpoint.
TRAINING_FILES = (
    *(TRAINER_STATE_NAME, "optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state.pth", "rng_state_[0-9]*.pth"),
    *("optimizer.bin", "pytorch_model_fsdp.bin", "*_0/*.distcp", "*_0/.metadata"),
    *("global_step*/*_states.pt", "latest", "zero_to_fp32.py", "zero_to_torch.py", "denominators.safetensors"),
)
REPORT_FILES = (REPORT_NAME, PAGE_NAME)
STAGE_FILES = (f"{FOLDER_NAME}/{INDEX_NAME}", f"{FOLDER_NAME}/{ROWS_NAME}")


def named_in(folder: Path, names: Iterable[str]) -> list[Path]:
    """Return the paths in `folder` that have one of these names, whatever they hold. Broken links count."""
    found = (path for name in names for path in (folder.glob(name) if "*" in name else [folder / name]))
    return [path for path in found if path.is_symlink() or path.exists()]
