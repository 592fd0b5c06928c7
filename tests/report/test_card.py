import re
from dataclasses import replace
from itertools import pairwise

import pytest
from markdown_it import MarkdownIt

from retention_trainer.errors import quoted
from retention_trainer.report.card import END, START, add_to_model_card

from . import reports


@pytest.fixture
def card(tmp_path):
    return tmp_path / "model" / "README.md"


def parse(card):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.read_text(encoding="utf-8"))


def rows(card):
    """The cells of every table, as a Markdown parser reads them."""
    found, tokens = [], parse(card)
    for token, inside in pairwise(tokens):
        if token.type == "tr_open":
            found.append([])
        elif token.type in ("th_open", "td_open"):
            found[-1].append("".join(child.content for child in inside.children))
    return found


def items(card):
    return ["".join(child.content for child in token.children) for token in parse(card) if token.type == "inline"]


def test_the_summary_comes_first_and_no_row_is_published(card):
    add_to_model_card(card, reports.language())
    assert items(card)[1:4] == [
        "Verdict: forgot. The new model forgot something that the old one could do.",
        "Learnt: The target's accuracy rose from 0.125 to 0.875, on 200 held-out rows.",
        "Kept: chat, code.",
    ]
    assert f"To do: maths: {reports.ADVICE}" in items(card)
    assert not re.search("the war|1918|1945", card.read_text())


def test_a_missing_card_is_created_with_the_tasks_and_the_stages(card):
    add_to_model_card(card, reports.staged())
    table = rows(card)
    answers, losses, *_ = (row for row in table if row[0] == "sql")
    assert set(answers + losses) == {
        *("sql", "kept", "1.000", "1.040", "+0.040", "+0.020 +0.060", "+0.1", "exact_match 0.790 -> 0.750", "120")
    }
    assert ["bash", "-", "0.700", "0.720"] in table
    assert "loss -0.040, metric -0.030" in card.read_text()
    assert list(card.parent.iterdir()) == [card]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_only_its_own_section_is_replaced(card, newline):
    above = b"\xef\xbb\xbf---\nlicense: mit\n---\n# Caf\xe9\n\nNo last newline".replace(b"\n", newline)
    below = b"\n## Citation\n".replace(b"\n", newline)
    card.parent.mkdir()
    card.write_bytes(above)
    add_to_model_card(card, reports.staged())
    expected = card.read_bytes() + below
    assert expected.startswith(above + newline * 2 + START.encode())
    assert expected.count(b"\n") == expected.count(newline)

    card.write_bytes(expected)
    add_to_model_card(card, reports.hostile())
    assert b"Verdict: kept" not in card.read_bytes()
    add_to_model_card(card, reports.staged())
    assert card.read_bytes() == expected


@pytest.mark.parametrize("marker", [START, END])
def test_a_lone_marker_costs_no_text(card, marker):
    card.parent.mkdir()
    card.write_text(f"Above\n{marker}\nBelow\n")
    for _ in range(2):
        add_to_model_card(card, reports.unmeasured())
    assert card.read_text().startswith(f"Above\n{marker}\nBelow\n")
    assert card.read_text().count("## Retention") == 1


def test_users_text_stays_text(card):
    report = reports.hostile()
    report.tasks.append(reports.task("two\n\n# lines"))
    report.differences = [*reports.HOSTILE, "# heading", "---", "+ item", "1. item", "> quote", "```"]
    add_to_model_card(card, report)
    assert [row[0] for row in rows(card)[1:11]] == [*reports.HOSTILE, "two # lines"]
    assert ["loss after", *reports.HOSTILE] in rows(card)
    tokens = parse(card)
    assert [token.content.strip() for token in tokens if token.type == "html_block"] == [START, END]
    markup = [child.type for token in tokens for child in token.children or [] if child.type != "text"]
    assert markup == ["strong_open", "strong_close"] * 12  # The verdict, and the five and six headings around it.
    assert items(card)[items(card).index("Differs:") + 2 :][: len(report.differences)] == report.differences


def test_a_thousand_tasks_are_cut_to_the_worst(card):
    add_to_model_card(card, reports.classes(1000))
    assert [row[0] for row in rows(card)[1:4]] == ["pets (pooled)", "class 7", "class 3"]
    text = card.read_text()
    assert all(part in text for part in ("950 more tasks", "retention.json has all", "weaker claim"))
    assert len(text) < 12_000


@pytest.mark.parametrize("answer", ["PRIVATE", "a» PRIVATE; PRIVATE\nPRIVATE", "PRIVATE; " + "PRIVATE " * 99])
def test_an_error_that_quotes_a_row_is_published_by_its_kind_alone(card, answer):
    report, cause = reports.language(), f"the check raises {quoted(ValueError(answer))}"
    tasks = [replace(task, verdict="forgot", reason=cause, advice=[cause]) for task in report.tasks]
    add_to_model_card(card, report := replace(report, tasks=tasks, loaded=[cause]))
    assert "PRIVATE" in str(report) and "PRIVATE" not in card.read_text("utf-8") and "ValueError" in str(items(card))
