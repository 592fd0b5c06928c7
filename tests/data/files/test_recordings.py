"""Speech corpora as they are distributed. Each sample of the recording is its own time, which shows any cut."""

import io
import json

import datasets
import numpy as np
import pytest
import soundfile

from retention_trainer import InputError
from retention_trainer.data.columns import audio
from retention_trainer.data.sources import Source

from .test_boxes import write

RATE = 1000
TIMES = np.arange(4400, dtype=np.float32) / RATE


def wav(samples=TIMES):
    soundfile.write(file := io.BytesIO(), samples, RATE, "FLOAT", format="WAV")
    return file.getvalue()


def examples(rows):
    return list(Source(rows, "rows").examples(audio.recording))


def heard(rows):
    return [(example.messages[-1]["content"], audio.seconds_of(example.payload)) for example in examples(rows)]


@pytest.mark.parametrize("column", ["file_name", "speech_file_name"])
@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("is_at_top", [False, True])
def test_an_audiofolder_gives_each_split(tmp_path, column, suffix, is_at_top):
    write(tmp_path, {"data/train/a.wav": wav(TIMES[:1000]), "data/test/a.wav": wav(TIMES[:2000])})
    tables = {f"data/{split}": [{column: "a.wav", "text": split}] for split in ("train", "test")}
    if is_at_top:
        tables = {"": [row | {column: f"{folder}/a.wav"} for folder, (row,) in tables.items()]}
    for folder, rows in tables.items():
        save = getattr(datasets.Dataset.from_list(rows), f"to_{suffix.removesuffix('l')}")
        save(tmp_path / folder / f"metadata.{suffix}")
    assert (heard(tmp_path), heard(f"{tmp_path}@test")) == ([("train", 1)], [("test", 2)])


def test_common_voice(tmp_path, caplog):
    sentences = {"train": ['"Hej', 'då"', '"Hej då"'], "dev": ['Sa "hej"'], "validated": ["a"], "other": ["b"]}
    files = {
        f"sv-SE/{name}.tsv": "client_id\tpath\tsentence\tlocale\tsegment\n"
        + "".join(f"0\ta.mp3\t{text}\tsv-SE\t\n" for text in texts)
        for name, texts in sentences.items()
    }
    files |= {"sv-SE/clip_durations.tsv": "clip\tduration[ms]\n", "sv-SE/validated_sentences.tsv": "sentence\n"}
    folder = write(tmp_path, files | {"sv-SE/clips/a.mp3": wav()}) / "sv-SE"
    for path in (tmp_path, folder, folder / "train.tsv"):
        assert heard(path) == [(text, 4.4) for text in sentences["train"]]
    assert (heard(f"{folder}@validation"), heard(f"{folder}@validated")) == ([('Sa "hej"', 4.4)], [("a", 4.4)])
    assert examples(folder)[0].template_kwargs == {"language": "sv-SE"}
    for name in ("train.tsv", "dev.tsv"):
        (folder / name).unlink()
    assert heard(folder) == [("a", 4.4)]
    assert not caplog.text


def test_each_manifest_of_a_folder_or_a_slice_has_its_own_files(tmp_path):
    for seconds in (1, 2):
        rows = "\n".join(json.dumps({"audio": "a.wav", "text": text}) for text in "abc")
        write(tmp_path / str(seconds), {"rows.jsonl": rows, "a.wav": wav(TIMES[: seconds * RATE])})
    assert heard(tmp_path) == [(text, seconds) for seconds in (1, 2) for text in "abc"]
    assert heard(f"{tmp_path}@train[:1]+train[2:4]") == [("a", 1), ("c", 1), ("a", 2)]


@pytest.mark.parametrize(
    ("columns", "first", "last"),
    [
        ({"offset": 1.5, "duration": 0.25}, 1500, 1750),
        ({"offset": "4", "duration": ""}, 4000, 4400),
        ({"duration": 0.5}, 0, 500),
        ({"start": "0:01,5", "end": "00:00:02"}, 1500, 2000),
        ({"start_ms": 4000, "end_ms": 4600}, 4000, 4400),
        ({"start_time": 3, "end_time": -1}, 3000, 4400),
    ],
)
def test_a_segment_is_cut_before_any_limit(tmp_path, monkeypatch, columns, first, last):
    monkeypatch.setattr(audio, "MAX_AUDIO_BYTES", 8000)
    row = {"audio_filepath": "/home/zoe/corpus/wavs/a.wav", "text": "a"} | columns
    (example,) = examples(write(tmp_path, {"wavs/a.wav": wav(), "manifest.json": json.dumps(row)}))
    np.testing.assert_array_equal(audio.samples_of(example.payload, RATE), TIMES[first:last])


@pytest.mark.parametrize(
    "columns",
    [
        {"duration": 4},
        {"duration": 4400},
        {"offset": 0, "duration": 4.38},
        {"begin_time": 600, "end_time": 604.4},
        {"channel": 1},
    ],
)
def test_columns_that_describe_the_whole_file_leave_it_as_it_is(columns):
    assert examples([{"audio": (file := wav())} | columns])[0].payload == file


def test_a_segment_of_an_mp3_is_as_in_the_whole_file():
    soundfile.write(file := io.BytesIO(), np.sin(np.arange(80_000) / 9) / 2, 16_000, format="MP3")
    (example,) = examples([{"audio": file.getvalue(), "offset": 3, "duration": 1}])
    whole = audio.samples_of(file.getvalue(), 16_000)
    np.testing.assert_allclose(audio.samples_of(example.payload, 16_000), whole[48_000:64_000], atol=1e-4)


def test_segments_and_channels_of_one_file_are_different_rows():
    file = wav(np.column_stack([TIMES, -TIMES]))
    rows = [{"offset": 0, "channel": 0}, {"offset": 1, "channel": "A"}, {"offset": 1, "channel": "1"}]
    found = examples([{"audio": file, "duration": 1} | row for row in rows])
    assert [audio.samples_of(example.payload, RATE)[500] for example in found] == [0.5, 1.5, -1.5]
    assert len({example.input_key for example in found}) == 3


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"start": 1000, "end": 2000}, "from 1000 to 2000 s is not within the audio's 4.4 s"),
        ({"start": 2, "end": 1}, "does not end after its start"),
        ({"offset": "soon"}, '"offset" is "soon"'),
        ({"start_sample": 16}, '"start_sample" counts samples'),
        ({"channel": 2}, "Count them from 0"),
        ({"source_lang": "de", "target_lang": "en"}, '"target_lang" changes what the row means'),
    ],
)
def test_a_bad_segment_is_refused(columns, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        examples([{"audio": wav(np.column_stack([TIMES, TIMES]))} | columns])
