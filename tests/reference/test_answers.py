"""Answers that are written in rounds, or not written at all, against plain `generate`."""

import pytest
import torch
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, GenerationMixin, GPT2Config

from retention_trainer import ProtectedTask, RetentionConfig
from retention_trainer.evaluation import evaluate
from retention_trainer.evaluation.confirming import LEAST_ANSWERS
from retention_trainer.modeling import devices
from retention_trainer.objectives.registry import make_objective
from retention_trainer.objectives.rows import Row
from retention_trainer.reference import scorer
from retention_trainer.reference.answers import AnswerStore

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


def answering(model, tokenizer, args):
    reader = scorer.Scorer(model, make_objective(model, args, tokenizer), Accelerator(cpu=True))

    def answer(prompts, most, store=None):
        rows = [Row.from_mask(ids, [False] * len(ids)) for ids in prompts]
        return reader.answer(rows, reader.progress("", 0), decoding={"max_new_tokens": most}, store=store)

    return answer


def test_prompts_with_unlike_room_share_a_batch(old_model, tokenizer, make_config, batch_sizes):
    model, prompt = AutoModelForCausalLM.from_pretrained(old_model), tokenizer.encode(ROWS[0]["prompt"])
    prompts = [prompt[:1] * more + prompt for more in range(3)]
    answers = answering(model, tokenizer, make_config(max_length=len(prompt) + 3))(prompts, 7)
    assert batch_sizes == [3]
    assert answers == [greedy(model, ids, most) for ids, most in zip(prompts, (3, 2, 1), strict=True)]


def test_no_batch_writes_past_the_positions_that_a_model_has(tokenizer, make_config):
    config = GPT2Config(vocab_size=len(tokenizer), n_positions=8, n_embd=8, n_layer=1, n_head=1, eos_token_id=None)
    model, prompts = AutoModelForCausalLM.from_config(config).eval(), [[5] * 2, [6] * 7]
    assert answering(model, tokenizer, make_config())(prompts, 4) == list(map(greedy, [model] * 2, prompts, (4, 1)))


@pytest.mark.parametrize(("cycle", "length"), [([5, 6, 7], 128), (range(5, 55), 256), (range(5, 305), 300)])
def test_an_answer_stops_after_the_round_in_which_it_is_stuck(tokenizer, make_config, cycle, length):
    model, cycle = tiny.make_model(tokenizer), list(cycle)
    following = torch.zeros(len(tokenizer), dtype=torch.long).index_put_(
        [torch.tensor(cycle)], torch.tensor(cycle).roll(-1)
    )

    def next_in_cycle(_, args, kwargs, output):
        output.logits = torch.nn.functional.one_hot(following[kwargs["input_ids"]], len(tokenizer)).float()

    model.register_forward_hook(next_in_cycle, with_kwargs=True)
    model.config.max_position_embeddings = 512
    assert answering(model, tokenizer, make_config())([cycle[-1:]], 300) == [(cycle * 100)[:length]]


def test_a_batch_that_does_not_fit_is_halved(old_model, tokenizer, make_config, batch_sizes):
    def limited(_, args):
        if len(args[0]) > most_rows:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    model, most_rows = AutoModelForCausalLM.from_pretrained(old_model), 5
    model.get_input_embeddings().register_forward_pre_hook(limited)
    answer, prompts = answering(model, tokenizer, make_config()), [tokenizer.encode(row["prompt"]) for row in ROWS]
    answers = answer(prompts, 7)
    assert batch_sizes == [18, 9, 4, 4, 4, 4, 2] and answers == [greedy(model, ids, 7) for ids in prompts]
    most_rows = 0
    with pytest.raises(torch.OutOfMemoryError):
        answer(prompts, 7)


@pytest.mark.parametrize(
    ("factor", "settings", "sizes"),
    [(1, {}, [32, 32, 8]), (2, {}, [64, 8]), (2, {"generation_batch_size": 32}, [32, 32, 8])],
)
def test_the_default_batch_grows_with_the_device(
    old_model, tokenizer, monkeypatch, batch_sizes, factor, settings, sizes
):
    monkeypatch.setattr(devices, "memory_factor", lambda _: factor)
    answering(AutoModelForCausalLM.from_pretrained(old_model), tokenizer, RetentionConfig(**settings))([[5]] * 72, 1)
    assert batch_sizes == sizes


def test_a_small_device_finds_the_answers_that_a_large_one_stored(
    old_model, tokenizer, monkeypatch, batch_sizes, tmp_path
):
    answer = answering(AutoModelForCausalLM.from_pretrained(old_model), tokenizer, RetentionConfig())
    prompts, store = (
        [tokenizer.encode(row["prompt"]) for row in tiny.unseen_rows("first", 72)],
        AnswerStore(tmp_path, tmp_path, 0),
    )
    with monkeypatch.context() as large:
        large.setattr(devices, "memory_factor", lambda _: 8)
        answers = answer(prompts, 2, store)
    assert answer(prompts, 2, store) == answers and batch_sizes == [72]
    assert answer(prompts, 2) == answers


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
