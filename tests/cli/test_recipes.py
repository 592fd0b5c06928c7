from pathlib import Path

import pytest

from retention_trainer import InputError
from retention_trainer.cli.recipes.load import load_recipe
from retention_trainer.cli.recipes.tree import MAX_CHARACTERS, MAX_DEPTH, MAX_VALUES, read_tree

RECIPE = """\
model_name_or_path: org/model
train: data/train.jsonl
protect:
  no: a.jsonl
  2024: &shared {path: org/set:main@test, tolerance: 1e-1, columns: {prompt: 1}}
  on: {<<: *shared, tolerance: 0.3}
lora: {r: 4, target_modules: [q_proj, v_proj]}
output_dir: out
learning_rate: 1e-4
save_strategy: no
"""


@pytest.fixture
def load(tmp_path):
    def load(*flags, text=RECIPE):
        (tmp_path / "recipe.yaml").write_text(text, encoding="utf-8-sig")
        return load_recipe(tmp_path / "recipe.yaml", list(flags))

    return load


def test_values_get_their_settings_types_and_names_stay_as_typed(load):
    recipe = load()
    assert (recipe.args.learning_rate, recipe.args.save_strategy, recipe.model) == (1e-4, "no", "org/model")
    assert {name: task.tolerance for name, task in recipe.protect.items()} == {"no": None, "2024": 0.1, "on": 0.3}
    assert (recipe.protect["on"].path, recipe.protect["on"].columns) == ("org/set:main@test", {"prompt": "1"})
    assert (recipe.lora.r, recipe.lora.target_modules) == (4, {"q_proj", "v_proj"})


def test_data_may_be_a_list_or_a_glob_in_the_recipe_or_in_flags(load, tmp_path):
    text = RECIPE.replace("data/train.jsonl", "[a.csv.gz, org/set, 'parts/*', book.xlsx@New]")
    paths = [str(tmp_path / "a.csv.gz"), "org/set", str(tmp_path / "parts/*"), str(tmp_path / "book.xlsx@New")]
    assert load("--train.columns.prompt", "q", text=text).train.rows == paths
    recipe = load("--train", "a.csv", "b.csv", "--eval", "[c.csv, d.csv]", "--protect.no.watch", "e.csv", "f.csv")
    assert (recipe.train.rows, recipe.eval.rows) == (["a.csv", "b.csv"], ["c.csv", "d.csv"])
    assert recipe.protect["no"].watch == ["e.csv", "f.csv"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_recipe_is_decoded_as_data_is(tmp_path, encoding):
    (tmp_path / "recipe.yaml").write_bytes("train: café.csv\r\nnote: |\r\n  a\r\n  b\r\n".encode(encoding))
    assert read_tree(tmp_path / "recipe.yaml", []).untyped() == {"train": "café.csv", "note": "a\nb\n"}


def test_flags_override(load):
    recipe = load(
        *("--method", "none", "--max-steps=1e3", "--overwrite_output_dir", "--lora.r", "2", "--gamma_prime", "null"),
        *("--protect.no.allow", "-0.1", "--model_init_kwargs", "{dtype: bfloat16}", "--run_name", "007"),
    )
    args = recipe.args
    assert (args.method, args.max_steps, args.overwrite_output_dir, args.gamma_prime) == ("none", 1000, True, None)
    assert (args.model_init_kwargs, args.run_name) == ({"dtype": "bfloat16"}, "007")
    assert (recipe.lora.r, recipe.protect["no"].allow) == (2, -0.1)
    assert load("--lora", "null").lora is None


def test_paths_are_relative_to_where_they_were_written(load, tmp_path):
    recipe = load("--eval", "test.jsonl", "--protect.no.eval", "b.jsonl")
    written = [recipe.train.rows, recipe.args.output_dir, recipe.protect["no"].path]
    assert list(map(Path, written)) == [tmp_path / "data/train.jsonl", tmp_path / "out", tmp_path / "a.jsonl"]
    assert (recipe.eval.rows, recipe.protect["no"].eval) == ("test.jsonl", "b.jsonl")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("learning_rat: 1", 'line 11: unknown key "learning_rat".*Did you mean "learning_rate"'),
        ("output_dir: b", 'line 11: "output_dir" is given twice'),
        ("max_steps: many", "line 11: max_steps cannot be 'many'. Give a whole number"),
        ("max_steps: 1.5", "line 11: max_steps cannot be 1.5"),
        ("method: sonnex", 'line 11: method cannot be "sonnex". Did you mean "sonex"'),
        ("tolerance: 0", "line 11: tolerance is 0.0. Set it to a number above 0"),
        ("gamma: nan", "line 11: gamma is nan"),
        ("optim: adamm", "line 11: adamm is not a valid"),
        ("deepspeed: ds.json\nuse_cpu: true", "DeepSpeed needs GPUs"),
        ("eval: {path: a.csv, split_by: b}", 'line 11: unknown key "split_by" in eval'),
        ("a: b: c", "line 11: not valid YAML"),
        ("seed:\xa01\nbf16: no", "retype the no-break space on line 11"),
        ("fsdp_config: &a [*a]", "Simplify it"),
    ],
)
def test_bad_lines(load, line, message):
    with pytest.raises(InputError, match=message):
        load(text=RECIPE + line)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--lora.rank", "3"], '--lora.rank: unknown key "rank" in lora'),
        (["--protect.no.tolerence", "3"], 'Did you mean "tolerance"'),
        (["--protect.typo.tolerance", "3"], 'task "typo" has no path'),
        (["--protect.no.answers", "own"], "Use one of: given, model"),
        (["--output_dir", "null"], '"output_dir" is missing'),
        (["--seed", "1", "2"], '"2" follows no flag'),
    ],
)
def test_bad_flags(load, flags, message):
    with pytest.raises(InputError, match=message):
        load(*flags)


def nested(depth):
    return "a: " + "[" * depth + "]" * depth


def test_a_recipe_may_nest_up_to_the_limit(tmp_path):
    (tmp_path / "recipe.yaml").write_text(nested(MAX_DEPTH))
    assert str(read_tree(tmp_path / "recipe.yaml", []).untyped()).count("[") == MAX_DEPTH


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 10}]\n" for n in range(15))


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (nested(MAX_DEPTH + 1), [], "20 levels"),
        (nested(1_000_000), [], "20 levels"),
        (RECIPE, ["--fsdp_config" + ".a" * 2000, "1"], "20 levels"),
        (f"a: [{'1,' * (2 * MAX_VALUES)}]", [], "more than 200,000 values"),
        (ALIASES, [], "more than 200,000 values"),
        ("#" * (MAX_CHARACTERS + 1), [], "more than 10,000,000 characters"),
    ],
    ids=["deep", "very deep", "deep flag", "many values", "aliases", "long"],
)
def test_limits(load, text, flags, message):
    with pytest.raises(InputError, match=message):
        load(*flags, text=text)
