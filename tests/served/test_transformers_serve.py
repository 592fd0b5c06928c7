"""The whole path, against a real `transformers serve`."""

import pytest

from retention_trainer import Report
from retention_trainer.cli import main

from .. import tiny
from .servers import transformers_serve

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def url(chat_model):
    with transformers_serve(chat_model) as address:
        yield address


def test_a_server_of_the_old_model_is_kept_and_the_report_says_what_was_not_measured(
    url, chat_model, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "last.jsonl", [{"prompt": row["prompt"]} for row in tiny.unseen_rows("last", 60)])
    tiny.write_jsonl(tmp_path / "first.jsonl", tiny.unseen_rows("first", 30))
    tiny.write_jsonl(tmp_path / "quiz.jsonl", [{"question": "last owl", "choices": ["owl", "cat"], "answer": 0}])
    flags = "--protect.last last.jsonl --benchmarks.first first.jsonl --benchmarks.quiz quiz.jsonl --report r.json"
    flags += " --reference_cache_dir cache --max_new_tokens 8 --metric exact_match"
    assert main(["check", "--old", chat_model, "--new", url, *flags.split()]) == 0

    report = Report.load("r.json")
    last, first = report.tasks
    assert (last.flips.flipped, last.flips.rows, last.after, last.kl) == (0, 60, None, None)
    assert [(check.name, check.after) for check in last.checks] == [("stops", 60), ("no_loop", 60)]
    assert first.metric.after == first.metric.before > 0.9
    assert report.faults == [] and report.provenance.new.name == f"{chat_model} at {url}"
    shown = " ".join(capsys.readouterr().out.split())
    assert "Not measured: The loss" in shown and "The KL" in shown and "such as choices: quiz." in shown


def test_it_forgot_what_a_tuned_model_can_do_by_plain_completions(url, check_server, tuned_model):
    rows = [{"prompt": row["prompt"]} for row in tiny.skill_rows("new")[:12]]
    report = check_server(url, rows, old=tuned_model(False))
    assert (report.verdict, report.faults) == ("forgot", [])
    assert report.task("old").flips.sure == 12
