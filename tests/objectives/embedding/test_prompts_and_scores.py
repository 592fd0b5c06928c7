"""Prompts, scored pairs and lists of positives, against sentence-transformers and scikit-learn."""

import numpy as np
import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from sklearn.metrics import ndcg_score

pytest.importorskip("sentence_transformers")
import sentence_transformers as st
from sentence_transformers.sentence_transformer import evaluation, losses

from retention_trainer import ProtectedTask, RetentionMixin, check
from retention_trainer.objectives.embedding.retrieval import ndcg

from ...tiny_kinds import pairs
from .test_embedder import HELD_OUT, PROTECTED, load

PROMPTS = {"query": "owl dog ", "document": "sun "}
SCORED = [
    {"sentence1": row["anchor"], "sentence2": HELD_OUT[number - number % 3]["positive"], "score": 5 - number % 3 * 2}
    for number, row in enumerate(HELD_OUT)
]


@pytest.fixture
def saved(old_of_kind, tmp_path):
    def save(name, include_prompt=True, normalizes=True, **settings):
        model = load(old_of_kind("embedder"))
        model[1].include_prompt = include_prompt
        if not normalizes:
            del model[3]
        for setting, value in ({"prompts": PROMPTS} | settings).items():
            setattr(model, setting, value)
        model.save(str(tmp_path / name), create_model_card=False)
        return str(tmp_path / name)

    return save


def stock_ndcg(folder, rows=HELD_OUT):
    right = {row["anchor"]: {*np.atleast_1d(row["positive"]).tolist()} for row in rows}
    corpus = {text: text for own in right.values() for text in own}
    model = load(folder)
    scores = evaluation.InformationRetrievalEvaluator({query: query for query in right}, corpus, right)(model)
    return scores[f"{model.similarity_fn_name}_ndcg@10"]


@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"default_prompt_name": "query"},
        {"include_prompt": False, "truncate_dim": 5},
        {"prompts": {"query": "owl ", "passage": "sun "}},
    ],
)
def test_vectors_are_those_of_encode_query_and_encode_document(make_of_kind, saved, settings, as_object):
    stock = load(folder := saved("old", **settings))
    model = load(folder) if as_object else folder
    trainer = make_of_kind("embedder", trainer={"model": model, "protected_datasets": PROTECTED})
    items = trainer._inputs.tasks[0].held_out
    with torch.no_grad():
        outputs = trainer._objective.forward(trainer.model.eval(), [item.row for item in items])
    ours = torch.stack([output.values.reshape(3, -1) for output in outputs])[..., : stock.truncate_dim]
    for part, encode in enumerate([stock.encode_query, stock.encode_document]):
        expected = encode([item.example.parts[part] for item in items], normalize_embeddings=True)
        assert ours[:, part].numpy() == pytest.approx(expected, abs=1e-5)


def test_an_adapter_is_saved_and_judged_with_the_prompts(make_of_kind, saved, tmp_path):
    parts = {"model": saved("old", include_prompt=False), "protected_datasets": PROTECTED}
    lora = LoraConfig(r=4, target_modules="all-linear")
    trainer = make_of_kind("embedder", trainer=parts | {"peft_config": lora}, learning_rate=3e-2)
    trainer.train()
    trainer.save_model()
    assert load(tmp_path / "run").prompts == PROMPTS
    assert trainer.check().tasks[0].metric.after == pytest.approx(stock_ndcg(tmp_path / "run"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"prompts": {"document": "sun "}}, "query prompt, from 'owl dog ' to unset"),
        ({"truncate_dim": 2}, "truncate_dim"),
        ({"include_prompt": False}, "pooling"),
        ({"normalizes": False, "similarity_fn_name": "manhattan"}, "similarity_fn_name"),
    ],
)
def test_check_reads_each_model_with_its_own_settings(saved, make_config, change, named):
    old, new = saved("old"), saved("new", **change)
    report = check(old, new, protected_datasets=PROTECTED, args=make_config(objective="embedding"))
    metric = report.tasks[0].metric
    assert (metric.before, metric.after) == pytest.approx((stock_ndcg(old), stock_ndcg(new)))
    assert metric.before != metric.after and named in " ".join(report.differences)


@pytest.mark.parametrize(("given", "query"), [(None, "owl dog red"), ({"anchor": "cat "}, "cat red")])
def test_the_mixin_trains_with_the_models_prompts_unless_given_others(saved, tmp_path, given, query):
    class Trainer(RetentionMixin, st.SentenceTransformerTrainer):
        pass

    model, rows = load(saved("old")), [{"anchor": "red", "positive": "blue"}]
    args = st.SentenceTransformerTrainingArguments(str(tmp_path / "run"), use_cpu=True, prompts=given)
    trainer = Trainer(model, args, Dataset.from_list(rows), protected_datasets=PROTECTED)
    assert trainer.data_collator(rows)["anchor_input_ids"][0].tolist() == model.tokenizer(query)["input_ids"]
    item = trainer._inputs.tasks[0].held_out[0]
    expected = model.tokenizer(f"owl dog {item.example.text}", truncation=True)["input_ids"]
    assert item.row.input_ids[: item.row.labels[0]].tolist() == expected


def test_scored_pairs_train_by_cosent_and_are_judged_by_spearman(make_of_kind, old_of_kind, tmp_path):
    protected = {"sts": ProtectedTask([row | {"sentence1": row["sentence1"][6:]} for row in SCORED], eval=SCORED)}
    target = [row | {"sentence1": f"sun {row['sentence1']}"} for row in SCORED]
    parts = {"train_dataset": target, "eval_dataset": SCORED[:6], "protected_datasets": protected}
    trainer, old = make_of_kind("embedder", trainer=parts, learning_rate=3e-2), load(old_of_kind("embedder"))
    first, second, scores = map(list, zip(*map(dict.values, SCORED), strict=True))
    expected = losses.CoSENTLoss(old)(
        [old.preprocess(first[:6]), old.preprocess(second[:6])], torch.tensor(scores[:6])
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), rel=1e-3)
    trainer.train()
    trainer.save_model()
    metric, stock = trainer.check().tasks[0].metric, evaluation.EmbeddingSimilarityEvaluator(first, second, scores)
    expected = [stock(model)["spearman_cosine"] for model in (old, load(tmp_path / "run"))]
    assert metric.name == "spearman" and [metric.before, metric.after] == pytest.approx(expected)


def test_pairs_that_are_all_labelled_1_are_matches(make_of_kind):
    def results(label):
        new, old = ([row | label for row in pairs(age, 0, 40)] for age in ("new", "old"))
        parts = {"train_dataset": new, "eval_dataset": new[:8], "protected_datasets": {"old": old}}
        trainer = make_of_kind("embedder", trainer=parts)
        (task,) = trainer._inputs.tasks
        return trainer.evaluate()["eval_loss"], task.metric, [item.row.input_ids.tolist() for item in task.held_out]

    assert results({"label": 1}) == results({})


def test_every_positive_counts_and_none_is_a_negative(make_of_kind, old_of_kind):
    rows = [{"query": "red", "pos": ["cat", "owl"], "neg": ["sun"]}, {"query": "red", "pos": ["dog"], "neg": ["cat"]}]
    listed = [row | {"positive": [row["positive"], HELD_OUT[n - 1]["positive"]]} for n, row in enumerate(HELD_OUT)]
    protected = {"old": ProtectedTask(pairs("old", 1000, 60), eval=listed)}
    trainer = make_of_kind("embedder", trainer={"eval_dataset": rows, "protected_datasets": protected})
    red, *passages = load(old_of_kind("embedder")).encode(["red", "cat", "owl", "dog", "sun"])
    logits = 20 * np.array(passages) @ red
    cat, owl, dog = np.logaddexp(logits[:3], logits[3]) - logits[:3]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(((cat + owl) / 2 + dog) / 2, rel=1e-3)
    trainer.train()
    assert trainer.check().tasks[0].metric.before == pytest.approx(stock_ndcg(old_of_kind("embedder"), listed))


def test_ndcg_is_scikit_learns():
    draw = np.random.default_rng(0)
    scores, gains = draw.random((20, 30)), draw.random((20, 30)) < np.linspace(0.2, 0.6, 20)[:, None]
    ours = ndcg(np.argsort(-scores).tolist(), [np.flatnonzero(own).tolist() for own in gains])
    assert ours == pytest.approx(ndcg_score(gains, scores, k=10))


def test_a_new_model_that_cuts_texts_alike_leaves_the_old_models_metric(saved, make_config):
    old, new = saved("old"), saved("new", max_seq_length=2)
    report = check(old, new, protected_datasets=PROTECTED, args=make_config(objective="embedding"))
    assert report.tasks[0].metric.before == pytest.approx(stock_ndcg(old)) and report.verdict == "forgot"
