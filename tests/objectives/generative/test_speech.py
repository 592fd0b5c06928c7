"""Whisper, against its own loss, the stock pipeline and a word error rate worked out by hand."""

import random

import numpy as np
import pytest
import torch
import transformers as hf

from retention_trainer import InputError, ProtectedTask

from ...tiny_kinds import as_wav, recordings, tone


def test_the_loss_and_the_transcripts_are_the_stock_models(make_of_kind, old_of_kind, tmp_path):
    rows = recordings("old", 2000, 4)
    rows[0]["text"] = f"{rows[0]['text'].upper()}, owl!"  # One word of the five is missed.
    protected = {"old": ProtectedTask(recordings("old", 1000, 5), eval=rows)}
    trainer = make_of_kind("whisper", trainer={"protected_datasets": protected}, learning_rate=0.05)
    trainer.train()
    trainer.save_model()
    task, _ = trainer.check().tasks
    assert (task.metric.before, task.metric.greater_is_better) == (pytest.approx(0.2), False)

    transcribe, losses = hf.pipeline("automatic-speech-recognition", str(tmp_path / "run"), device="cpu"), []
    texts = {
        transcribe(row["audio"]["array"], generate_kwargs={"num_beams": 1, "max_new_tokens": 5})["text"].strip()
        for row in rows
    }
    assert task.answers.examples and {pair.new for pair in task.answers.examples} <= texts
    transcribe.tokenizer.set_prefix_tokens(language="en", task="transcribe")
    for row in rows:
        features = transcribe.feature_extractor(row["audio"]["array"], sampling_rate=16_000, return_tensors="pt")
        labels = torch.tensor([transcribe.tokenizer(" " + row["text"]).input_ids[1:]])
        losses.append(transcribe.model(**features, labels=labels).loss.item())
    assert task.after == pytest.approx(np.mean(losses), rel=1e-4)


def test_audio_is_read_from_any_form_at_any_rate(make_of_kind, tmp_path):
    def sound(number, rate):
        return tone("blue", random.Random(number), rate)

    (path := tmp_path / "a.wav").write_bytes(as_wav((sound(0, 44_100) * 2**15).astype(np.int16), 44_100))
    forms = [
        str(path),
        as_wav(sound(1, 8000), 8000),
        {"bytes": as_wav(np.stack([sound(2, 48_000)] * 2, 1), 48_000), "path": None},
        {"array": sound(3, 22_050).tolist(), "sampling_rate": 22_050},
        {"array": np.stack([sound(4, 16_000)] * 2), "sampling_rate": 16_000},
    ]
    held_out = [{"audio": audio, "text": "blue"} for audio in forms]
    protected = {"old": ProtectedTask(recordings("old", 1000, 5), eval=held_out)}
    task, _ = make_of_kind("whisper", trainer={"protected_datasets": protected}).check().tasks
    assert (task.rows, task.metric.before) == (5, 0)


def test_audio_alone_protects_the_old_models_transcripts(make_of_kind):
    rows = recordings("old", 1000, 20)
    trainer = make_of_kind(
        "whisper",
        trainer={"protected_datasets": {"old": [{"audio": row["audio"]} for row in rows]}},
        method="none",
        max_steps=20,
        learning_rate=1e-2,
    )
    trainer.train()
    task, _ = trainer.check().tasks
    assert task.flips.sure == task.rows == 4
    assert all(pair.old == rows[int(pair.prompt.split()[-1]) - 1]["text"] for pair in task.answers.examples)


def test_translation_is_kept_and_judged_as_stock_generate_gives_it(make_of_kind, old_of_kind):
    rows = recordings("old", 1000, 20)
    settings = {"method": "none", "max_steps": 20, "learning_rate": 1e-2}
    trainer = make_of_kind("whisper", trainer={"protected_datasets": {"old": rows}}, **settings)
    trainer.train()
    plain, translation = trainer._inputs.tasks
    assert [item.question for item in plain.held_out] == [item.question for item in translation.held_out]
    audio = [rows[int(item.question.split()[-1]) - 1]["audio"]["array"] for item in translation.held_out]
    features = trainer.processing_class(audio, sampling_rate=16_000, return_tensors="pt").input_features
    old = hf.WhisperForConditionalGeneration.from_pretrained(old_of_kind("whisper"))
    stock = old.generate(features, task="translate", return_dict_in_generate=True, force_unique_generate_call=True)
    protected = trainer._run.old_results(trainer.model, has_trained=True).tasks[1]
    for row, ids in zip(protected, stock.sequences.tolist(), strict=True):
        assert row.answer_ids == ids[1 : len(row.answer_ids) + 1]
    assert [task.name for task in trainer.check().tasks] == ["old", "old/translation"]
    with pytest.raises(InputError, match='no mode "timestamps"'):  # It has no tokens for times.
        make_of_kind("whisper", trainer={"protected_datasets": {"old": ProtectedTask(rows, modes=["timestamps"])}})


def test_a_run_that_protected_no_other_mode_resumes_without_them(make_of_kind):
    for modes, steps in (([], 1), (None, 2)):
        protected = {"protected_datasets": {"old": ProtectedTask(recordings("old", 1000, 10), modes=modes)}}
        trainer = make_of_kind("whisper", trainer=protected, max_steps=steps, save_strategy="steps")
        trainer.train(modes is None)
    assert trainer.state.global_step == 2
    assert any(message.startswith("old/translation: the checkpoint") for message in trainer._inputs.warnings.messages)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"audio": b"not audio"}, "damaged"),
        ({"audio": [0.0, 0.1]}, "sampling_rate"),
        ({"audio": "missing.wav"}, "cannot read the audio"),
        ({"audio": {"array": np.zeros(3000), "sampling_rate": 1000}}, "lasts 3 s, and the model hears up to 1 s"),
        ({"audio": {"array": np.zeros(300), "sampling_rate": 1000}, "language": "germen"}, 'Did you mean "german"'),
    ],
)
def test_a_bad_row_is_refused(make_of_kind, row, cause):
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        make_of_kind("whisper", trainer={"train_dataset": [row | {"text": "sun"}]})


def test_each_row_is_transcribed_in_its_own_language(make_of_kind):
    rows = [row | {"language": language} for row, language in zip(recordings("old", 0, 2), ("en", None), strict=True)]
    protected = {"old": ProtectedTask(recordings("old", 1000, 3), eval=rows)}
    trainer = make_of_kind(
        "whisper", trainer={"protected_datasets": protected}, processor_kwargs={"language": "zh"}, bf16=True
    )
    items = sorted(trainer._inputs.tasks[0].held_out, key=lambda item: item.question)
    answers = trainer._scorer.answer([item.row for item in items], trainer._scorer.progress("", 0))
    assert trainer.processing_class.tokenizer.convert_ids_to_tokens([ids[0] for ids in answers]) == [
        "<|en|>",
        "<|zh|>",
    ]


@pytest.mark.parametrize(("locale", "token"), [("zh-CN", "<|zh|>"), ("en_GB", "<|en|>"), ("rw", "<|zh|>")])
def test_a_locale_gives_the_language_unless_whisper_lacks_it(make_of_kind, locale, token):
    parts = {"train_dataset": [recordings("new", 0, 1)[0] | {"locale": locale}]}
    parts |= {"protected_datasets": {"old": recordings("old", 1000, 3)}}
    trainer = make_of_kind("whisper", trainer=parts, processor_kwargs={"language": "en" if "zh" in locale else "zh"})
    assert trainer.processing_class.tokenizer.convert_ids_to_tokens(trainer.train_dataset[0]["labels"][0]) == token
