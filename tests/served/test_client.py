"""What is sent to a server, and what becomes of a request that fails."""

import threading
import time

import pytest

from retention_trainer import InputError
from retention_trainer.cli import main

from .. import tiny
from .servers import Writer, reply

KEY = "sk-not-to-be-shown"
FAILING = tiny.unseen_rows("last", 3)[2]["prompt"]


def asked(server, prompt):
    return sum(body["messages"][0]["content"] == prompt for _, body in server.requests if body)


@pytest.fixture
def command(chat_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "last.jsonl", [{"prompt": row["prompt"]} for row in tiny.unseen_rows("last", 4)])
    flags = ["--old", chat_model, "--protect.last", "last.jsonl", "--reference_cache_dir", "cache"]
    return lambda *words: main([*words, *flags, "--max_new_tokens", "8"])


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        (lambda: (500, {"error": "out of memory"}, {}), "answers 500 .*out of memory"),
        (lambda: {"error": "busy"}, "the reply is no answer"),
        (lambda: reply("the end", "abort"), "finish_reason is abort"),
        (lambda: time.sleep(1), "no answer in 0.3 s .* Raise request_timeout"),
    ],
    ids=["status", "body", "aborted", "time-out"],
)
def test_a_failure_is_no_answer_and_is_not_kept(check_server, serve, chat_model, failure, message):
    writer = Writer(chat_model)
    timeout = {"request_timeout": 0.3} if "timeout" in message else {}
    server = serve(lambda body: failure() if body["messages"][0]["content"] == FAILING else reply("owl"))
    with pytest.raises(InputError, match=rf"{server.url}: .*row \d: .*{message}"):
        check_server(server.url, 3, **timeout)
    server.respond = writer
    flips = check_server(server.url, 3).task("old").flips
    assert (flips.flipped, flips.rows) == (0, 3)


def test_a_request_that_fails_once_is_made_again(check_server, serve, chat_model):
    writer = Writer(chat_model)
    server = serve(lambda body: (503, {}, {}) if len(server.requests) == 6 else writer(body))
    assert check_server(server.url, 3, max_concurrent_requests=1).task("old").flips.flipped == 0
    assert sorted(asked(server, row["prompt"]) for row in tiny.unseen_rows("last", 3)) == [1, 1, 2]


def test_a_context_that_refuses_the_longest_prompt_is_found_before_the_old_model_works(check_server, serve, tmp_path):
    too_long = 400, {"error": "exceeds the context"}, {}
    server = serve(lambda body: too_long if len(body["messages"][0]["content"]) > 1 else reply("owl"))
    with pytest.raises(InputError, match=r"a prompt as long as that of .*exceeds the context"):
        check_server(server.url)
    assert not list(tmp_path.glob("cache/*"))


def test_requests_run_side_by_side_up_to_the_limit(check_server, serve):
    three, running, most = threading.Barrier(3, timeout=20), set(), []

    def respond(body):
        if (prompt := body["messages"][0]["content"]).startswith("last"):
            running.add(prompt)
            three.wait()
            time.sleep(0.02)  # Time for a fourth request to come.
            most.append(len(running))
            running.remove(prompt)
        return reply("owl")

    check_server(serve(respond).url, 9, max_concurrent_requests=3, max_whole_answer_tokens=0)
    assert (len(most), max(most)) == (9, 3)


def test_only_the_url_is_called_and_only_our_key_is_sent(command, serve, monkeypatch, tmp_path, capsys):
    server, other = serve(lambda _: reply("owl")), serve(lambda _: reply("owl"))
    for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY", "OPENAI_BASE_URL"):
        monkeypatch.setenv(name, other.url.removesuffix("/v1"))
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "ambient")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Other: ambient")
    monkeypatch.setenv("no_proxy", "")
    assert command("check", "--new", server.url) == 3
    monkeypatch.setenv("RETENTION_API_KEY", KEY)
    assert command("check", "--new", server.url, "--report", "r.json") == 3
    assert server.requests[-1][0]["Authorization"] == f"Bearer {KEY}"
    assert not any("ambient" in str(headers) for headers, _ in server.requests)

    server.respond = lambda _: (307, {}, {"Location": f"{other.url}/chat/completions"})
    assert command("check", "--new", server.url) == 2
    server.respond = lambda _: (401, {"error": f"{KEY} is wrong"}, {})
    assert command("check", "--new", server.url) == 2
    shown = "".join(capsys.readouterr())
    assert "Redirects are not followed" in shown and "<HIDDEN> is wrong" in shown and other.requests == []
    assert KEY not in shown
    assert not any(KEY.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", ["check", "repair"])
def test_a_password_in_a_url_is_refused_and_not_shown(command, serve, capsys, name):
    server = serve(None)
    for url in (server.url.replace("//", f"//ann:{KEY}@"), f"{server.url}?key={KEY}"):
        assert command(name, "--new", url, "--output_dir", "run") == 2
        shown = "".join(capsys.readouterr())
        assert "URL" in shown and KEY not in shown and server.requests == []


def test_one_of_several_models_has_to_be_named_and_a_dry_run_sends_nothing(command, serve, capsys):
    server = serve(lambda _: reply("owl"), ["small", "large"])
    assert command("check", "--new", server.url, "--dry_run") == 0
    assert "8 at once" in capsys.readouterr().out and server.requests == []
    assert command("check", "--new", server.url) == 2
    assert "2 models (small, large). Choose one with --served_model_name" in capsys.readouterr().err
    assert command("check", "--new", server.url, "--served_model_name", "large") == 3
    assert {body["model"] for _, body in server.requests if body} == {"large"}


def test_a_check_that_looks_several_times_asks_each_prompt_once(check_server, serve):
    answers = {row["prompt"]: row["completion"] for row in tiny.unseen_rows("last", 200)}
    server = serve(lambda body: reply(answers.get(body["messages"][0]["content"], "owl")))
    report = check_server(server.url, 200)
    assert (report.verdict, report.task("old").rows) == ("kept", 200)
    assert {asked(server, prompt) for prompt in answers} == {1}
