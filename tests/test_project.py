"""The project as a whole: its layers, its recipes and its installation."""

import ast
import inspect
import os
import re
import shutil
import site
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import retention_trainer
from retention_trainer import optim
from retention_trainer.cli.recipes.load import load_recipe
from retention_trainer.data.sources import Source
from retention_trainer.objectives.base import Objective
from retention_trainer.objectives.registry import OBJECTIVES

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "retention_trainer"
LAYERS = [
    "__init__",
    "__main__",
    "integrations",
    "cli",
    "repairing",
    "comparison",
    "served",
    "stages",
    "workflow",
    "recipe",
    "trainer",
    "mixin",
    "saving",
    "finishing",
    "callbacks",
    "run",
    "evaluation",
    "training",
    "checkpoint",
]
LAYERS += ["reference", "migrations", "tasks", "report", "objectives", "modeling", "data", "config", "optim"]
LAYERS += ["run_warnings", "errors", "secrets", "text", "version"]


def run(*command, **kwargs):
    result = subprocess.run(command, capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stderr
    return result.stdout


def imported_files(path):
    """The package's files that `path` imports, at any depth of its code."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom | ast.Import):
            assert not re.match(r"(from|import) trl\b", ast.unparse(node)), "TRL is optional"
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                candidates = (base / f"{alias.name}.py", base.with_suffix(".py"), base / "__init__.py")
                yield next(filter(Path.exists, candidates))


def test_imports_run_one_way_and_never_in_a_circle():
    imports = {path: set(imported_files(path)) for path in PACKAGE.rglob("*.py")}

    def layer(path):
        return LAYERS.index(path.relative_to(PACKAGE).with_suffix("").parts[0])

    assert not [(path, other) for path, others in imports.items() for other in others if layer(other) < layer(path)]
    TopologicalSorter(imports).prepare()


def test_no_error_is_swallowed_without_a_word():
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        assert "suppress(" not in source, f"{path}: use errors.ignoring"
        for handler in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ExceptHandler)):
            is_told = re.search(r"\b(raise|logger|warnings)\b", ast.unparse(handler))
            assert handler.name or is_told, f"{path}, line {handler.lineno}: use errors.ignoring"


def test_only_the_objectives_know_a_kind_by_its_class():
    kinds = {inspect.getfile(base) for kind in OBJECTIVES for base in kind.__mro__ if issubclass(base, Objective)}
    kinds.remove(inspect.getfile(Objective))
    outside = [path for path in PACKAGE.rglob("*.py") if "objectives" not in path.parts]
    assert not [(path, other) for path in outside for other in imported_files(path) if str(other) in kinds]


@pytest.mark.parametrize("package", [retention_trainer, optim], ids=lambda package: package.__name__)
def test_every_export_is_documented_with_an_example(package):
    for name in package.__all__:
        assert re.search(r"(Args|Attributes):.*Example:", getattr(package, name).__doc__, re.DOTALL), name


@pytest.mark.slow
def test_help_and_optim_do_not_import_transformers():
    code = "import sys, retention_trainer.cli, retention_trainer.optim.methods; print('transformers' in sys.modules)"
    assert run(sys.executable, "-c", code).strip() == "False"


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*/recipe*.yaml")), ids=lambda path: path.parent.name)
def test_every_recipe_loads(path):
    recipe = load_recipe(path, [])
    assert recipe.stages or (recipe.train and recipe.protect)


def test_the_quick_start_has_its_data():
    recipe = load_recipe(ROOT / "recipes" / "quickstart" / "recipe.yaml", [])
    for source in [recipe.train, recipe.eval, *(Source(task.path, name) for name, task in recipe.protect.items())]:
        assert len(list(source.examples())) >= 50


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["wheel", "git"])
def test_an_installed_package_trains_outside_the_checkout(make_recipe, tmp_path, kind):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "retention_trainer", source / "retention_trainer", ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    # It borrows this environment's libraries. A path does not bring the editable install of the checkout with it.
    (next(environment.glob("lib/*/site-packages")) / "libraries.pth").write_text("\n".join(site.getsitepackages()))
    python, options = environment / "bin" / "python", ["--no-deps", "--no-build-isolation", "--no-index"]
    if kind == "wheel":
        run(python, "-m", "pip", "wheel", *options, "--wheel-dir", tmp_path, source, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
            run(*git, *command)
        package = f"git+{source.as_uri()}"
    run(python, "-m", "pip", "install", *options, "--ignore-installed", "--no-compile", package, cwd=tmp_path)
    shutil.rmtree(source)

    outside = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    assert str(environment) in run(python, "-c", "import retention_trainer as r; print(r.__file__)", **outside)
    assert len(list(environment.rglob("data/starter/*.jsonl"))) == 9
    launcher = [python, "-m", "accelerate.commands.launch", "--num_processes", "1", "-m", "retention_trainer"]
    command = [environment / "bin" / "retention-trainer"] if kind == "wheel" else launcher
    assert "Verdict:" in run(*command, "train", make_recipe(compared_answers=2, max_steps=1).name, **outside)
    assert (tmp_path / "run" / "model.safetensors").exists()
