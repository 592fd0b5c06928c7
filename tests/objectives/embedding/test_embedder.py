"""Embedding models, against sentence-transformers' own vectors, loss, evaluator and trainer."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig

pytest.importorskip("sentence_transformers")  # A machine set up for `make test-gpu` may lack it.
import sentence_transformers as st
from sentence_transformers.sentence_transformer import evaluation, losses

from retention_trainer import ProtectedTask, RetentionMixin, check

from ...tiny_kinds import pairs

HELD_OUT = [
    {"anchor": f"{query} is", "positive": passage}
    for query, passage in dict(map(dict.values, pairs("old", 2000, 30))).items()
]
PROTECTED = {"old": ProtectedTask(pairs("old", 1000, 60), eval=HELD_OUT)}


def load(folder):
    return st.SentenceTransformer(str(folder), device="cpu")


def stock_ndcg(model):
    queries, corpus = ({row[key]: row[key] for row in HELD_OUT} for key in ("anchor", "positive"))
    evaluator = evaluation.InformationRetrievalEvaluator(
        queries, corpus, {row["anchor"]: {row["positive"]} for row in HELD_OUT}
    )
    return evaluator(model)["cosine_ndcg@10"]


@pytest.mark.parametrize("how", ["by name", "with lora", "as an object", "by row_loss"])
def test_sentence_transformers_loads_the_model_that_was_judged(make_of_kind, old_of_kind, tmp_path, how):
    def row_loss(model, rows, tokenizer):
        return model(**tokenizer([row["anchor"] for row in rows], padding=True, return_tensors="pt"))[0][:, 0, 0]

    old = load(old_of_kind("embedder"))
    parts = {
        "with lora": {"peft_config": LoraConfig(r=4, target_modules="all-linear")},
        "as an object": {"model": load(old_of_kind("embedder"))},
        "by row_loss": {"row_loss": row_loss, "processing_class": old.tokenizer},
    }
    trainer = make_of_kind(
        "embedder", trainer={"protected_datasets": PROTECTED} | parts.get(how, {}), learning_rate=3e-2
    )
    trainer.train()
    trainer.save_model()
    (task,), new = trainer.check().tasks, load(tmp_path / "run")
    assert [type(module).__name__ for module in new] == ["Transformer", "Pooling", "Dense", "Normalize"]
    assert new.max_seq_length == 12
    if how != "by row_loss":
        assert (task.metric.before, task.metric.after) == pytest.approx((stock_ndcg(old), stock_ndcg(new)))
        rows = [[*item.example.parts, item.example.context] for item in trainer._inputs.tasks[0].held_out]
        texts = [text for row in rows for text in row]
        cosine = (old.encode(texts) * new.encode(texts)).sum(-1).mean()
        assert task.details["cosine_to_old"] == pytest.approx(cosine, abs=1e-5) == 1 - task.kl and cosine < 0.999


def test_the_targets_loss_is_multiple_negatives_ranking(make_of_kind, old_of_kind):
    words = [("red", "cat", "sun"), ("blue dog", "owl", "rain the end"), ("green", "is", "them")]
    rows = [dict(zip(("anchor", "positive", "negative"), own, strict=True)) for own in words]
    trainer, model = make_of_kind("embedder", trainer={"eval_dataset": rows}), load(old_of_kind("embedder"))
    expected = losses.MultipleNegativesRankingLoss(model)(
        [model.preprocess(list(own)) for own in zip(*words, strict=True)], None
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)


def test_a_rows_loss_does_not_depend_on_its_batch(make_of_kind):
    trainer = make_of_kind("embedder", trainer={"protected_datasets": {"new": pairs("new", 1000, 40)}})
    rows = [item.row for item in trainer._inputs.tasks[0].held_out]
    with torch.no_grad():
        objective, model = trainer._objective, trainer.model.eval()
        together = [output.losses.item() for output in objective.forward(model, rows)]
        assert together == pytest.approx([objective.forward(model, [row])[0].losses.item() for row in rows], abs=1e-4)
    assert max(together) > 0.01


@pytest.mark.parametrize("change", ["pooling", "max_seq_length"])
def test_a_model_is_judged_with_the_settings_that_it_is_saved_with(old_of_kind, make_config, tmp_path, change):
    old, new = load(old_of_kind("embedder")), load(old_of_kind("embedder"))
    setattr(*((new[1], "pooling_mode", "cls") if change == "pooling" else (new, change, 1)))
    new.save(str(tmp_path / "new"), create_model_card=False)
    texts, args = [row["anchor"] for row in HELD_OUT], make_config(objective="embedding")
    index = ProtectedTask([{"text": "red"}, {"text": "blue"}], eval=[{"text": text} for text in texts])
    report = check(old_of_kind("embedder"), tmp_path / "new", protected_datasets={"index": index}, args=args)
    assert report.verdict == "forgot" and f"another {change}" in report.differences[-1]
    assert 1 - report.tasks[0].kl == pytest.approx((old.encode(texts) * new.encode(texts)).sum(-1).mean(), abs=1e-5)


@pytest.mark.outcome
def test_the_mixin_holds_an_indexs_vectors_on_sentence_transformer_trainer(old_of_kind, tmp_path, seed):
    class RetentionTrainer(RetentionMixin, st.SentenceTransformerTrainer):
        pass

    texts = [row["anchor"] for row in pairs("old", 1000, 160)]
    unseen, cosines = [row["anchor"] for row in HELD_OUT], {}
    for method in ("none", "auto"):
        model, settings = load(old_of_kind("embedder")), {"max_steps": 60, "learning_rate": 3e-3, "seed": seed}
        args = st.SentenceTransformerTrainingArguments(
            str(tmp_path / method), use_cpu=True, disable_tqdm=True, **settings
        )
        trainer = RetentionTrainer(
            model,
            args,
            Dataset.from_list(pairs("new", 0, 96)),
            loss=losses.MultipleNegativesRankingLoss(model),
            protected_datasets={"index": [{"text": text} for text in texts]},
            retention_kwargs={"method": method, "reference_cache_dir": str(tmp_path / "cache")},
        )
        trainer.train()
        trainer.save_model()
        old, new = (load(folder).encode(unseen) for folder in (old_of_kind("embedder"), tmp_path / method))
        cosines[method] = np.sum(old * new, -1).mean()
        assert (trainer.check().verdict == "forgot") == (method == "none")
    assert cosines["none"] < 0.8 and cosines["auto"] > 0.93
