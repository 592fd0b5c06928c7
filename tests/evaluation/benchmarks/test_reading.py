import sys

import pytest

from retention_trainer import InputError, RetentionConfig
from retention_trainer.evaluation.benchmarks import choices
from retention_trainer.evaluation.benchmarks.suite import Benchmarks
from retention_trainer.modeling.loading import ModelSource
from retention_trainer.objectives.registry import make_objective
from retention_trainer.tasks.inputs import Inputs

from ... import tiny

ROW = {"question": "Which?", "choices": ["red", "blue", "green"], "answer": 1}
LABELLED = list(enumerate(ROW["choices"], 1))


@pytest.fixture(scope="module")
def read(old_model):
    objective = make_objective(ModelSource(old_model, None), RetentionConfig("unused"))

    def read(given, target=(), protected=()):
        tasks = {"t": [*protected] or tiny.unseen_rows("first", 1)}
        return Benchmarks({"b": given}, Inputs([*target] or tiny.skill_rows("new")[:1], None, tasks, objective))

    return read


@pytest.mark.parametrize(
    "row",
    [
        *(ROW | {"answer": answer} for answer in (1, 1.0, "1", "B", "b", "(B)", "blue", " blue ")),
        ROW | {"choices": "['red', 'blue', 'green']"},
        ROW | {"choices": {"A": "red", "B": "blue", "C": "green"}, "answer": "B"},
        {"question": "Which?", "choices": {"text": ROW["choices"], "label": ["A", "B", "C"]}, "answerKey": "B"},
        {"question": "Which?", "choices": {"text": ROW["choices"], "label": ["1", "2", "3"]}, "answerKey": "2"},
        {
            "question": {"stem": "Which?", "choices": [{"text": one, "label": str(n)} for n, one in LABELLED]},
            "answerKey": "2",
        },
        {"Question": "Which?", "A": "red", "B": "blue", "C": "green", "D": "", "Answer": "B"},
    ],
)
def test_layouts_of_multiple_choice(read, row):
    (benchmark,) = read([row]).all
    assert (benchmark.rows[0].text, benchmark.rows[0].choices) == ("Which?", ROW["choices"])
    assert benchmark.questions[0].expected == 1


ASKED = "It rains.\nQuestion: is it wet?\nAnswer:"
HELLASWAG = {"activity_label": "Tea", "ctx": "", "ctx_a": "[header] Boil it. [title] Pour", "ctx_b": "then"}


@pytest.mark.parametrize(
    ("row", "wrong", "right"),
    [
        *(
            ({"passage": "It rains.", "question": "is it wet"} | answer, (ASKED, " no"), (ASKED, " yes"))
            for answer in ({"answer": True}, {"label": True}, {"label": 1}, {"answer": "TRUE"}, {"answer": "yes"})
        ),
        *(
            (row, (ASKED, " a"), (ASKED, " b"))
            for row in (
                {"context": "It rains.", "question": "is it wet?", "choices": ["a", "b"], "answer": 1},
                {"article": "It rains.", "questions": ["is it wet?"], "options": [["a", "b"]], "answers": ["B"]},
                {
                    "article": "It rains.",
                    "problems": "[{'question': 'is it wet?', 'options': ['a', 'b'], 'answer': 'B'}]",
                },
                {"context": "It rains.", "question": "is it wet?", "label": "2"}
                | {"answerA": "a", "answerB": "b", "answerC": "c"},
                {"support": " It rains.", "question": "is it wet?", "correct_answer": "b"}
                | {"distractor1": "a", "distractor2": "c", "distractor3": "d"},
            )
        ),
        *(
            (
                HELLASWAG | {"endings": ["run [step] off.", "sip."], "label": label},
                ("Tea: Boil it.. Pour Then", " run off."),
                ("Tea: Boil it.. Pour Then", " sip."),
            )
            for label in (1, "1")
        ),
        (
            {"sentence": "So _ won.", "option1": "Al", "option2": "Bo", "answer": "2"},
            ("So Al", " won."),
            ("So Bo", " won."),
        ),
        (
            {"goal": "Dry it", "sol1": "a", "sol2": "b", "label": 1},
            ("Question: Dry it\nAnswer:", " a"),
            ("Question: Dry it\nAnswer:", " b"),
        ),
        (
            {"premise": "It is wet.", "question": "cause", "choice1": "Sun.", "choice2": "Rain.", "label": 1},
            ("It is wet because", " sun."),
            ("It is wet because", " rain."),
        ),
    ],
)
def test_published_layouts_and_their_prompts(read, monkeypatch, row, wrong, right):
    pairs = []
    monkeypatch.setattr(choices, "encode_pair", lambda _, *pair: pairs.append(pair))
    (benchmark,) = read([row]).all
    assert (pairs[0], pairs[benchmark.questions[0].expected], benchmark.metric_name) == (wrong, right, "accuracy")


def test_a_written_answers_passage_comes_before_its_question(read):
    hub = {"context": "It rains.", "question": "is it wet?", "answers": {"text": ["yes"], "answer_start": [0]}}
    questions = [{"question": "is it wet?", "answers": [{"text": "very", "answer_start": 0}]}]
    original = {"title": "Rain", "paragraphs": [{"context": "It rains.", "qas": questions * 2}]}
    (benchmark,) = read([hub, original]).all
    assert [one.prompt[-1]["content"] for one in benchmark.examples] == [ASKED] * 3
    assert [one.expected for one in benchmark.questions] == ["yes", "very", "very"]


def test_a_column_that_is_not_read_is_named(read):
    assert any('"hint" column is not read' in one for one in read([ROW | {"hint": "The sky."}]).warnings.messages)


def test_one_question_about_two_passages_counts_twice(read):
    (benchmark,) = read([ROW | {"passage": "One."}, ROW | {"passage": "Two."}]).all
    assert len({question.group for question in benchmark.questions}) == 2


def test_an_answer_that_may_be_an_index_or_a_text_is_read_as_the_other_rows_are(read):
    def answers(*given, **settings):
        rows = [{"q": "Sum?", "choices": ["1", "2", "7"], "answer": answer} for answer in given]
        (benchmark,) = read({"path": rows, "columns": {"question": "q"}} | settings).all
        return [question.expected for question in benchmark.questions]

    assert (answers("2", "7"), answers("2", "0"), answers(2), answers("2", answer_is="text")) == (
        [1, 2],
        [2, 0],
        [2],
        [1],
    )
    with pytest.raises(InputError, match=r"row 1: .* index or its text.* answer_is"):
        answers("2", "1")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([ROW, ROW | {"answer": 3}], 'row 2: the answer "3" names none of the 3 choices'),
        ([{"goal": "Dry it", "sol1": "a", "sol2": "b", "label": -1}], "row 1: .* test split often has no answers"),
        ([ROW | {"answer": -1}], "names none"),
        ([ROW | {"answer": True}], "names none"),
        ([ROW, ROW | {"answer": None}], 'row 2: "answer" is missing'),
        ([ROW | {"question": " "}], '"question" is missing or empty'),
        ([ROW | {"choices": ["red"]}], "two or more"),
        ([ROW | {"choices": ["red", ""]}], "choice 2 is empty"),
        ([{"question": "Which?", "A": "", "B": "", "answer": "A"}], 'row 1: "choices" is'),
        ({"path": [{"question": "Sum?", "answer": "2"}], "metric": "absent.py:score"}, "absent.py"),
        ("lm_eval:absent.yaml", "absent.yaml: no such file"),
        ([{"prompt": "Why?"}], "needs a question and its answer"),
        (
            {"path": [{"question": "Sum?", "answer": "many"}], "metric": "final_number"},
            "row 1: the answer has no number",
        ),
        ([{"question": "red " * 2000, "answer": "red"}], "row 1: max_length leaves no room"),
        ({"path": [ROW], "metric": "rougeL"}, "scored by accuracy"),
        ({"path": [ROW], "max_row": 3}, 'Did you mean "max_rows"'),
        ({"path": [ROW], "max_rows": 0}, "max_rows is 0"),
        ({"path": [ROW], "num_fewshot": 5}, "num_fewshot is for lm_eval:TASK"),
        ({"metric": "accuracy"}, "no rows"),
    ],
)
def test_bad_input_is_refused(read, given, message):
    with pytest.raises(InputError, match=f'benchmark "b": .*{message}'):
        read(given)


def test_questions_that_are_trained_on_are_left_out(read):
    long = "Which of the three colours on this list has the sky?"
    questions = ["What is 2+3?", "Name a cat.", long, "Name a dog.", "What is 2-3?", "cat"]
    prompts = ["what is 2 + 3", "Question: Name a cat.\nAnswer:", f"Think first. {long} A) red B) blue"]
    target = [{"prompt": prompt, "completion": "red"} for prompt in prompts]
    benchmarks = read([ROW | {"question": text} for text in questions], target, [{"prompt": "NAME A DOG"}])
    assert benchmarks.describe() == ["Benchmark b: 2 rows, by accuracy"]
    assert any('4 of 6 rows, such as "What is 2+3?"' in message for message in benchmarks.warnings.messages)


def test_a_missing_harness_names_the_extra(read, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)  # Importing it then fails.
    with pytest.raises(InputError, match=r"pip install .retention-trainer\[lm_eval\]"):
        read("lm_eval:arc_easy")


@pytest.mark.parametrize(
    ("answers", "metric"),
    [(["1 + 1\n#### 2", "#### 3"], "final_number"), ([42, "1,000.5"], "final_number"), (["2", "2 cats"], "rougeL")],
)
def test_the_default_metric_follows_the_answers(read, answers, metric):
    assert read([{"question": "How many?", "answer": answer} for answer in answers]).all[0].metric_name == metric


def test_a_function_is_tried_on_the_benchmarks_own_answers(read):
    def marked(predictions, references):
        return sum(theirs.split("=")[1] in ours for ours, theirs in zip(predictions, references, strict=True))

    assert read({"path": [{"question": "Sum?", "answer": "1+1=2"}], "metric": marked}).all[0].metric_name == "marked"
    with pytest.raises(InputError, match="cannot be computed"):
        read({"path": [{"question": "Sum?", "answer": "two"}], "metric": marked})
