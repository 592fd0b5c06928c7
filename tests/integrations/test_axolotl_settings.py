"""Reading an axolotl config, which needs no axolotl."""

from pathlib import Path

import pytest
import yaml

from retention_trainer import InputError
from retention_trainer.cli.recipes.load import load_recipe
from retention_trainer.integrations.axolotl_settings import mixin_arguments

ROOT = Path(__file__).parents[2]
PROTECT = {"protect": {"general": "starter"}}


def test_protect_and_benchmarks_mean_what_they_do_in_a_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = """
protect:
  general: starter:code
  2024: [a.jsonl, b.jsonl]
  maths: {path: m.jsonl, tolerance: 1e-2, checks: [stops], columns: {prompt: "007", notes: null}, eval: null}
benchmarks:
  exam: {path: exam.jsonl, max_rows: 20}
"""
    (path := Path("recipe.yaml")).write_text(f"{text}model_name_or_path: org/model\ntrain: new.jsonl\noutput_dir: run")
    recipe, arguments = load_recipe(path, []), mixin_arguments(yaml.safe_load(text))
    assert (arguments["protected_datasets"], arguments["benchmarks"]) == (recipe.protect, recipe.benchmarks)
    assert recipe.protect["maths"].tolerance == 0.01 and recipe.protect["maths"].columns["prompt"] == "007"


def test_retention_gets_axolotls_settings_unless_it_has_its_own():
    config = PROTECT | {"sequence_len": 512, "revision_of_model": "v2", "chat_template_kwargs": {"a": False}}
    shared = {"max_length": 512, "model_init_kwargs": {"revision": "v2"}, "chat_template_kwargs": {"a": False}}
    assert mixin_arguments(config)["retention_kwargs"] == shared
    own = mixin_arguments(config | {"retention": {"max_length": 64, "tolerance": "1e-2", "finish": False}})
    assert own["retention_kwargs"] == shared | {"max_length": 64, "tolerance": 0.01, "finish": False}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"protect": None}, '"protect" is missing'),
        ({"protect": {}}, '"protect" is missing'),
        ({"protect": "old.jsonl"}, "protect must be a mapping"),
        ({"protect": {"old": {"path": "old.jsonl", "tolerence": 1}}}, 'unknown key "tolerence" in task "old"'),
        ({"retention": {"learning_rate": 1}}, 'unknown key "learning_rate" in retention'),
        ({"retention": {"tolerance": "low"}}, "tolerance cannot be 'low'"),
        ({"rl": "dpo"}, "rl needs a trainer that the plugin does not protect"),
        ({"reward_model": True}, "reward_model needs a trainer"),
        ({"trainer_cls": "mine.Trainer"}, "trainer_cls needs a trainer"),
        ({"relora": True}, "relora changes weights outside"),
        ({"lora_qkv_kernel": True}, "lora_qkv_kernel bypasses"),
        ({"context_parallel_size": 2}, "context_parallel_size is not supported"),
    ],
)
def test_a_config_that_would_not_be_protected_is_refused(keys, message):
    with pytest.raises(InputError, match=f"^config.yaml: {message}"):
        mixin_arguments(PROTECT | {"axolotl_config_path": "config.yaml", "tensor_parallel_size": 1} | keys)


def test_the_recipe_has_its_data():
    config = yaml.safe_load((ROOT / "recipes" / "axolotl" / "config.yaml").read_text(encoding="utf-8"))
    paths = [
        config["datasets"][0]["path"],
        *mixin_arguments(config)["protected_datasets"]["general"].path,
    ]
    assert [(ROOT / path).is_file() for path in paths] == [True] * 5
