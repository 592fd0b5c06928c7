import copy
import gc
import pickle

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, LlamaForCausalLM, TrainerCallback

from retention_trainer import ProtectedTask
from retention_trainer.modeling.weights import fingerprint
from retention_trainer.reference.cache import ScoredRows
from retention_trainer.reference.scorer import Scorer

from .. import tiny


def test_scores_are_computed_once_with_a_progress_bar_and_rebuilt_if_cut_short(make_trainer, tmp_path, capsys):
    def run(name):
        trainer = make_trainer(name, disable_tqdm=False)
        trainer.train()
        return trainer.check(), "Old model" in capsys.readouterr().err

    report, scored = run("cold")
    assert scored
    assert run("warm") == (report, False)
    for path in (tmp_path / "cache").glob("*.arrow"):
        path.write_bytes(path.read_bytes()[:-100])
    assert run("damaged") == (report, True)


def test_the_cache_is_not_shared_across_weights_lengths_or_precisions(make_trainer, old_model):
    def before(**settings):
        task = ProtectedTask(tiny.unseen_rows("last", 40), answers="model")
        arguments = {"protected_datasets": {"last": task}} | settings.pop("trainer", {})
        result = make_trainer(trainer=arguments, **settings).check().tasks[0]
        assert result.change == 0
        return result.before

    other = AutoModelForCausalLM.from_pretrained(old_model)
    other.model.norm.weight.data *= 0.9
    assert len({before(), before(max_new_tokens=2), before(trainer={"model": other}), before(bf16=True)}) == 4


def test_rounding_between_writing_and_reading_an_answer_is_no_change(make_trainer, tokenizer):
    # Random weights are unsure of every token, so their losses round differently on any processor.
    task = ProtectedTask(tiny.unseen_rows("last", 200), answers="model")
    parts = {"model": tiny.make_model(tokenizer), "processing_class": tokenizer, "protected_datasets": {"last": task}}
    trainer = make_trainer(trainer=parts)
    result = trainer.check().tasks[0]
    assert (result.change, result.lower, result.upper) == (0, 0, 0) and result.before > 1


def test_answers_are_not_shared_with_the_same_weights_under_other_generation_settings(make_trainer, old_model):
    def answers(suppressed):
        model = AutoModelForCausalLM.from_pretrained(old_model)
        model.generation_config.suppress_tokens = suppressed
        task = ProtectedTask(tiny.unseen_rows("last", 10), answers="model")
        trainer = make_trainer(trainer={"model": model, "protected_datasets": {"last": task}})
        return [row.answer_ids for row in trainer._run.old_results(model, has_trained=False).tasks[0]]

    first = answers(None)[0][0]
    assert all(first not in ids for ids in answers([first]))


def test_a_fresh_adapter_leaves_the_fingerprint_and_a_trained_one_changes_it(tokenizer):
    model = tiny.make_model(tokenizer)
    adapted = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=["q_proj", "embed_tokens"]))
    assert fingerprint(adapted) == fingerprint(model)
    adapted.base_model.model.model.layers[0].self_attn.q_proj.lora_B["default"].weight.data[0, 0] = 1
    assert fingerprint(adapted) != fingerprint(model)


def test_only_rows_that_a_short_run_can_draw_are_scored(make_trainer, tmp_path):
    make_trainer(trainer={"protected_datasets": {"t": tiny.skill_rows("last")[:500]}}, max_steps=2).train()
    # The validation fifth, two steps of eight rows, the held-out fifth, and the target's sample.
    assert sum(len(ScoredRows(path)) for path in (tmp_path / "cache").glob("*.arrow")) == 100 + 16 + 100 + 100


@pytest.mark.parametrize(("answers", "factor"), [("given", 1), ("model", 2)])
def test_a_longer_run_adds_only_the_rows_that_the_cache_lacks(make_trainer, tmp_path, answers, factor):
    def rows_after(steps):
        task = ProtectedTask(tiny.skill_rows("last")[:500], answers=answers)
        make_trainer(f"run-{steps}", {"protected_datasets": {"t": task}}, max_steps=steps).train()
        return sum(len(ScoredRows(path)) for path in (tmp_path / "cache").glob("*.arrow"))

    # Each further step draws eight rows, of which the old model writes only half.
    assert [rows_after(factor * steps) for steps in (2, 4, 3)] == [316, 316 + 16, 316 + 16]


def test_no_second_model_is_in_memory(make_trainer):
    def models():
        gc.collect()
        return sum(type(thing) is LlamaForCausalLM for thing in gc.get_objects())

    class Count(TrainerCallback):
        def on_step_end(self, *_, **__):
            counts.append(models())

    counts, before = [], models()
    make_trainer(trainer={"callbacks": [Count()]}, max_steps=1).train()
    assert counts == [before + 1]


@pytest.mark.parametrize("prompts_alone", [True, False])
def test_the_old_models_own_answers_are_what_is_protected(make_trainer, old_model, tokenizer, capsys, prompts_alone):
    rows = [{"prompt": row["prompt"]} for row in tiny.unseen_rows("last", 45)]
    given = rows if prompts_alone else [row | {"completion": "wrong"} for row in rows]
    task = ProtectedTask(given[5:], eval=given[:5], answers=None if prompts_alone else "model")
    trainer = make_trainer(trainer={"protected_datasets": {"last": task}})
    trainer.train()
    result = trainer.check().tasks[0]

    model = AutoModelForCausalLM.from_pretrained(old_model)
    for row in rows[:5]:
        ids = torch.tensor([tokenizer.encode(row["prompt"])])
        row["completion"] = tokenizer.decode(model.generate(ids, max_new_tokens=8)[0, ids.shape[1] : -1])
    assert result.before == pytest.approx(tiny.full_loss(model, tokenizer, rows[:5]).item(), abs=1e-5)
    assert result.answers.examples[0].old in [row["completion"] for row in rows[:5]]
    assert "-> 'the end is" in capsys.readouterr().err


def test_answers_far_from_the_models_own_are_warned_about(make_trainer):
    near = tiny.unseen_rows("last", 40)
    far = [row | {"completion": "owl owl"} for row in tiny.unseen_rows("first", 40)]
    report = make_trainer(trainer={"protected_datasets": {"near": near, "far": far}}).check()
    (warning,) = [warning for warning in report.warnings if "answers: model" in warning]
    assert warning.startswith("far: ")
    assert "while the model breaks" in warning


def test_small_tasks_are_read_together_and_each_as_if_it_were_alone(make_trainer, monkeypatch):
    rounds, run = [], Scorer.run_batches
    monkeypatch.setattr(Scorer, "run_batches", lambda self, *args: rounds.append(len(args[1])) or run(self, *args))
    rows = {skill: tiny.unseen_rows(skill, 20) for skill in tiny.OLD_SKILLS}
    together = make_trainer(trainer={"protected_datasets": rows}, bf16=True, compared_answers=0).check().tasks
    assert max(rounds) == 3 and len([batches for batches in rounds if batches]) < 6
    alone = {"protected_datasets": {"last": rows["last"]}}
    (task,) = make_trainer(trainer=alone, bf16=True, compared_answers=0).check().tasks
    assert (task.before, task.after) == (together[1].before, together[1].after)


def test_no_tensor_or_array_is_kept_from_one_batch_to_the_next(make_trainer, monkeypatch):
    """They would fragment the heap. `scripts/cost/scoring_memory.py` measures the memory."""
    score, kept = Scorer.score, []
    monkeypatch.setattr(Scorer, "score", lambda *args, **kwargs: kept.append(score(*args, **kwargs)) or kept[-1])
    make_trainer(compared_answers=0).check()
    assert len(kept) >= 2  # The old model's scores, and the check's.
    assert [library for library in (b"numpy", b"torch") if library in pickle.dumps(kept)] == []


def test_protected_answers_obey_generation_kwargs_and_those_that_the_verdict_follows_are_greedy(
    make_trainer, tokenizer
):
    rows = tiny.unseen_rows("last", 40)
    sampling = {"do_sample": True, "temperature": 100.0}
    settings = {"max_new_tokens": 2, "max_whole_answer_tokens": 3, "generation_kwargs": sampling}
    trainer = make_trainer(trainer={"protected_datasets": {"last": ProtectedTask(rows, answers="model")}}, **settings)
    trainer.train()
    (constraint,), (judged,) = trainer._protection.step.constraints, trainer._run._held_out.whole_answers
    replayed = [row.answer_ids for row in constraint.replay_rows]
    greedy = tokenizer.encode(rows[0]["completion"])[:3]  # Every answer of this skill begins alike.
    assert replayed and greedy[:2] not in replayed
    assert judged and all(item.row.answer_ids == greedy for item in judged)


def test_many_small_tasks_share_their_batches_and_a_few_files(make_trainer, old_model, tokenizer, tmp_path):
    rows = tiny.unseen_rows("last", 3 * 70)
    parts = {f"task {number}": rows[number::70] for number in range(70)}
    tasks = {name: ProtectedTask(own[:1], watch=own[1:2], eval=own[2:]) for name, own in parts.items()}
    trainer = make_trainer(trainer={"protected_datasets": tasks}, max_steps=1, learning_rate=0, compared_answers=0)
    passes = []
    trainer.model.register_forward_pre_hook(lambda *_: passes.append(1))
    trainer.train()
    report = trainer.check()
    assert len(passes) < 30 and len(list((tmp_path / "cache").iterdir())) == 3
    model = AutoModelForCausalLM.from_pretrained(old_model)
    for result, constraint in zip(report.tasks, trainer._protection.step.constraints, strict=True):
        expected = [tiny.full_loss(model, tokenizer, [row]).item() for row in parts[result.name]]
        stored = [constraint.replay_rows[0].loss, constraint.probe_rows[0].loss, result.before]
        assert stored == pytest.approx(expected, abs=1e-5) and result.change == 0

    again = make_trainer("again", {"protected_datasets": tasks}, max_steps=1, compared_answers=0)
    again.model.register_forward_pre_hook(lambda *_: pytest.fail("the cache has all the scores"))
    again._prepare_run(None)
