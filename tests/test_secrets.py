import copy
import shlex

import pytest
import torch

from retention_trainer import RetentionConfig
from retention_trainer.cli import main
from retention_trainer.secrets import without_secrets

from . import tiny


def test_a_token_works_and_is_copied_but_is_never_shown_or_stored(tmp_path):
    args = RetentionConfig(tmp_path, hub_token="hf_one", model_init_kwargs={"adapter_kwargs": {"token": "hf_two"}})
    for own in (args, copy.copy(args), copy.deepcopy(args)):
        assert f"{own.hub_token} {own.model_init_kwargs['adapter_kwargs']['token']}" == "hf_one hf_two"
    torch.save(args, tmp_path / "args.bin")
    shown = f"{args} {args!r} {args.to_json_string()}".encode() + (tmp_path / "args.bin").read_bytes()
    assert b"hf_one" not in shown and b"hf_two" not in shown
    assert torch.load(tmp_path / "args.bin", weights_only=False).hub_token is None


def test_a_token_that_is_set_after_the_trainer_is_made_is_not_stored(make_trainer, tmp_path):
    trainer = make_trainer()
    trainer.args.hub_token = "hf_late"
    trainer.save_model(tmp_path / "elsewhere")
    assert b"hf_late" not in (tmp_path / "elsewhere" / "training_args.bin").read_bytes()


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("train --hub_token hf_a --max_new_tokens 8", "train --hub_token <HIDDEN> --max_new_tokens 8"),
        ("--model_init_kwargs.token=hf_a recipe.yaml", "--model_init_kwargs.token=<HIDDEN> recipe.yaml"),
        ("--processor_kwargs '{token: hf_a}' --train token", "--processor_kwargs <HIDDEN> --train token"),
    ],
)
def test_the_command_that_goes_on_hides_a_token(given, shown):
    assert without_secrets(shlex.split(given)) == shown.split()


def test_init_writes_no_token_into_the_recipe(old_model, tmp_path):
    tiny.write_jsonl(tmp_path / "new.jsonl", tiny.skill_rows("new")[:8])
    flags = ["--model_name_or_path", old_model, "--train", str(tmp_path / "new.jsonl"), "--hub_token", "hf_one"]
    assert main(["init", str(tmp_path / "recipe.yaml"), *flags, "--model_init_kwargs.token", "hf_one"]) == 0
    assert "hf_one" not in (tmp_path / "recipe.yaml").read_text()
