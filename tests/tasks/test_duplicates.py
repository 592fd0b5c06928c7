"""Rows that count as one: in the roles, the verdict's groups, and the search of everything that is trained on."""

from dataclasses import replace

import datasets
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import BertConfig, LlamaConfig, PreTrainedTokenizerFast

from retention_trainer import ProtectedTask, Report
from retention_trainer.cli import main
from retention_trainer.data.examples import digest
from retention_trainer.data.folding import folded
from retention_trainer.data.sources import STREAM_ROWS
from retention_trainer.migrations import as_first_release
from retention_trainer.objectives.classification.text import TextClassification
from retention_trainer.objectives.generative.causal_lm import CausalLM
from retention_trainer.tasks.inputs import Inputs
from retention_trainer.tasks.target import HostTarget, StageTarget
from retention_trainer.tasks.task import ROLES

from .. import tiny

ROWS = [row | {"prompt": row["prompt"].strip()} for row in tiny.skill_rows("first")]
TARGET = tiny.skill_rows("new")[:3]
IN_WORDS = "{% for m in messages %}{{m.role}}: {{m.content}}\n{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
REWRITES = [str, str.upper, lambda text: f" {text} ?", lambda text: text.replace(" ", "\t") + "\u3002"]


def rewritten(rows, *rewrites):
    return [row | {"prompt": rewrite(row["prompt"])} for row in rows for rewrite in rewrites or [str.upper]]


def asked(items):
    return {"".join(filter(str.isalpha, item.question)).lower() for item in items}


def groups(items):
    return len({item.group for item in items})


def word_tokenizer(opening="[CLS]"):
    """It is uncased, strips accents, and knows few words."""
    special = ["[UNK]", "[CLS]", "[SEP]"]
    words = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(special + tiny.WORDS)}, "[UNK]"))
    words.normalizer, words.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(f"{opening} $A", special_tokens=[("[CLS]", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=words, unk_token="[UNK]", cls_token="[CLS]", eos_token="[SEP]")


@pytest.fixture(scope="module")
def chat():
    return tiny.make_tokenizer(tiny.CHATML)


@pytest.fixture
def read(make_config, chat):
    def read(task, train=TARGET, evaluation=None, others=None, roles=None, tokenizer=chat, **settings):
        objective = CausalLM(tokenizer, LlamaConfig(), make_config(**settings))
        return Inputs(train, evaluation, {"t": task} | (others or {}), objective, roles=roles)

    return read


@pytest.fixture
def tokenise(chat):
    def tokenise(row):
        prompt = chat.encode(f"<s><|start|>user\n{row['prompt']}<|end|>\n<|start|>assistant\n")
        answer = chat.encode("other<|end|>")
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    return tokenise


@pytest.mark.parametrize(
    "texts",
    [
        ["What is it?", "whatisit", " WHAT\tis\u00a0it ?!\n", "What is\u200b it\u2026", "Wh at\u3000is it\uff1f"],
        ["caf\u00e9", "CAFE\u0301.", "\uff43\uff41\uff46\u00e9"],
        ["\u00bfQu\u00e9 tal?", "qu\u00e9 tal"],
        ["Stra\u00dfe", "STRASSE"],
        ["\u0130yi k\u0131z", "iyi k\u0131z", "\u0130Y\u0130 KIZ"],
        ["\u039f\u0394\u039f\u03a3\u037e", "\u03bf\u03b4\u03bf\u03c2"],
        [f"\u4f60\u597d{end}" for end in ["", *"\u3002\uff01\uff61\u061f\u06d4\u0964\u0965\u1362\u104b\u17d4\u0589"]],
        ["1 2", "1\n\n2.", "\uff11\u3000\uff12"],
        ["f( a, b );", "f(a,b)"],
    ],
)
def test_texts_that_count_as_one(texts):
    assert len(set(map(folded, texts))) == 1


def test_texts_that_really_differ():
    texts = ["1 2", "12", "1.2", "1,2", "-12", ".12", "12%", "1\u00b2", "a+b", "a-b", "ab", "a.b", "C", "C#", "C++"]
    texts += ["f(x)", "f(x", "x[0]", "+++.", "+++,", "+++", "?", "!", "...", ":)", ":(", "ano", "a\u00f1o"]
    texts += ["2+3", "2-3", "2*3", "23", "x == y", "x != y", "x = y", "i++", "i--", "'a'", '"a"', "10:30", "1030"]
    assert len(set(map(folded, texts))) == len(texts)


def test_near_duplicates_get_one_role_and_count_once(read):
    inputs = read(rewritten(ROWS[:40], *REWRITES))
    roles = [getattr(inputs.tasks[0], role) for role in ROLES]
    assert [(len(items), len(asked(items)), groups(items)) for items in roles] == [
        (96, 24, 24),
        (32, 8, 8),
        (32, 8, 8),
    ]
    (warning,) = inputs.warnings.messages
    assert warning.startswith("t: fewer than 59 distinct held-out rows") and "letter case" in warning
    (warning,) = read(ROWS[:40]).warnings.messages
    assert warning.endswith("Give at least 300 rows, or an eval file with 59.") and "repeats" not in warning


def test_without_near_duplicates_the_smallest_hashes_of_the_prompts_are_held_out(read, tokenizer):
    # With no template, the last four rows have one token for the end of the prompt and the answer.
    rows = [*ROWS[:16], *({"prompt": f"say {word[:2]}", "completion": word[2:]} for word in tiny.WORDS[:4])]
    ranked = sorted(
        (row["prompt"] for row in rows), key=lambda text: digest([[{"role": "user", "content": text}], None])
    )
    (task,) = read(rows, tokenizer=tokenizer).tasks
    assert len({tuple(item.row.prompt_ids) for item in task.replay + task.validation + task.held_out}) < 20
    assert [{item.question for item in items} for items in (task.held_out, task.validation)] == [
        {*ranked[:4]},
        {*ranked[4:8]},
    ]
    assert groups(task.replay) == 12


def test_a_chain_through_the_text_and_the_tokens_is_one_cluster(make_config):
    # Its links are spaces, an accent that the tokenizer strips, spaces, and the unknown token.
    chain = ["re d cat", "red cat", "r\u00e9d cat", "r\u00e9dcat", "zebra"]
    long = ["owl owl owl sun", "owl owl owl rain"]
    texts = [*chain, *long, "red dog", "blue cat"]
    config = BertConfig(id2label={0: "a", 1: "b"})
    objective = TextClassification(word_tokenizer(), config, make_config(max_length=4))
    task = ProtectedTask([{"text": "green", "label": "a"}], eval=[{"text": text, "label": "a"} for text in texts])
    (task,) = Inputs([{"text": "sun", "label": "b"}], None, {"t": task}, objective).tasks
    found = {frozenset(one.question for one in task.held_out if one.group == item.group) for item in task.held_out}
    assert found == set(map(frozenset, [chain, long, ["red dog"], ["blue cat"]]))


def test_plain_texts_do_not_share_their_opening_tokens_as_a_prompt(read):
    (task,) = read([{"text": word} for word in tiny.WORDS], tokenizer=word_tokenizer("[CLS] [CLS]")).tasks
    assert groups(task.replay + task.validation + task.held_out) == 8


def test_earlier_turns_and_tools_tell_rows_apart(read):
    def row(first, **more):
        turns = [("user", first), ("assistant", "red"), ("user", "Why?")]
        return {"messages": [{"role": role, "content": text} for role, text in turns]} | more

    rows = [row("cat"), row("Cat!"), row("dog"), row("cat", tools=[{"name": "f"}])]
    shows_tools = tiny.make_tokenizer("{{ tools | tojson if tools }}" + tiny.CHATML)
    assert groups(read(ProtectedTask(ROWS[:2], eval=rows), tokenizer=shows_tools).tasks[0].held_out) == 3
    assert groups(read(ProtectedTask(ROWS[:2], eval=rows)).tasks[0].held_out) == 2


@pytest.mark.parametrize("where", ["path", "watch", "task", "target", "stream", "host"])
@pytest.mark.parametrize("form", ["case", "ignored", "tokens", "tokens and case"])
def test_a_held_out_row_is_left_out_wherever_its_near_duplicate_trains(read, tokenise, where, form):
    seen = {
        "case": rewritten(ROWS[:1]),
        "ignored": [
            {"prompt": [{"role": "user", "content": ROWS[0]["prompt"]}], "completion": "a", "tools": [{"a": 1}]}
        ],
        "tokens": [tokenise(ROWS[0])],
        "tokens and case": list(map(tokenise, rewritten(ROWS[:1], lambda text: text.title() + "!"))),
    }[form]
    stream = datasets.IterableDataset.from_generator(lambda: iter(seen))
    task = ProtectedTask(
        seen if where == "path" else ROWS[10:12], eval=ROWS[:3], watch=seen if where == "watch" else None
    )
    train = {"target": seen, "stream": stream, "host": HostTarget(seen)}.get(where, TARGET)
    inputs = read(task, train, ROWS[:2], {"other": seen} if where == "task" else None)
    assert {item.question for item in inputs.tasks[0].held_out} == {row["prompt"] for row in ROWS[1:3]}
    assert [item.question for item in inputs.target.items] == [ROWS[1]["prompt"]]
    assert any('task "t": 1 of 3 held-out rows' in one and "letter case" in one for one in inputs.warnings.messages)


def test_tokenised_rows_are_compared_by_what_they_decode_to(read, tokenise):
    (task,) = read(list(map(tokenise, rewritten(ROWS[:10], *REWRITES)))).tasks
    assert [groups(getattr(task, role)) for role in ROLES] == [6, 2, 2]
    held_out = ProtectedTask(ROWS[10:12], eval=list(map(tokenise, ROWS[:3])))
    assert len(read(held_out, rewritten(ROWS[:2])).tasks[0].held_out) == 1


def test_tokens_that_decode_to_no_text_are_not_alike(read, chat):
    halves = chat.encode("\u00e9\u00f1")
    rows = [{"input_ids": [5, id_]} for id_ in (halves[1], halves[3], len(chat) + 1, len(chat) + 2)]
    assert groups(read(ProtectedTask(ROWS[:2], eval=rows)).tasks[0].held_out) == 4


def test_a_pool_and_the_target_count_held_out_near_duplicates_once(read):
    def kinds(rows):
        return [row | {"kind": "ab"[number % 2]} for number, row in enumerate(rows)]

    held_out = rewritten(ROWS[:20], str, str.upper)
    inputs = read(
        ProtectedTask(kinds(ROWS[30:70]), eval=kinds(held_out), split_by="kind", judge="pooled"), TARGET, held_out
    )
    assert groups(item for task in inputs.tasks for item in task.held_out) == groups(inputs.target.items) == 20
    assert inputs.warnings.messages[0].startswith("t: fewer than 59 distinct")


def test_group_by_decides_the_roles_and_near_duplicates_still_count_once(read):
    rows = [row | {"user": number} for number, row in enumerate(rewritten(ROWS[:100], str, str.upper))]
    (task,) = read(ProtectedTask(rows, group_by="user")).tasks
    assert (len(task.replay), len(task.validation)) == (120, 40)
    assert task.held_out and not asked(task.held_out) & asked(task.replay + task.validation)
    assert groups(task.held_out) == len(asked(task.held_out)) == len(task.held_out) / 2


def test_a_stage_does_not_train_on_near_duplicates_of_the_rows_that_it_sets_aside(read, chat):
    inputs = read(TARGET, StageTarget("s", ProtectedTask(rewritten(ROWS[:30], *REWRITES), max_rows=40)))
    (task,) = inputs.learnt
    trained = {
        "".join(filter(str.isalpha, chat.decode(ids).split("user")[1].split("<")[0])).lower()
        for ids in inputs.target.train["input_ids"]
    }
    assert len(task.held_out) >= 8 and len(trained) == 30 - len(asked(task.held_out + task.validation))
    assert not trained & asked(task.held_out + task.validation)


@pytest.mark.parametrize("is_hosts", [False, True])
def test_the_search_does_not_tokenise_a_large_target_again(make_config, tokenizer, is_hosts):
    encoded = []

    class Counting(CausalLM):
        def _tokenise(self, text, add_special_tokens):
            encoded.append(text)
            return super()._tokenise(text, add_special_tokens)

    rows = [{"prompt": f"say {number}\n", "completion": "red"} for number in range(STREAM_ROWS + 200)]
    task = ProtectedTask(ROWS[:2], eval=[ROWS[2], rows[-1] | {"prompt": rows[-1]["prompt"].upper()}])
    objective = Counting(tokenizer, LlamaConfig(), make_config())
    inputs = Inputs(HostTarget(rows) if is_hosts else rows, ROWS[3:4], {"t": task}, objective)
    assert len(inputs.tasks[0].held_out) == 1
    assert sum(text.startswith("say") for text in encoded) == (
        STREAM_ROWS if is_hosts else len(rows) + 1
    )  # And its one near-duplicate.


@pytest.mark.parametrize("context", [{}, {"system": "Be brief.", "history": [["q", "a"]]}])
def test_the_first_releases_roles_carry_over_and_only_unseen_rows_are_judged(read, context):
    rows = [row | context for row in rewritten(ROWS[:40], str, str.upper)]
    # That release went by the exact prompt, and read no system or history column.
    ranked = sorted(
        (row["prompt"] for row in rows), key=lambda text: digest([[{"role": "user", "content": text}], None])
    )
    (task,) = read(rows, roles=as_first_release({}, None)[0]).tasks
    assert [{item.question for item in items} for items in (task.validation, task.replay)] == [
        {*ranked[16:32]},
        {*ranked[32:]},
    ]
    unseen = {text for text in ranked[:16] if text.swapcase() in ranked[:16]}
    assert unseen and {item.question for item in task.held_out} == unseen and groups(task.held_out) == len(unseen) / 2


@pytest.mark.parametrize("template", [tiny.CHATML, IN_WORDS, None], ids=["special", "words", "none"])
def test_a_task_stored_without_text_keys_loses_its_seen_rows(read, template):
    tokenizer = tiny.make_tokenizer(template)
    rows = [{"prompt": row["prompt"]} for row in ROWS[:8]]
    (task,) = read(ProtectedTask(rows[:4], eval=rows[4:]), tokenizer=tokenizer).tasks
    (other,) = read(
        ProtectedTask(rows[:1], eval=rewritten(rows[1:2] + rows[6:7], REWRITES[2])), tokenizer=tokenizer
    ).tasks
    task.held_out += other.held_out
    stored = replace(task, **{role: [replace(one, text_key=None) for one in getattr(task, role)] for role in ROLES})
    (task,) = read(stored, rewritten(ROWS[4:5], lambda text: text.upper() + "?\n"), tokenizer=tokenizer).tasks
    assert (len(task.held_out), groups(task.held_out)) == (4, 3)


def test_check_does_not_call_a_task_kept_on_copies_of_eight_prompts(make_recipe, old_model, tmp_path):
    spaced = [lambda text, count=count: text + " " * count for count in range(25)]
    tiny.write_jsonl(tmp_path / "copies.jsonl", rewritten(tiny.unseen_rows("last", 8), *spaced))
    recipe = make_recipe(protect={"last": "copies.jsonl"}, compared_answers=0)
    assert main(["check", str(recipe), "--new", old_model, "--report", str(tmp_path / "r.json")]) != 0
    report = Report.load(tmp_path / "r.json")
    assert report.verdict == "unsure" and any("at least 59 distinct rows" in one for one in report.warnings)
