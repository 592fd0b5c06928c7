"""A new kind of model, criterion or method is one class and one list entry."""

import json
from typing import ClassVar

import datasets
import pytest
import torch
from transformers import AutoModelForAudioClassification, Wav2Vec2Config, set_seed

from retention_trainer import ProtectedTask, Report, RetentionTrainer
from retention_trainer.evaluation.criteria import CRITERIA
from retention_trainer.evaluation.criteria.base import Criterion, Finding
from retention_trainer.objectives import registry
from retention_trainer.objectives.base import Objective
from retention_trainer.objectives.capabilities import HasClasses
from retention_trainer.objectives.rows import Output, Row, tensors_in
from retention_trainer.optim.methods import register_method
from retention_trainer.optim.methods.baselines import Replay
from retention_trainer.report.results import Column

from . import tiny
from .evaluation.test_metrics import error_rate


class AudioClassification(Objective, HasClasses):
    name = "audio_classification"
    model_class = AutoModelForAudioClassification
    model_types = ("wav2vec2",)
    default_metric = "error_rate"
    metrics: ClassVar = {"error_rate": error_rate}
    features: ClassVar = {"payload": datasets.Value("binary"), "labels": datasets.Value("int64")}
    class_names = ("quiet", "loud")

    @staticmethod
    def read_columns(cells):
        return cells.example(text=json.dumps(cells.values["samples"]), label=cells.values["label"])

    def encode(self, example):
        return Row.of(labels=[example.label]).with_tensors({"input_values": torch.tensor(json.loads(example.text))})

    def record(self, row, training):
        return {"payload": row.payload, "labels": int(row.labels[0])}

    def collate(self, records):
        values = torch.stack([tensors_in(record["payload"])["input_values"] for record in records])
        return {"input_values": values, "labels": torch.tensor([record["labels"] for record in records])}

    def batch_size(self, batch):
        return len(batch["labels"])

    def forward(self, model, rows, as_old=False):
        log_probs = model(torch.stack([row.tensors["input_values"] for row in rows])).logits.log_softmax(-1)
        return [
            Output.of(own[None], torch.tensor(row.labels).long()) for own, row in zip(log_probs, rows, strict=True)
        ]

    def show(self, row):
        return "a recording"


def test_a_kind_with_tensors_for_rows_and_a_metric_that_is_better_when_lower(make_config, monkeypatch):
    monkeypatch.setattr(registry, "OBJECTIVES", [*registry.OBJECTIVES, AudioClassification])
    set_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4], "num_conv_pos_embedding_groups": 1}
    model = AutoModelForAudioClassification.from_config(Wav2Vec2Config(**sizes, **convolutions, mask_time_prob=0))
    values, labels = torch.randn(48, 32), torch.arange(48) % 2
    rows = [{"samples": one.tolist(), "label": int(label)} for one, label in zip(values, labels, strict=True)]
    protected = {"old": ProtectedTask(rows[8:28], eval=rows[28:])}
    trainer = RetentionTrainer(model, make_config(max_steps=2), train_dataset=rows[:8], protected_datasets=protected)
    trainer.train()
    (task,) = trainer.check().tasks
    expected = model.eval()(values[28:], labels=labels[28:])
    assert task.after == pytest.approx(expected.loss.item(), abs=1e-5)
    assert (task.metric.name, task.metric.greater_is_better) == ("error_rate", False)
    assert task.metric.after == pytest.approx((expected.logits.argmax(-1) != labels[28:]).float().mean().item())


class LongRows(Criterion):
    name = "long_rows"

    def read_row(self, row, output, outputs):
        return len(row)

    def judge(self, measured, evidence, alpha):
        longest = max(length for _, length in measured)
        return Finding("forgot", "a row is too long", {"longest": longest})

    def columns(self, results):
        return [Column("longest", lambda task: str(task.details["longest"]))]

    def advice(self, result):
        return ["Shorten it."]


def test_a_criterion_reaches_the_verdict_the_table_and_the_json(make_trainer, tokenizer, tmp_path):
    rows = tiny.unseen_rows("last", 12)
    trainer = make_trainer(trainer={"protected_datasets": {"last": ProtectedTask(rows[:10], eval=rows[10:])}})
    CRITERIA.append(LongRows())
    try:
        text = " ".join(str(report := trainer.check()).split())
    finally:
        CRITERIA.pop()
    longest = max(len(tiny.tokenise(tokenizer, row)["input_ids"]) for row in rows[10:])
    assert (report.verdict, report.tasks[0].details) == ("forgot", {"longest": longest})
    assert "longest" in text and "a row is too long" in text and "Shorten it." in text
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


class DoubleReplay(Replay):
    name = "double_replay"

    @classmethod
    def arguments(cls, args, tasks, plans):
        return super().arguments(args, tasks, plans) | {"weight": 2 * args.replay_weight}


def test_a_method_is_known_by_its_name_once_it_is_registered(make_trainer):
    register_method(DoubleReplay)
    doubled = make_trainer("doubled", method="double_replay", replay_weight=0.25)
    replay = make_trainer("replay", method="replay", replay_weight=0.5)
    for trainer in (doubled, replay):
        trainer.train()
    assert torch.equal(tiny.weights(doubled.model), tiny.weights(replay.model))
