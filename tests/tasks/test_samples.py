"""The starter set of a base model: text that the old model samples."""

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import LlamaConfig, LlamaForCausalLM

import retention_trainer
from retention_trainer import ProtectedTask, Report
from retention_trainer.cli import main
from retention_trainer.errors import InputError
from retention_trainer.objectives.capabilities import BY_SEED, WITH_SCORES
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.objectives.rows import Row
from retention_trainer.tasks.inputs import Inputs

from .. import tiny

FEW = {"protected_datasets": {"own": ProtectedTask("starter", max_rows=100)}}


def held_out(trainer):
    return trainer._run.old_results(trainer.model, has_trained=False).tasks


def texts(rows):
    return [row.answer_ids for row in rows]


def test_samples_follow_the_whole_distribution_whatever_the_model_ships_with(tokenizer, make_config):
    model = tiny.make_model(tokenizer, initializer_range=0.1).eval()
    model.generation_config.update(do_sample=True, top_k=5, top_p=0.5, temperature=0.1)
    objective, start = CausalLM(tokenizer, model.config, make_config(max_new_tokens=1)), tokenizer.bos_token_id
    drawn = objective.generate(model, [Row.to_sample(start, seed) for seed in range(8000)], {BY_SEED: True})
    expected = model(torch.tensor([[start]])).logits[0, 0].double().softmax(-1).detach().numpy()
    assert chisquare(np.bincount(np.ravel(drawn), minlength=len(expected)), 8000 * expected).pvalue > 0.001


def test_a_sample_depends_on_its_seed_alone_and_leaves_other_tasks_as_they_were(make_trainer, tmp_path, monkeypatch):
    prompts = {"first": [{"prompt": row["prompt"]} for row in tiny.unseen_rows("first", 40)]}
    mixed = {"protected_datasets": FEW["protected_datasets"] | prompts}
    samples, answers = map(texts, held_out(make_trainer(trainer=mixed)))
    assert len(set(map(tuple, samples))) > 5  # The model knows few texts.
    other = {"reference_cache_dir": str(tmp_path / "other"), "generation_batch_size": 3, "seed": 1}
    assert texts(held_out(make_trainer(trainer=FEW, generation_kwargs={"top_k": 2}, **other))[0]) == samples
    assert texts(held_out(make_trainer(trainer={"protected_datasets": prompts}, **other))[0]) == answers
    monkeypatch.setattr(CausalLM, "generate", None)
    assert texts(held_out(make_trainer(trainer=FEW))[0]) == samples


def test_a_run_writes_only_the_samples_that_it_draws_and_follows_none(make_trainer, monkeypatch):
    written, generate = [], CausalLM.generate

    def recording(self, model, rows, decoding=None):
        written.extend((row.seed, decoding) for row in rows if row.seed is not None)
        return generate(self, model, rows, decoding)

    monkeypatch.setattr(CausalLM, "generate", recording)
    arguments = {"protected_datasets": {"own": "starter"}}
    trainer = make_trainer(trainer=arguments, max_new_tokens=4, max_whole_answer_tokens=32, compared_answers=10)
    trainer.train()
    (task,) = trainer.check().tasks
    # The held-out rows, half as many as four steps of eight rows, and the validation rows.
    assert len(dict(written)) == len(written) == 300 + 16 + 300
    assert all(decoding == {BY_SEED: True, WITH_SCORES: True} for _, decoding in written)
    assert task.flips.rows == 300 and task.distance and not (task.answers or task.checks or task.cut_answers)


def test_the_verdict_compares_the_likeliest_tokens_and_not_the_sampled_ones(
    old_model, tuned_model, make_trainer, make_config
):
    assert retention_trainer.check(old_model, old_model, args=make_config()).verdict == "kept"
    args = make_config(stop_check_early=False)
    (task,) = retention_trainer.check(old_model, tuned_model(False), args=args).tasks
    models = [LlamaForCausalLM.from_pretrained(folder) for folder in (old_model, tuned_model(False))]
    kls, sure, changed, unlikely = [], 0, 0, 0
    for row in held_out(make_trainer(trainer={"protected_datasets": {"own": "starter"}}))[0]:
        ids = torch.tensor(row.input_ids).long()
        old, new = (model(ids[None]).logits[0, :-1].detach().log_softmax(-1) for model in models)
        kls.append((old.exp() * (old - new)).sum(-1).mean().item())
        differs = old.argmax(-1) != new.argmax(-1)
        sure += bool((differs & (old.exp().amax(-1) >= 0.7)).any())
        changed += bool(differs.any())
        unlikely += bool((old.argmax(-1) != ids[1:]).any())
    assert unlikely > 150 and task.verdict == "forgot"
    assert 0 < sure <= task.flips.flipped <= changed
    assert 0.8 * np.mean(kls) < task.kl < np.mean(kls) + 1e-4  # Only the likeliest tokens are told apart.


def test_a_repair_with_no_rows_at_all_brings_the_model_back(old_model, tuned_model, make_config, tmp_path):
    args = make_config(max_steps=30, learning_rate=1e-3)
    report = retention_trainer.repair(old_model, tuned_model(False), tmp_path / "fixed", args=args)
    assert report.tasks[0].name == "starter" and report.tasks[0].kl < report.before_repair.tasks[0].kl / 2


def test_a_later_stage_keeps_the_samples_or_draws_them_anew(make_recipe, tmp_path):
    stages = [{"name": "a", "train": "first.jsonl"}, {"name": "b", "train": "last.jsonl"}]
    stages.append({"name": "c", "train": "middle.jsonl", "rebaseline": ["own"]})
    protect = {"own": {"path": "starter", "max_rows": 50}}
    assert main(["train", str(make_recipe(train=None, stages=stages, protect=protect, max_steps=1))]) == 0
    a, b, c = (Report.load(tmp_path / f"run/stage-{number}/retention.json").tasks[0] for number in (1, 2, 3))
    assert a.before == b.before != c.before and a.rows == b.rows == c.rows == 10


@pytest.mark.parametrize(
    ("lacks", "start"), [([], "<s>"), (["bos_token"], "<|end|>"), (["bos_token", "eos_token"], "\n")]
)
def test_the_start_token(lacks, start, make_config):
    tokenizer = tiny.make_tokenizer()
    for name in lacks:
        setattr(tokenizer, name, None)
    objective = CausalLM(tokenizer, LlamaConfig(bos_token_id=None, eos_token_id=None), make_config())
    assert [objective.start_id] == tokenizer.encode(start)


@pytest.mark.parametrize(
    ("task", "fix"),
    [
        ("starter:code", "no topics.*Write starter alone"),
        (ProtectedTask("starter", checks=["stops"]), "Remove checks"),
    ],
)
def test_what_needs_prompts_is_refused(task, fix, tokenizer, make_config):
    with pytest.raises(InputError, match=f'task "own".*{fix}'):
        Inputs(tiny.skill_rows("new")[:3], None, {"own": task}, CausalLM(tokenizer, LlamaConfig(), make_config()))


def test_another_kind_has_no_starter_set(make_of_kind):
    with pytest.raises(InputError, match="this one is token_classification, with no chat template"):
        make_of_kind("tagger", trainer=FEW)
