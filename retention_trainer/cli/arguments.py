"""The commands and their arguments."""

import argparse
import re
from pathlib import Path

from ..version import __version__

#: The settings that `--help` shows, by flag. The API's page has all.
_SETTINGS = {
    "model_name_or_path NAME": "the model to start from: a hub id or a folder",
    "train FILE": "the rows to learn",
    "eval FILE": "held-out rows of those, to measure what was learnt",
    "protect.NAME FILE": "rows of something to keep; a chat or base language model needs none",
    "protect.NAME.split_by COLUMN": "make a task of each value, such as each label",
    "protect.NAME.eval FILE": "the task's held-out rows, in place of a fifth of its own",
    "benchmarks.NAME FILE": "rows that are judged, and never trained on",
    "output_dir FOLDER": "gets the model and the report",
    "lora.r 16": "train a LoRA adapter; --lora.target_modules all-linear adapts every layer",
    "method auto": "how tasks are protected; none is plain fine-tuning",
    "flip_tolerance 0.01": "the share of held-out rows that may lose a prediction",
    "tolerance 0.05": "the rise in a task's loss that still counts as kept",
    "max_new_tokens 64": "how much of each answer is protected and compared; 2048 for a model that thinks",
    "max_checked_rows N": "the most rows of each task that are judged",
    "stop_check_early false": "read every row, even once the verdict is plain",
    "served_model_name NAME": "the model to ask for, if a server has several",
    "reference_cache_dir FOLDER": "where the old model's answers and scores are kept",
    "learning_rate RATE": "as in TrainingArguments, like --max_steps, --bf16 and its other keys",
    "resume_from_checkpoint": "go on with the run in output_dir",
    "overwrite_output_dir": "replace the run in output_dir",
}
_JUDGES = "protect benchmarks flip_tolerance tolerance max_new_tokens"
_TRAINS = f"train eval output_dir method learning_rate resume_from_checkpoint overwrite_output_dir {_JUDGES}"
#: The keys of `_SETTINGS` that each command heeds.
_KEYS = {
    "train": f"model_name_or_path lora {_TRAINS}",
    "repair": _TRAINS,
    "check": f"eval max_checked_rows stop_check_early served_model_name {_JUDGES}",
    "merge": f"max_checked_rows {_JUDGES}",
    "prepare": "model_name_or_path train protect lora max_new_tokens reference_cache_dir",
    "init": "model_name_or_path train eval protect output_dir lora",
}
_MORE = "RECIPE is a YAML file of the same keys, and a flag wins over it. docs/api.md lists them all."
_VERDICT_CODES = "0 kept, 2 bad input, 3 forgot, 4 unsure"
_TRAINING_CODES = "0 finished, 2 bad input, 130 or 143 interrupted"


def _settings_of(command: str) -> str:
    own = (flag for flag in _SETTINGS if re.split("[. ]", flag)[0] in _KEYS[command].split())
    return "\n".join(["settings:", *(f"  --{flag:<30}{_SETTINGS[flag]}" for flag in own), "", _MORE])


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="retention-trainer", description="Fine-tune a model without forgetting, and see what was kept."
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, prog=parser.prog)

    def add_command(name: str, summary: str, exit_codes: str, recipe: str = "[RECIPE]") -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            usage=f"%(prog)s {recipe} [options] [--SETTING VALUE ...]",
            description=f"{summary}\nExit codes: {exit_codes}.",
            epilog=_settings_of(name),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )

    check = add_command("check", "Find what a fine-tuned model or adapter forgot.", _VERDICT_CODES)
    repair = add_command("repair", "Train back what a fine-tuned model or adapter forgot.", _TRAINING_CODES)
    for command in (check, repair):
        command.add_argument(
            "--old", metavar="PATH", help="the model before (default: the recipe's, or an adapter's base)"
        )
    repair.add_argument("--new", metavar="PATH", help="the fine-tuned model or adapter")
    summary = (
        "the fine-tuned model or adapter, a GGUF file, or an OpenAI-compatible server's URL, with any key in "
        "RETENTION_API_KEY (default: output_dir); repeat it to compare several"
    )
    check.add_argument("--new", metavar="PATH", action="append", help=summary)
    summary = "write the report to this .json or .html file; several are numbered, as in report-1.json"
    check.add_argument("--report", metavar="PATH", type=Path, help=summary)
    train = add_command("train", "Fine-tune without forgetting, and report what was kept.", _TRAINING_CODES)
    for command in (train, check, repair):
        summary = "show the tasks, their rows and the cost; load no weights"
        command.add_argument("--dry_run", "--dry-run", action="store_true", help=summary)
    add_command("init", "Write a commented recipe for a model and a file.", "0 written, 2 bad input", "RECIPE")
    summary = "Have the old model answer and score the protected rows, ahead of training."
    add_command("prepare", summary, "0 finished, 2 bad input")
    merge = add_command("merge", "Save an adapter merged into its model, and judge that.", _VERDICT_CODES)
    merge.add_argument("--to", metavar="PATH", type=Path, required=True, help="a new folder for the model and report")
    merge.add_argument("--new", metavar="PATH", help="the adapter (default: output_dir)")
    cache = commands.add_parser(
        "cache",
        help=(summary := "Show what the cache holds of your rows and of the old models' scores, or clear it."),
        usage="%(prog)s [RECIPE] [--clear] [--reference_cache_dir FOLDER]",
        description=f"{summary} A recipe gives its own reference_cache_dir.",
        allow_abbrev=False,
    )
    cache.add_argument("--clear", action="store_true", help="delete it; do so between runs")
    return parser


def split_recipe(words: list[str]) -> tuple[Path | None, list[str]]:
    """Return the recipe among the words that `argparse` left, if there is one, and the flags.

    It can only be the first word that is no flag. After a flag that may take a value, it has to be a YAML file.
    """
    for index, word in enumerate(words):
        if not word.startswith("--"):
            flag = words[index - 1] if index else "="
            is_recipe = "=" in flag or (word.endswith((".yaml", ".yml")) and not flag.startswith("--benchmarks"))
            return (Path(word), words[:index] + words[index + 1 :]) if is_recipe else (None, words)
    return None, words
