"""A recipe file and its flags, as one checked object."""

from pathlib import Path

from ...checkpoint.hub import repo_name
from ...errors import InputError
from ...modeling.loading import locate_model
from ...recipe import Recipe, default_protection, old_model_of
from ...stages.stage_state import stage_folder
from .parts import read_benchmarks, read_config, read_lora, read_protect, read_row_loss, read_source, setting_types
from .required import require_keys
from .stages import read_stages
from .tree import Node, read_tree

_PARTS = ("model_name_or_path", "train", "protect", "eval", "stages", "lora", "row_loss", "benchmarks")


def recipe_keys() -> list[str]:
    return [*_PARTS, *setting_types()]


def load_recipe(path: Path | None, flags: list[str]) -> Recipe:
    """Read and check a recipe for training. Its paths are relative to it, and those in flags to the working folder."""
    require_keys(tree := read_tree(path, flags), "train", {})
    return recipe_of(tree)


def cache_folder_of(tree: Node) -> Path:
    given = tree.entries("the recipe", recipe_keys())
    settings = {key: node for key, node in given.items() if key == "reference_cache_dir"}
    return read_config(settings, tree.place, has_eval=False).cache_folder


def recipe_of(tree: Node, old: str | None = None, new: str | None = None, only_judges: bool = False) -> Recipe:
    """Return the checked recipe. If it names no model, it gets `old`, or else the base of the adapter `new`.

    A command that `only_judges` needs no protected task beside benchmarks.
    """
    given = tree.entries("the recipe", recipe_keys())
    parts = {key: node for key in _PARTS if (node := given.get(key)) and not node.is_null}
    settings = {key: node for key, node in given.items() if key in setting_types()}
    protect, stages = read_protect(parts.get("protect")), []
    if "stages" in parts:
        for key in parts.keys() & {"train", "eval"}:
            raise InputError(f"{parts[key].place}: {key} cannot stand beside stages. Move it into a stage.")
        stages = read_stages(parts["stages"], settings)
        stages[0].protect = protect | stages[0].protect
        # Each stage has a folder of its own, and resumes there automatically.
        for number, stage in enumerate(stages, 1):
            stage.args.hub_model_id = repo_name(stage.args)
            stage.args.output_dir = str(stage_folder(Path(stage.args.output_dir), number))
            stage.args.resume_from_checkpoint = not stage.args.overwrite_output_dir
            stage.args.overwrite_output_dir = True
    args = read_config(settings, tree.place, has_eval=bool(stages) or "eval" in parts)
    if named := parts.get("model_name_or_path"):
        model = locate_model(named.typed("model_name_or_path", str), named.folder)
    else:
        model = old_model_of(old, new or args.output_dir, args)
    return Recipe(
        args=args,
        model=model,
        train=read_source(parts["train"], "train") if "train" in parts else None,
        eval=read_source(parts["eval"], "eval") if "eval" in parts else None,
        protect=protect
        if protect or stages
        else default_protection(model, args, only_judges and "benchmarks" in parts),
        benchmarks=read_benchmarks(parts.get("benchmarks")),
        stages=stages,
        lora=read_lora(parts["lora"]) if "lora" in parts else None,
        row_loss=read_row_loss(parts["row_loss"]) if "row_loss" in parts else None,
        scripts=[
            tree.place,
            *(str(node.folder / str(node.value)) for key, node in parts.items() if key == "row_loss"),
        ],
    )
