"""What a server's answers show, against plain loops over the stock models."""

import json
import shutil

import pytest
import torch

from retention_trainer import InputError, ProtectedTask, Report
from retention_trainer.cli import main
from retention_trainer.report import html
from retention_trainer.served.transcripts import respelt

from .. import tiny, tiny_chat
from ..evaluation.benchmarks.test_harness import WRITE
from .servers import Writer, reply


@pytest.fixture(scope="module")
def noisy_model(chat_model, tmp_path_factory):
    """The old model with enough noise in its weights to change some answers."""
    folder, model = shutil.copytree(chat_model, tmp_path_factory.mktemp("noisy") / "model"), Writer(chat_model).model
    generator = torch.Generator().manual_seed(0)
    for weight in model.parameters():
        weight.data += 0.045 * torch.randn(weight.shape, generator=generator)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("is_chat", [True, False])
def test_flips_and_kl_are_those_of_a_plain_loop(check_server, serve, chat_model, noisy_model, is_chat):
    old, new = Writer(chat_model), Writer(noisy_model, gives_log_probs=True)
    sure, counted, kls = 0, 0, []
    for row in tiny.unseen_rows("last", 24):
        ids, after = new.write(prompt := old.tokenizer.encode(row["prompt"]), 8)
        before = old.model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).detach()
        had, choices = before.exp().max(-1)
        has, changed = after.exp()[range(len(ids)), choices], choices != torch.tensor(ids)
        sure += bool((changed & (had >= 0.7)).any())
        counted += bool((changed & ((had >= 0.7) | (had - has >= 0.2) | (has < had / 4))).any())
        kls.append((before.exp() * (before - after)).sum(-1).mean())
    assert 0 < sure <= counted < 24

    task = check_server(serve(new).url, 24, apply_chat_template=is_chat).task("old")
    assert task.flips.sure == counted
    assert 0.9 * sum(kls) / 24 < task.kl <= sum(kls) / 24  # Only the server's 20 likeliest tokens are known.
    task = check_server(serve(Writer(noisy_model)).url, 24, apply_chat_template=is_chat).task("old")
    assert (task.flips.sure, task.kl) == (sure, None)


def test_a_sure_flip_is_seen_after_an_unsure_one(check_server, serve, chat_model):
    old = Writer(chat_model)
    prompt = "last a b c\n"  # It was not taught these words, so it has to guess one.
    ids, log_probs = old.write(old.tokenizer.encode(prompt), 8)
    assert old.tokenizer.decode(ids[:3]) == "the end is" and log_probs[3].max().exp() < 0.7
    other = "the end is" + old.tokenizer.decode(log_probs[3].topk(2).indices[1])

    def flips(answer):
        return check_server(serve(lambda _: reply(answer)).url, [{"prompt": prompt}]).task("old").flips

    assert flips(other).sure == 0
    (shown,) = flips(other + " rain").examples
    assert (shown.before, shown.old, shown.new) == (other, "<|end|>", " rain") and shown.probability > 0.7


def test_given_answers_are_lost_and_won_and_a_change_with_no_label_is_only_a_doubt(check_server, serve):
    rows = tiny.unseen_rows("last", 60)
    wrong = [row | {"completion": "owl owl"} for row in rows]  # The old model has none of these right.

    def judged(given, answer):
        return check_server(serve(lambda _: reply(answer)).url, given, metric="exact_match").task("old")

    task = judged(rows, "owl owl")
    assert (task.verdict, task.flips.lost, task.metric.before, task.metric.after) == ("forgot", 60, 1, 0)
    task = judged(wrong, "owl owl")
    assert (task.verdict, task.flips.flipped, task.flips.won) == ("kept", 0, 60)
    task = judged(wrong, "the end comes first")
    assert (task.verdict, task.flips.lost, task.flips.sure) == ("unsure", 0, 60)


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        ({"template": "middle {{ messages[0].content }}first "}, "chat template is not the old model's: 12 of 12"),
        ({"stops": False}, "lost its stop token: 12 of the 12 answers"),
        ({"most_read": 3}, "context cuts prompts: it read 3 tokens of a long one, and 12 of the 12"),
        ({"most_written": 2}, "context cuts answers: 12 of 12 ran out of room, such as after 2 of 8"),
        ({"banned": " end", "gives_log_probs": True}, "does not decode greedily at temperature 0: 12 of 12"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_fault_of_the_server_is_named_and_no_other(check_server, serve, chat_model, tmp_path, fault, named):
    report = check_server(serve(Writer(chat_model, **fault)).url)
    (found,) = report.faults
    assert report.verdict == "forgot" and named in found
    assert "Correct what is named under Server" in str(report) and found.partition(":")[2][:12] in html.render(report)
    report.save(tmp_path / "report.json")
    assert Report.load(tmp_path / "report.json") == report


def test_answers_are_followed_past_the_cut_and_the_target_gets_its_metric(serve, chat_model, make_recipe, tmp_path):
    writer = Writer(chat_model)

    def goes_wrong_late(body):
        return writer(body) if body["max_tokens"] <= 2 else reply("the end owl")

    tiny.write_jsonl(tmp_path / "prompts.jsonl", [{"prompt": row["prompt"]} for row in tiny.unseen_rows("last", 12)])
    tiny.write_jsonl(tmp_path / "eval.jsonl", tiny.unseen_rows("first", 5))
    settings = {"protect": {"last": "prompts.jsonl"}, "eval": "eval.jsonl", "max_new_tokens": 2}
    recipe, path = make_recipe(model_name_or_path=chat_model, **settings), tmp_path / "r.json"
    assert main(["check", str(recipe), "--new", serve(goes_wrong_late).url, "--report", str(path)]) == 3
    report = Report.load(path)
    assert (report.task("last").flips.flipped, report.task("last").cut_answers.flipped) == (0, 12)
    assert (report.target.metric.rows, report.target.metric.after, report.target.after) == (5, 1, None)


@pytest.mark.slow  # Importing the harness takes seconds.
def test_a_harness_task_with_written_answers_is_sent_as_plain_text(
    check_server, serve, chat_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)  # It reports each dataset that loads.
    rows = tiny.unseen_rows("first", 5) + tiny.unseen_rows("last", 5)
    files = {"data_files": {"test": str(tiny.write_jsonl(tmp_path / "rows.jsonl", rows))}, "cache_dir": str(tmp_path)}
    task = {"task": "write", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (path := tmp_path / "write.yaml").write_text(
        json.dumps(task | WRITE | {"doc_to_text": "prompt", "doc_to_target": "completion"})
    )
    server = serve(Writer(chat_model, banned=" end"))
    metric = check_server(server.url, 1, benchmarks={"write": f"lm_eval:{path}"}).task("write").metric
    assert (metric.before, metric.after) == (1, 0.5)
    assert {body["prompt"] for _, body in server.requests[-10:]} == {row["prompt"] for row in rows}


def test_a_thought_and_calls_that_the_server_parses_are_judged(check_server, serve, trained_once):
    def judged(*replies):
        rows = [row | {"messages": row["messages"][:1]} for row in tiny_chat.rows("find")[200:204]]
        server = serve(lambda _: reply(*replies[:2], **replies[2]))
        report = check_server(server.url, rows, trained_once("thinker", tiny_chat.teach), max_new_tokens=300)
        assert server.requests[-1][1]["tools"] == tiny_chat.TOOLS
        passed = {check.name: (check.before, check.after) for check in report.task("old").checks}
        return report.task("old").flips.sure, passed["thinks"], passed["valid_call"], report.faults

    def parts(arguments, thought=tiny_chat.THOUGHT):
        return {"reasoning_content": thought, "tool_calls": [{"function": {"name": "look", "arguments": arguments}}]}

    assert judged(None, "tool_calls", parts('{"word":"owl"}')) == (0, (4, 4), (4, 4), [])
    assert judged(None, "tool_calls", parts('{"word":"cat"}')) == (4, (4, 4), (4, 4), [])
    assert judged(None, "tool_calls", parts('{"bird":"owl"}', "")) == (4, (4, 0), (4, 0), [])
    as_text = f"<think>{tiny_chat.THOUGHT}</think><tool_call>{json.dumps(tiny_chat.CALL)}</tool_call>"
    *figures, (fault,) = judged(as_text, "stop", {})
    assert figures == [0, (4, 4), (4, 0)] and "returns calls as text in 4 answers" in fault


def test_earlier_calls_and_template_arguments_are_sent_in_the_form_of_the_api(check_server, serve):
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": tiny_chat.CALL}]}
    turns = [{"role": "user", "content": "find"}, call, {"role": "tool", "content": "owl"}]
    server = serve(lambda _: reply("owl"))
    check_server(server.url, [{"messages": turns, "chat_template_kwargs": {"a": 1}}], chat_template_kwargs={"b": 2})
    body = next(body for _, body in server.requests if body and len(body["messages"]) == 3)
    function = {"name": "look", "arguments": '{"word": "owl"}'}
    assert body["messages"][1]["tool_calls"] == [{"id": "000000000", "type": "function", "function": function}]
    assert (body["chat_template_kwargs"], body["temperature"]) == ({"a": 1, "b": 2}, 0)


def test_a_text_keeps_the_old_answers_tokens_only_as_far_as_they_agree(tokenizer):
    def spelt(*tokens):
        return tokenizer.convert_tokens_to_ids(list(tokens))

    like = spelt("Ġ", "c", "a", "t", "Ġ", "o")
    assert respelt(spelt("Ġcat", "Ġowl"), like, tokenizer) == spelt("Ġ", "c", "a", "t", "Ġowl")


def test_rows_that_a_server_cannot_answer_are_refused_before_any_request(check_server, serve, old_model):
    server = serve(None)
    for rows in ([{"text": "first red blue"}], ProtectedTask("starter")):
        with pytest.raises(InputError, match="a server can only answer prompts of text"):
            check_server(server.url, rows, old_model)
    assert server.requests == []
