"""Answers that are written in rounds, or not written at all, against plain `generate`."""

import pytest
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, GenerationMixin

from retention_trainer import ProtectedTask
from retention_trainer.evaluation import evaluate
from retention_trainer.evaluation.confirming import LEAST_ANSWERS
from retention_trainer.objectives.registry import make_objective
from retention_trainer.objectives.rows import Row
from retention_trainer.reference import scorer

from .. import tiny

ROWS = [row for skill in tiny.OLD_SKILLS for row in tiny.unseen_rows(skill, 6)]


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, generate = [], GenerationMixin.generate

    def counted(self, **kwargs):
        sizes.append(len(kwargs["input_ids"]))
        return generate(self, **kwargs)

    monkeypatch.setattr(GenerationMixin, "generate", counted)
    return sizes


def greedy(model, ids, most):
    return model.generate(input_ids=torch.tensor([ids]), max_new_tokens=most)[0, len(ids) :].tolist()


@pytest.mark.parametrize(("shipped", "has_rounds"), [({}, True), ({"min_new_tokens": 6}, False)])
def test_long_answers_are_batched_anew_as_they_end(
    old_model, tokenizer, make_config, monkeypatch, batch_sizes, shipped, has_rounds
):
    monkeypatch.setattr(scorer, "FIRST_ROUND_TOKENS", 1)
    model = AutoModelForCausalLM.from_pretrained(old_model)
    model.generation_config.update(**shipped)
    reader = scorer.Scorer(model, make_objective(model, make_config(), tokenizer), Accelerator(cpu=True))
    prompts = [tokenizer.encode(row["prompt"]) for row in ROWS]
    rows = [Row.from_mask(ids, [False] * len(ids)) for ids in prompts]
    answers = reader.answer(rows, reader.progress("", 0), decoding={"max_new_tokens": 7})
    assert batch_sizes == ([18, 18, 18, 6] if has_rounds else [18])  # One skill's answers have a fifth token.
    assert answers == [greedy(model, ids, 7) for ids in prompts]


def test_the_verdict_writes_only_the_answers_that_have_changed(make_trainer, tokenizer, batch_sizes, monkeypatch):
    task = ProtectedTask(tiny.unseen_rows("first", 40)[20:], eval=ROWS, answers="model")
    trainer = make_trainer(trainer={"protected_datasets": {"old": task}})
    trainer.check()
    trainer.model.lm_head.weight.data[tokenizer.encode(" end")] = 0  # Only one skill says this word.
    judged, run = [], evaluate.run_held_out
    monkeypatch.setattr(evaluate, "run_held_out", lambda *args: judged.extend(args[1][0]) or run(*args))
    batch_sizes.clear()
    assert trainer.check().tasks[0].flips.flipped == 6
    assert sorted(batch_sizes) == [6, LEAST_ANSWERS, LEAST_ANSWERS]  # The samples are held against the stock call.
    (outputs,) = judged
    assert len(outputs.answers) == len(ROWS)
    assert all(one.ids[1] == greedy(trainer.model, one.row.prompt_ids, 8) for one in outputs.answers)
