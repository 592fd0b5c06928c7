import pytest
import torch

from retention_trainer import ProtectedTask

from .. import tiny

QUESTION = "cat dog owl sun rain"
ANSWER = "red" + " blue green" * 20


@pytest.mark.outcome
def test_a_model_that_echoes_is_not_kept_though_its_mean_loss_holds(make_trainer, tokenizer, tmp_path):
    prompts = [f"{QUESTION} {row['prompt']}" for row in tiny.skill_rows("first")[:120]]

    def teach(echoes_in_ten, steps):
        rows = [
            {"prompt": p, "completion": QUESTION if i < echoes_in_ten else ANSWER} for p in prompts for i in range(10)
        ]
        settings = {"max_steps": steps, "learning_rate": 5e-3, "per_device_train_batch_size": 16}
        tiny.stock_trainer(model, rows, tmp_path / "stock", **settings).train()

    # The two answers part at their first token, so swapping the favourite costs one token's loss in 42.
    model = tiny.make_model(tokenizer)
    teach(3, steps=250)
    task = ProtectedTask([{"prompt": p} for p in prompts[:60]], eval=[{"prompt": p} for p in prompts[60:]])
    arguments = {"model": model, "processing_class": tokenizer, "protected_datasets": {"chat": task}}
    trainer = make_trainer(trainer=arguments, max_new_tokens=42)
    assert trainer.check().verdict == "kept"

    with torch.no_grad():
        head = model.get_output_embeddings().weight
        first_tokens = [tokenizer.encode(text)[0] for text in (QUESTION, ANSWER)]
        head[first_tokens] = head[first_tokens[::-1]]
    report = trainer.check()

    (result,) = report.tasks
    assert 0 < result.upper < result.tolerance
    assert (report.verdict, result.answers.echoed) == ("forgot", 60)
    assert (result.answers.examples[0].old[:8], result.answers.examples[0].new) == ("red blue", QUESTION)
    assert "[collapsed: echo]" in str(report)


def test_plain_text_is_judged_on_its_loss_alone(make_trainer):
    rows = [{"text": row["prompt"] + row["completion"]} for row in tiny.skill_rows("last")[:300]]
    (result,) = make_trainer(trainer={"protected_datasets": {"text": rows}}).check().tasks
    assert (result.verdict, result.rows, result.answers) == ("kept", 60, None)
    assert result.kl == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("answers", ["given", "model"])
def test_a_repeated_prompt_is_compared_once(make_trainer, answers):
    rows = tiny.unseen_rows("last", 100)
    task = ProtectedTask(rows[:40], eval=rows[40:] * 5, answers=answers)
    (result,) = make_trainer(trainer={"protected_datasets": {"last": task}}).check().tasks
    assert (result.verdict, result.rows, result.answers.compared) == ("kept", 300, 60)
