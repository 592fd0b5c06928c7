"""The gradient that a step adds, against gradients of full losses."""

import copy
import math
from unittest.mock import ANY

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, OPTConfig, OPTForCausalLM, TrainerCallback

from retention_trainer import ProtectedTask, RetentionTrainer
from retention_trainer.optim.sampling import uniform_block

from .. import tiny

pytestmark = pytest.mark.usefixtures("steps_alone")
TARGET = tiny.skill_rows("new")[:1]


def gradient(loss, model):
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def task(rows, **kwargs):
    """A task whose `rows` all give gradients."""
    return ProtectedTask(rows, **{"watch": rows, "eval": tiny.unseen_rows("first")[-2:]} | kwargs)


class Gradients(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        self.steps.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))


def test_sonex_is_the_published_rule(make_trainer, old_model, tokenizer):
    rows = [tiny.unseen_rows(skill, 1) for skill in tiny.OLD_SKILLS]
    rho, gamma, width, eta, beta, steps = 2.0, 0.3, 0.05, 0.05, 0.1, 10
    gamma_prime = (3 - 2) / (2 * (1 - gamma)) + 1 - gamma

    # The rule as published, with a copy of the previous weights.
    model = AutoModelForCausalLM.from_pretrained(old_model)
    old, previous = copy.deepcopy(model), copy.deepcopy(model)
    u, v, slopes = [0.0] * 3, 0, []
    for step in range(steps):
        z = gradient(tiny.full_loss(model, tokenizer, TARGET), model)
        for k in uniform_block(3, 2, step, seed=42).tolist():
            now, before, start = (tiny.full_loss(m, tokenizer, rows[k]) for m in (model, previous, old))
            u[k] = (1 - gamma) * u[k] + gamma * (now - start).item() + gamma_prime * (now - before).item()
            slopes.append(min(max(u[k] / width, 0), 1))
            z += rho / 2 * slopes[-1] * gradient(now, model)
        v, previous = (1 - beta) * v + beta * z, copy.deepcopy(model)
        torch.nn.utils.vector_to_parameters(tiny.weights(model) - eta * v, model.parameters())
    assert any(0.05 < slope < 1 for slope in slopes)

    ours = AutoModelForCausalLM.from_pretrained(old_model)
    arguments = {
        "model": ours,
        "train_dataset": TARGET,
        "protected_datasets": {str(k): task(rows[k]) for k in range(3)},
        "optimizers": (torch.optim.SGD(ours.parameters(), lr=eta * beta, momentum=1 - beta), None),
    }
    settings = {"rho": rho, "tasks_per_step": 2, "gamma_prime": None, "max_grad_norm": 0, "max_steps": steps}
    make_trainer("run", arguments, method="sonex", lr_scheduler_type="constant", **settings).train()
    assert_close(tiny.weights(ours), tiny.weights(model))


@pytest.mark.slow
@pytest.mark.parametrize("method", ["auto", "replay"])
def test_the_mean_sampled_gradient_is_the_full_penaltys(make_trainer, tokenizer, method):
    rows = [tiny.unseen_rows(skill, count) for skill, count in zip(tiny.OLD_SKILLS, (3, 5, 8), strict=True)]
    # One task over its bound, one on it and one under it, so that the multipliers differ.
    watch = {"watch": tiny.unseen_rows("first", 30)} if method == "auto" else {}  # `replay` would train on them.
    protected = {str(k): task(rows[k], allow=allow, **watch) for k, allow in enumerate([-0.014, -0.01, 0.005])}
    model, recorder = tiny.make_model(tokenizer), Gradients()
    arguments = {"model": model, "processing_class": tokenizer, "train_dataset": TARGET, "callbacks": [recorder]}
    settings = {"anchor_weight": 0, "learning_rate": 0, "max_grad_norm": 0, "logging_steps": 1, "max_steps": 200}
    settings |= {"compared_answers": 0}
    trainer = make_trainer(
        "run", arguments | {"protected_datasets": protected}, method=method, replay_weight=0.4, **settings
    )
    trainer.train()

    logs = trainer.state.log_history[:-1]
    multipliers = torch.tensor([[log[f"retention/multiplier/{k}"] for k in range(3)] for log in logs]).mean(0)
    assert multipliers[0] > 3 * multipliers[2] if method == "auto" else multipliers.sum() == pytest.approx(0.4)
    full = gradient(sum(multipliers[k] * tiny.full_loss(model, tokenizer, rows[k]) for k in range(3)), model)
    sampled = torch.stack(recorder.steps).mean(0) - gradient(tiny.full_loss(model, tokenizer, TARGET), model)
    assert (sampled - full).norm() < 0.04 * full.norm()


@pytest.mark.parametrize(("settings", "later"), [({}, 0), ({"allow": -1e-9}, 0.5)])
def test_a_label_counts_half_on_its_first_draw_and_later_only_where_needed(make_trainer, tokenizer, settings, later):
    rows, recorder = tiny.unseen_rows("last", 1), Gradients()
    arguments = {"train_dataset": TARGET, "protected_datasets": {"t": task(rows, **settings)}, "callbacks": [recorder]}
    trainer = make_trainer("run", arguments, learning_rate=0, max_grad_norm=0, per_device_train_batch_size=1)
    trainer.train()

    # At the old weights the KL has no gradient. With one row a step, a drawn row has weight 1.
    label, target = (gradient(tiny.full_loss(trainer.model, tokenizer, r), trainer.model) for r in (rows, TARGET))
    shares = [((step - target) @ label / (label @ label)).item() for step in recorder.steps]
    drawn = trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["repairs_read"][0]
    assert drawn >= 2
    assert sum(shares) == pytest.approx(0.5 + later * (drawn - 1), abs=0.01)


class Move(TrainerCallback):
    """Scales the head once the old model has been scored, so that the first step meets another model."""

    def __init__(self, factor):
        self.factor = factor

    def on_train_begin(self, args, state, control, model, **_):
        model.lm_head.weight.data *= self.factor


@pytest.mark.parametrize(("factor", "length"), [(0.3, 2), (0.3, 8), (1.5, 8)], ids=["cut short", "less sure", "surer"])
def test_own_answers_are_held_by_their_kl_and_any_rise_in_loss(make_trainer, old_model, tokenizer, factor, length):
    rows, recorder = tiny.unseen_rows("last", 1), Gradients()
    protected = {"t": task(rows, answers="model")}
    arguments = {"train_dataset": TARGET, "protected_datasets": protected, "callbacks": [Move(factor), recorder]}
    settings = {"learning_rate": 0, "max_grad_norm": 0, "per_device_train_batch_size": 16, "max_steps": 1}
    settings |= {"max_new_tokens": length, "logging_steps": 1}
    (trainer := make_trainer("run", arguments, **settings)).train()

    model, prompt = trainer.model, tokenizer.encode(rows[0]["prompt"])
    answer = [*tokenizer.encode(rows[0]["completion"]), tokenizer.eos_token_id][:length]
    old, new = (
        one(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
        for one in (AutoModelForCausalLM.from_pretrained(old_model).requires_grad_(False), model)
    )
    top = old.topk(64).indices
    old_top, new_top = (
        torch.cat([p.gather(1, top), p.scatter(1, top, -math.inf).logsumexp(1, True)], 1) for p in (old, new)
    )
    kl = (old_top.exp() * (old_top - new_top)).sum(1)
    before, after = (log_probs[range(len(answer)), answer] for log_probs in (old, new))
    assert (after.mean() < before.mean()) == (factor < 1)

    # The probe enters with the weight gamma, and so does the row's first draw after it.
    log = trainer.state.log_history[0]
    assert log["retention/worst_estimate"] == pytest.approx((0.7 * 0.3 + 0.3) * kl.mean().item(), rel=1e-3)
    loss = kl.mean() + 0.125 * (before - after).mean().relu()
    (multiplier,) = trainer._protection.step.history.of_task(0)[1]
    expected = multiplier * gradient(loss, model)
    added = recorder.steps[0] - gradient(tiny.full_loss(model, tokenizer, TARGET), model)
    assert (added - expected).norm() < 0.01 * expected.norm()


def test_flips_raise_a_penalty_that_the_loss_would_let_go(make_trainer):
    class Mislead(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.lm_head.weight.data *= factor

    found = {}
    for factor in (1, -1):  # The second turns every first choice into the last, and no loss reaches the tolerance.
        protected = {"t": ProtectedTask(tiny.unseen_rows("last", 60), tolerance=1e6, flip_tolerance=0.1)}
        parts = {"protected_datasets": protected, "callbacks": [Mislead()]}
        (trainer := make_trainer(str(factor), parts, learning_rate=0, max_steps=4)).train()
        found[factor] = trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["method"]
    # Four probes, each at the most error of 1, or at a strain of 0 against the aim of 0.3.
    assert found[-1]["rho"] == pytest.approx([math.exp(4 * 0.05)], rel=0.02) and found[-1]["shares"][0][0] > 0.1
    assert found[1] == {"rho": pytest.approx([math.exp(-4 * 0.05 * 0.3)]), "shares": [[0, 0]], "estimates": ANY}


@pytest.mark.parametrize("is_right", [True, False])
def test_the_kl_holds_the_old_model_only_where_it_had_the_label(make_trainer, old_model, tokenizer, is_right):
    (row,), recorder = tiny.unseen_rows("last", 1), Gradients()
    prompt, answer = (tokenizer.encode(row[key]) for key in ("prompt", "completion"))
    label = answer[0] if is_right else tokenizer.encode("~")[0]
    rows = [{"input_ids": [*prompt, label], "labels": [-100] * len(prompt) + [label]}]
    parts = {"train_dataset": TARGET, "protected_datasets": {"t": task(rows)}, "callbacks": [Move(0.3), recorder]}
    settings = {"anchor_weight": 1, "learning_rate": 0, "max_grad_norm": 0, "max_steps": 1}
    (trainer := make_trainer("run", parts, **settings)).train()
    added = recorder.steps[0] - gradient(tiny.full_loss(trainer.model, tokenizer, TARGET), trainer.model)
    assert added.norm() > 0.1 if is_right else added.norm() < 1e-4


def test_only_a_task_that_is_over_its_tolerance_is_read_twice(make_config):
    def row_loss(model, rows, _):
        read.extend(row["task"] for row in rows if not torch.is_grad_enabled())
        return model.weight[0, 0] * torch.ones(len(rows))

    class Rise(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            model.weight.data += 1
            read.clear()

    model, read = torch.nn.Linear(1, 1, bias=False), []
    protected = {
        name: ProtectedTask([{"task": name, "id": number} for number in range(9)], tolerance=tolerance)
        for name, tolerance in (("over", 0.1), ("within", 9))
    }
    parts = {"protected_datasets": protected, "callbacks": [Rise()], "row_loss": row_loss}
    trainer = RetentionTrainer(
        model, make_config(max_steps=3, learning_rate=0), train_dataset=[{"task": "new"}], **parts
    )
    trainer.train()
    assert sorted(read) == ["over", "over", "within"]
    # Each loss rises by 1 a step. The first probe finds a task over, the second reads early, and the third corrects.
    average = 0.3 * (0.7**2 * 1 + 0.7 * 2 + 3)
    estimates = trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["method"]["estimates"]
    assert estimates == pytest.approx([average + 0.1, average])


def test_a_classifiers_kl_is_softened(make_config):
    def row_loss(model, rows, _):
        logits = model(torch.ones(len(rows), 1))
        return 0 * logits[:, 0], logits

    class Erase(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **_):
            model.weight.data.zero_()

    model, recorder = torch.nn.Linear(1, 2, bias=False), Gradients()
    model.weight.data = torch.tensor([[math.log(9)], [0]])
    args = make_config(max_steps=1, anchor_weight=1, max_grad_norm=0)
    parts = {"protected_datasets": {"t": [{"id": n} for n in range(1, 6)]}, "callbacks": [Erase(), recorder]}
    trainer = RetentionTrainer(model, args, train_dataset=[{"id": 0}], row_loss=row_loss, **parts)
    trainer.train()
    # The old 9 : 1 is softened to 3 : 1, and the new model is at 1 : 1.
    multiplier = trainer.check().tasks[0].multiplier
    assert (recorder.steps[0] / multiplier).tolist() == pytest.approx([0.5 - 0.75, 0.5 - 0.25])


def test_validation_and_held_out_rows_give_no_gradient(make_trainer, tokenizer):
    def row(word):
        return [{"prompt": f"first {word}\n", "completion": "red"}]

    recorder, model = Gradients(), tiny.make_model(tokenizer)
    protected = {"t": ProtectedTask(row("owl"), watch=row("§"), eval=row("~"))}
    arguments = {"model": model, "processing_class": tokenizer, "protected_datasets": protected}
    make_trainer("run", arguments | {"train_dataset": tiny.skill_rows("last")[:1], "callbacks": [recorder]}).train()
    embedding = model.get_input_embeddings().weight
    touched = torch.stack(recorder.steps)[:, : embedding.numel()].view(-1, *embedding.shape).abs().sum((0, 2))
    assert [bool(touched[tokenizer.encode(text)[-1]]) for text in ("first", "§", "~")] == [True, False, False]


def test_protected_passes_keep_checkpointing_and_have_no_dropout(make_trainer, tokenizer):
    results = []
    for checkpointing in (False, True):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "word_embed_proj_dim": 16, "ffn_dim": 16, "num_attention_heads": 2}
        model, calls = (
            OPTForCausalLM(OPTConfig(vocab_size=len(tokenizer), num_hidden_layers=1, dropout=0.5, **sizes)),
            [],
        )
        model.model.decoder.layers[0].fc1.register_forward_pre_hook(
            lambda layer, _, calls=calls: calls.append(torch.is_grad_enabled() and not layer.training)
        )
        arguments = {"model": model, "processing_class": tokenizer}
        trainer = make_trainer(str(checkpointing), arguments, gradient_checkpointing=checkpointing, optim="sgd")
        trainer.train()
        results.append((tiny.weights(model), sum(calls)))
    assert_close(results[0][0], results[1][0], atol=1e-7, rtol=0)
    assert results[1][1] == 2 * results[0][1] > 0, "each replay pass is computed again for its backward pass"


def test_a_loss_that_is_not_finite_reaches_no_tracker_or_weight_and_is_not_kept(make_trainer, old_model, tokenizer):
    model = AutoModelForCausalLM.from_pretrained(old_model)
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, output: output.masked_fill((ids[0] == tokenizer.encode("~")[0])[..., None], math.nan)
    )
    broken = [row | {"prompt": "~" + row["prompt"]} for row in tiny.unseen_rows("last", 160)]
    protected = {"sound": tiny.unseen_rows("first", 40), "broken": broken}
    trainer = make_trainer(trainer={"model": model, "protected_datasets": protected})
    trainer.train()
    report = trainer.check()
    sound, untouched = trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["method"]["estimates"]
    assert math.isfinite(sound) and sound != 0 and untouched == 0
    assert tiny.weights(model).isfinite().all()
    assert report.tasks[1].verdict == "unsure"
    assert any('"broken"' in warning and "not finite" in warning for warning in report.warnings)


@pytest.mark.parametrize(("allow", "probes"), [(0.0, 102), (-1.0, 120)])
def test_a_settled_run_probes_one_step_in_eight_unless_a_task_is_over(make_trainer, allow, probes):
    protected = {"t": ProtectedTask(tiny.unseen_rows("last", 20), allow=allow)}
    settings = {"learning_rate": 0, "max_steps": 120, "per_device_train_batch_size": 1}
    trainer = make_trainer("run", {"protected_datasets": protected}, **settings)
    trainer.train()
    # Steps 0 to 99, then 104 and 112. One more row has been read early.
    assert trainer.state.stateful_callbacks["RetentionTrainer"]["constraints"]["probes_read"] == [probes + 1]


@pytest.mark.parametrize(("answers", "rows"), [("model", 1), ("given", 8)])
def test_only_own_answers_are_drawn_thinly(make_trainer, answers, rows):
    protected = {"t": ProtectedTask(tiny.unseen_rows("last", 20), answers=answers)}
    settings = {"per_device_train_batch_size": 8, "max_steps": 1, "compared_answers": 0}
    (trainer := make_trainer("run", {"protected_datasets": protected}, **settings)).train()
    method = trainer._protection.step.method
    method.load_state_dict(
        {"rho": [1], "estimates": [0.3 * (0.005 if answers == "model" else 0.05)], "shares": [[0, 0]]}
    )  # A multiplier of 1.
    assert method.draws(0, 8)[1].tolist() == pytest.approx([1 / rows] * rows)


def test_first_draws_take_the_place_of_probes_until_the_rows_run_out(make_trainer):
    rows = tiny.unseen_rows("last", 40)
    protected = {"t": ProtectedTask(rows[:12], watch=rows[12:30], eval=rows[30:], answers="model")}
    arguments = {"protected_datasets": protected, "callbacks": [Move(0.3)]}
    settings = {"learning_rate": 0, "per_device_train_batch_size": 1, "max_steps": 24, "compared_answers": 0}
    (trainer := make_trainer("run", arguments, **settings)).train()
    step = trainer._protection.step
    assert len(step.constraints[0].replay_rows) == 12 < step.rows_replayed[0]
    # The task is over its limit throughout, so without the draws all 24 steps would probe.
    assert 2 < step.probes_made <= 2 + 12 and step.method.estimates[0] > 0.05
