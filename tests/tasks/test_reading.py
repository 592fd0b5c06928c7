"""Which rows are dropped, counted or refused, and what the user is told."""

from itertools import cycle

import datasets
import pytest
from transformers import AutoTokenizer, BertConfig, LlamaConfig

from retention_trainer import InputError, ProtectedTask
from retention_trainer.cli.dry_run import describe_rows
from retention_trainer.objectives.classification.text import TextClassification
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.tasks.inputs import Inputs
from retention_trainer.tasks.target import HostTarget

from .. import tiny

Q, A = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
ROWS = [{"prompt": f"say {number}", "completion": "red"} for number in range(300)]
OTHERS = tiny.skill_rows("first")[:3]
CALL = {"name": "f", "arguments": '{"n": 1}'}
#: Rows with the `row_key` that they had in the first release, which read these rightly.
STABLE = {
    10844351821202707150: {"instruction": "Q", "input": "x", "output": "A", "system": "", "history": [], "label": 0},
    4634492465454603412: {
        "conversations": [{"from": "human", "value": "Q", "weight": 0}, {"from": "gpt", "value": "A", "train": True}]
    },
    10702042604549239787: {
        "messages": [Q, {"role": "assistant", "tool_calls": [{"function": CALL}]}],
        "tools": [{"name": "f"}],
    },
    2844931468268924360: {"prompt": "Q", "chosen": "A", "rejected": "B"},
}


@pytest.fixture(scope="module")
def chat_tokenizer():
    return tiny.make_tokenizer(tiny.CHATML)


@pytest.fixture
def read(make_config, chat_tokenizer):
    def read(train=OTHERS, task=OTHERS, kind=CausalLM, **settings):
        objective = kind(chat_tokenizer, LlamaConfig(), make_config(**settings))
        return Inputs(train, None, {"t": task}, objective)

    return read


def items(inputs):
    (task,) = inputs.tasks
    return task.replay + task.validation + task.held_out


def told(inputs, word):
    return [warning for warning in inputs.warnings.messages if word in warning]


@pytest.mark.parametrize(
    "bad",
    [
        {"instruction": "Q", "input": "", "output": " "},
        {"prompt": None, "completion": "A"},
        {"messages": [Q, A | {"content": None}]},
        {"messages": [Q, A | {"content": "\n"}]},
        {"messages": [Q, A | {"train": False}]},
        {"conversations": [], "id": 1},
        {"messages": [Q, A], "label": False},
        {"instruction": "Q", "output": "A", "kto_tag": "False"},
    ],
)
def test_one_unusable_row_is_dropped_and_named_and_alone_it_is_an_error(read, tmp_path, bad):
    path = tiny.write_jsonl(tmp_path / "a.jsonl", [ROWS[0], bad, ROWS[1]])
    as_target, as_task = read(train=path), read(task=path)
    assert (len(as_target.target.train), len(items(as_task))) == (2, 2)
    for inputs in (as_target, as_task):
        (warning,) = told(inputs, "dropped")
        assert warning.startswith(f"{path}: dropped 1 of 3 rows that cannot be used. {path}, line 2: ")
    with pytest.raises(InputError, match=r"1 of 1 rows cannot be used, which leaves .*row 1: "):
        read(train=[bad])


@pytest.mark.parametrize("role", ["train", "task"])
def test_one_row_in_a_hundred_may_be_dropped_and_no_more(read, role):
    # One kind is found by reading and the other by encoding. They count together.
    bad = [{"prompt": " ", "completion": "A"}] * 2 + [{"messages": [Q, A | {"content": ""}]}]
    (warning,) = told(read(**{role: bad + ROWS[:297]}), "dropped 3 of 300 rows")
    assert all(place in warning for place in ("row 1: the prompt is empty", "Also row 2.", "row 3: the answer is"))
    with pytest.raises(InputError, match="3 of 299 rows cannot be used, which is more than 1%"):
        read(**{role: bad + ROWS[:296]})


def test_a_list_of_paths_is_one_source(read, tmp_path):
    paths = [tiny.write_jsonl(tmp_path / f"{name}.jsonl", ROWS[:2]) for name in "ab"]
    paths.append(tiny.write_jsonl(tmp_path / "c.jsonl", [ROWS[2], {"prompt": "Q"}]))
    inputs = read(paths, paths[:2])
    assert (len(inputs.target.train), len(inputs.target.dataset(paths[:2], "eval_dataset"))) == (5, 4)
    assert told(inputs, f"{paths[0]} and 2 more: dropped 1 of 6 rows that cannot be used. {paths[2]}, line 2")


def test_an_endless_stream_is_judged_on_its_first_rows(read):
    def stream(rows):
        return datasets.IterableDataset.from_generator(lambda: cycle(rows))

    bad = {"prompt": "Q", "completion": ""}
    assert told(read(stream([*ROWS[:299], bad]), apply_chat_template=False), "dropped 3 of 1000 rows")
    for rows in ([ROWS[0], bad], [{"prompt": "", "completion": "A"}]):
        with pytest.raises(InputError, match="of 1000 rows cannot be used"):
            read(stream(rows), apply_chat_template=False)


def test_answers_that_are_not_learnt_need_not_be_good(read):
    rows = [{"prompt": row["prompt"], "completion": "A", "label": False} for row in ROWS[:10]]
    assert len(items(read(task=ProtectedTask(rows, answers="model")))) == 10
    hosted = read(HostTarget(rows), ProtectedTask(OTHERS, eval=ROWS[8:12]))
    assert (len(hosted.tasks[0].held_out), told(hosted, "dropped"), told(hosted, "not searched")) == (2, [], [])


@pytest.mark.parametrize("empty", [[], None, "", " ", "[]", "null", {}])
def test_an_empty_list_of_calls_is_no_calls(make_config, empty):
    strict = (
        "{% if messages | selectattr('tool_calls', 'defined') | list %}{{ raise_exception('no call') }}{% endif %}"
    )
    objective = CausalLM(tiny.make_tokenizer(strict + tiny.CHATML), LlamaConfig(), make_config())
    rows = [{"messages": [Q | keys, A | keys]} for keys in ({}, {"tool_calls": empty, "function_call": empty})]
    plain, padded = Inputs(rows, None, {"t": OTHERS}, objective).target.train
    assert padded == plain


def test_a_remark_is_counted_and_given_once(read):
    rows = [*ROWS[:2], *({"messages": [Q, A | {"weight": weight}]} for weight in (0.5, 2, 1))]
    (warning,) = told(read(rows), "weight")
    assert warning.startswith("train_dataset: 2 of 5 rows (such as train_dataset, row 3): a turn's weight is")


def test_a_long_text_is_learnt_whole_and_its_windows_share_a_role(read, chat_tokenizer):
    texts = [{"text": f"{word} " * 30 + word} for word in tiny.WORDS]
    inputs = read(texts[:1], texts[1:], max_length=8)
    learnt = [token for labels in inputs.target.train["labels"] for token in labels[1:]]
    assert learnt == [*chat_tokenizer.encode(texts[0]["text"])[1:], chat_tokenizer.eos_token_id]
    (task,) = inputs.tasks
    assert len(items(inputs)) >= 7 * 5
    assert sum(len({item.group for item in role}) for role in (task.replay, task.validation, task.held_out)) == 7


def test_without_a_template_system_and_history_join_the_prompt(read):
    row = {"instruction": "Q", "output": " A", "system": "S", "history": [["q", "a"]]}
    assert r"S\n\nq\n\na\n\nQ« A<|end|>»" in describe_rows(read([row], apply_chat_template=False))


def test_rows_keep_the_keys_that_the_first_release_gave_them(read):
    for key, row in STABLE.items():
        assert [item.row_key for item in items(read(task=[row]))] == [key]


def test_a_users_text_cannot_drive_the_terminal(read, caplog):
    text = "\x1b[2J\r\x9b\u202e\u2066"
    rows = [{"prompt": text, "completion": text, "kind": text + "a"}]
    inputs = read(rows, ProtectedTask(rows, split_by="kind"))
    inputs.warnings.say(text)
    with pytest.raises(InputError, match="no known column") as error:
        read([{text: "a"}])
    for shown in (describe_rows(inputs), "".join(caplog.messages), str(error.value)):
        assert "[2J" in shown
        assert not set(shown) & set("\x1b\r\x9b\u202e\u2066")


@pytest.fixture
def new_classes(make_config, old_classifier):
    tokenizer = AutoTokenizer.from_pretrained(old_classifier("bert"))

    config = BertConfig(id2label={0: "red", 1: "cat"}, problem_type="single_label_classification")

    def new_classes(labels):
        objective = TextClassification(tokenizer, config, make_config())
        rows = [{"text": "a", "label": label} for label in labels]
        Inputs(rows, None, {"t": [{"text": "b", "label": "red"}]}, objective)
        return objective.classes.names[2:]

    return new_classes


@pytest.mark.parametrize(
    "labels",
    [
        ["['red', 'cat']"],
        ["['blue']"],
        ["[0 1 0]"],
        [["red"]],
        ["red, cat"],
        ["owl|red", "owl"],
        [0.25, 0.7],
        [f"0.{number}" for number in range(11, 40)] * 2,
    ],
)
def test_several_labels_and_scores_do_not_become_classes(new_classes, labels):
    with pytest.raises(InputError, match=r"row 1: the label.*problem_type"):
        new_classes(labels)


@pytest.mark.parametrize(
    "labels", [["Speed limit, 30", "Speed limit, 50", "1.5", "2.5"], ["1.5", "2.5"] * 2, ["[UNK]", "red, dark"]]
)
def test_names_that_only_look_like_them_do(new_classes, labels):
    assert set(new_classes(labels)) == set(labels)
