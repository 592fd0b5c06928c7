"""A saved model is judged with its own tokenizer, template, processor and generation settings."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import normalizers
from tokenizers.processors import TemplateProcessing
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig, pipeline, set_seed

from retention_trainer import ProtectedTask, Report
from retention_trainer.cli import main
from retention_trainer.objectives.generative import head

from .. import tiny, tiny_classifiers
from .test_flips import PROMPTS, swap_owl_and_cat

ROWS = tiny.unseen_rows("last", 70)
#: Renders a row as the old model learnt it.
PLAIN = "{% for m in messages %}{{ m.content }}{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
OPENING = PLAIN + "{% if add_generation_prompt %} first of cat dog owl{% endif %}"


@pytest.fixture
def check(make_recipe, old_model, tmp_path):
    """`check(change)` judges a copy of the old model whose folder `change` has edited, and returns the report."""

    def run(change, old=old_model, code=None, rows=ROWS, **keys):
        change(Path(shutil.copytree(old, tmp_path / "new")))
        for name, part in (("few", rows[:10]), ("held", rows[10:])):
            tiny.write_jsonl(tmp_path / f"{name}.jsonl", part)
        task = {"path": "few.jsonl", "eval": "held.jsonl", "metric": "exact_match"}
        defaults = {"train": "few.jsonl", "protect": {"given": task, "own": task | {"answers": "model"}}}
        recipe = make_recipe(
            **defaults | {"model_name_or_path": str(old), "output_dir": "new", "max_new_tokens": 12} | keys
        )
        found = main(["check", str(recipe), "--report", str(tmp_path / "report.json")])
        assert code in (None, found)
        return Report.load(tmp_path / "report.json") if found != 2 else None

    return run


def generation(**settings):
    def change(folder):
        config = GenerationConfig.from_pretrained(folder)
        for name, value in settings.items():
            setattr(config, name, value)
        config.to_json_file(folder / "generation_config.json")

    return change


def tokenizer_with(edit):
    def change(folder):
        edit(tokenizer := AutoTokenizer.from_pretrained(folder))
        tokenizer.save_pretrained(folder)

    return change


def weights(edit):
    def change(folder):
        with torch.no_grad():
            edit(model := AutoModelForCausalLM.from_pretrained(folder))
        model.save_pretrained(folder)

    return change


def template(text):
    return tokenizer_with(lambda tokenizer: setattr(tokenizer, "chat_template", text))


def replacing(old, new):
    return tokenizer_with(lambda own: setattr(own.backend_tokenizer, "normalizer", normalizers.Replace(old, new)))


@pytest.mark.parametrize(
    ("change", "named", "verdict"),
    [
        (generation(do_sample=True, temperature=5.0), "temperature from unset to 5.0", "forgot"),
        (generation(eos_token_id=None), "eos_token_id from [0] to unset", "forgot"),
        (generation(max_new_tokens=2), "max_new_tokens", "forgot"),
        (generation(repetition_penalty=50.0), "repetition_penalty", "forgot"),
        (generation(do_sample=True, temperature=0.1), "do_sample", "kept"),
        (replacing("last", "first"), "tokenizer.json: normalizer", "forgot"),
        (tokenizer_with(lambda tokenizer: tokenizer.add_tokens(["<new>"])), "tokenizer.json: added_tokens", "kept"),
        (template(PLAIN), "chat_template.jinja: added", "kept"),
        (
            template(PLAIN.replace("m.content", "m.content | replace('last', 'first')")),
            "chat_template.jinja",
            "forgot",
        ),
    ],
)
def test_a_difference_is_named_and_judged(check, change, named, verdict):
    report = check(change)
    assert named in "; ".join(report.differences)
    assert [task.verdict for task in report.tasks] == [verdict] * 2


@pytest.fixture
def retemplated(check, old_model, tmp_path):
    """`retemplated(old, new)` judges the old model's weights under two templates, on given answers."""

    def run(old, new, **keys):
        template(old)(Path(shutil.copytree(old_model, tmp_path / "old")))
        given = {"given": {"path": "few.jsonl", "eval": "held.jsonl"}}
        return check(template(new), old=tmp_path / "old", protect=given, **keys)

    return run


def chats(*later):
    pairs = ((("user", row["prompt"]), ("assistant", row["completion"])) for row in ROWS)
    return [{"messages": [*({"role": role, "content": text} for role, text in pair), *later]} for pair in pairs]


@pytest.mark.parametrize(("old_opens_so", "verdict"), [(False, "forgot"), (True, "kept")])
def test_given_answers_are_judged_after_the_generation_prompt(retemplated, old_opens_so, verdict):
    """A finished turn is rendered as before, so the change shows only in a prompt that is rendered alone."""
    assert retemplated(OPENING if old_opens_so else PLAIN, OPENING).verdict == verdict


def test_the_prompt_is_that_of_the_last_answer_that_fits(retemplated):
    rows = chats({"role": "user", "content": "red " * 60}, {"role": "assistant", "content": "cat"})
    assert retemplated(PLAIN, OPENING, rows=rows, max_length=40).verdict == "forgot"


def test_a_change_to_turns_after_the_last_scored_answer_is_kept(retemplated):
    rows = chats({"role": "user", "content": "Red"}, {"role": "assistant", "content": "red", "weight": 0})
    lowering = PLAIN.replace("m.content", "m.content | replace('Red', 'red')")
    assert retemplated(PLAIN, lowering, rows=rows).verdict == "kept"


def test_an_answer_with_no_prompt_is_judged(retemplated):
    rows = [*ROWS, {"messages": [{"role": "assistant", "content": "red comes first"}]}]
    report = retemplated(tiny.CHATML, tiny.CHATML, rows=rows)
    assert (report.verdict, report.tasks[0].rows) == ("kept", 61)


def test_a_generation_prompt_that_leaves_no_room_is_refused(retemplated, capsys):
    retemplated(PLAIN, OPENING.replace("owl", "owl " * 40), max_length=40, code=2)
    assert "leaves no room for an answer at max_length" in " ".join(capsys.readouterr().err.split())


def test_a_template_whose_prompt_ends_in_a_space_is_judged(check):
    """The space joins the answer's first word, so a whole row has other tokens than a prompt and its answer have."""
    rows = [row | {"completion": row["completion"].strip()} for row in ROWS]
    spaced = "{% for m in messages %}{{ m.content }}{{ '<|end|>' if m.role == 'assistant' else ' ' }}{% endfor %}"
    report = check(template(spaced), rows=rows)
    assert report.differences == ["chat_template.jinja: added"] and report.tasks[0].rows == 60


def test_the_metric_is_that_of_stock_generate_with_the_shipped_settings(check, tmp_path):
    report = check(generation(suppress_tokens=tiny.make_tokenizer().encode(" owl")))
    right = stock_right_share(tmp_path / "new", max_new_tokens=12)
    assert [task.metric.after for task in report.tasks] == [right] * 2 and right < 1
    assert [task.flips.flipped for task in report.tasks] == [round(60 * (1 - right))] * 2


def stock_right_share(folder, rows=ROWS[10:], **settings):
    """The share of rows that stock `generate` gets right, by nothing but the folder's own files."""
    model, tokenizer = (kind.from_pretrained(folder) for kind in (AutoModelForCausalLM, AutoTokenizer))
    prompts = tokenizer([row["prompt"] for row in rows], return_tensors="pt")
    written = model.generate(**prompts, **settings)[:, prompts["input_ids"].shape[1] :]
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    return sum(text == row["completion"] for text, row in zip(texts, rows, strict=True)) / len(rows)


def closing_with_eos(tokenizer):
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A <|end|>", special_tokens=[("<|end|>", 0)])


@pytest.mark.parametrize(
    "change", [replacing("owl", "cat"), replacing("the end", "t h e e n d"), tokenizer_with(closing_with_eos)]
)
def test_a_tokenizer_counts_for_what_it_does_to_prompts(check, tmp_path, change):
    report, right = check(change), stock_right_share(tmp_path / "new", max_new_tokens=12)
    assert [task.metric.after for task in report.tasks] == [right] * 2
    assert [task.verdict for task in report.tasks] == ["kept" if right == 1 else "forgot"] * 2


def test_a_tokenizer_that_gives_plain_text_other_tokens_is_refused_before_the_weights_load(check, capsys):
    def change(folder):
        replacing("last", "l a s t")(folder)
        (folder / "model.safetensors").write_bytes(b"")

    rows = [{"text": row["prompt"] + row["completion"]} for row in ROWS]
    check(change, code=2, rows=rows, protect={"text": {"path": "few.jsonl", "eval": "held.jsonl"}})
    assert "held.jsonl, line" in (error := capsys.readouterr().err) and "cannot be compared" in error


def test_a_length_that_is_lost_leaves_that_of_stock_generate(check, old_model, tmp_path):
    """These answers never stop, and so the stock 20 tokens cut them."""
    old = Path(shutil.copytree(old_model, tmp_path / "old"))
    generation(max_new_tokens=30, min_new_tokens=30)(old)
    report = check(generation(max_new_tokens=None, min_new_tokens=20), old, max_new_tokens=30)
    assert "stops at 20" in report.differences[-1] and "max_new_tokens from 30 to unset" in "".join(report.differences)


@pytest.mark.parametrize(("scale", "verdict"), [(1, "kept"), (1e4, "forgot")])
def test_a_model_that_is_stored_in_half_precision_computes_in_it(check, tmp_path, scale, verdict):
    def change(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        for layer in model.model.layers:  # The same function, through values that float16 cannot hold.
            layer.post_attention_layernorm.weight.data *= scale
            layer.mlp.gate_proj.weight.data /= scale
            layer.mlp.up_proj.weight.data *= min(scale, 30)
            layer.mlp.down_proj.weight.data /= scale * min(scale, 30)
        model.half().save_pretrained(folder)

    report = check(change)
    assert (stock_right_share(tmp_path / "new", max_new_tokens=12) == 1) == (verdict == "kept")
    assert (report.verdict, report.precision.new, report.differences) == (
        verdict,
        "float16",
        ["config.json: dtype from float32 to float16"],
    )


@pytest.mark.parametrize(("scale", "verdict"), [(0.99, "kept"), (0.6, "forgot")])
def test_a_model_that_samples_is_judged_by_its_chance_of_a_mistake(check, old_model, tmp_path, scale, verdict):
    def change(folder):
        model = AutoModelForCausalLM.from_pretrained(folder)
        model.model.norm.weight.data *= scale
        model.save_pretrained(folder)

    generation(do_sample=True, temperature=0.9)(old := Path(shutil.copytree(old_model, tmp_path / "old")))
    task = {"path": "few.jsonl", "eval": "held.jsonl", "tolerance": 10}
    (task,) = check(change, old, protect={"given": task}).tasks
    assert (task.verdict, task.flips.flipped) == (verdict, 0)
    set_seed(0)
    drawn = [stock_right_share(folder, ROWS[10:] * 25, max_new_tokens=12) for folder in (old, tmp_path / "new")]
    assert task.details["sampled"] == pytest.approx(drawn, abs=0.04)


def test_an_image_classifier_is_read_with_its_own_processor(check, old_classifier, tmp_path):
    def change(folder):
        file = folder / "preprocessor_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"image_mean": [9, -9, 9]}))

    tiny_classifiers.write_folders(tmp_path / "images", tiny_classifiers.OLD_CLASSES)
    for number, row in enumerate(held_out := tiny_classifiers.rows("vit", tiny_classifiers.OLD_CLASSES, 200, 10)):
        (folder := tmp_path / "unseen" / row["label"]).mkdir(parents=True, exist_ok=True)
        row["image"].save(folder / f"{number}.png")
    protect = {"old": {"path": "images", "eval": "unseen"}}
    report = check(change, old_classifier("vit"), 3, train="images", protect=protect)
    found = pipeline("image-classification", str(tmp_path / "new"))([row["image"] for row in held_out], top_k=1)
    right = sum(best["label"] == row["label"] for (best,), row in zip(found, held_out, strict=True))
    assert (report.tasks[0].metric.before, report.tasks[0].metric.after) == (1, right / 40)
    assert report.differences[0].startswith("preprocessor_config.json: image_mean")


def test_a_text_classifier_is_padded_on_the_side_that_it_ships_with(check, old_classifier, tmp_path):
    def pad_on_the_left(tokenizer):
        tokenizer.init_kwargs["padding_side"] = tokenizer.padding_side = "left"

    rows = tiny_classifiers.rows("bert", tiny_classifiers.OLD_CLASSES, 100, 14)
    rows[-1]["text"] *= 2
    keys = {"rows": rows, "protect": {"old": {"path": "few.jsonl", "eval": "held.jsonl"}}}
    report = check(tokenizer_with(pad_on_the_left), old_classifier("bert"), 3, **keys)
    assert report.differences == ["tokenizer_config.json: padding_side from right to left"]
    found = pipeline("text-classification", str(tmp_path / "new"))([row["text"] for row in rows[10:]], batch_size=64)
    right = sum(best["label"] == row["label"] for best, row in zip(found, rows[10:], strict=True))
    assert report.tasks[0].metric.after == pytest.approx(right / len(found))


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [({"eos_token_id": None}, "forgot"), ({"max_new_tokens": 3}, "forgot"), ({"max_new_tokens": 99}, "kept")],
)
def test_generation_settings_are_judged_past_the_cut_of_given_answers(check, tmp_path, settings, verdict):
    report = check(generation(**settings), max_new_tokens=2, max_whole_answer_tokens=12)
    right = stock_right_share(tmp_path / "new", max_new_tokens=settings.get("max_new_tokens", 12))
    assert [task.verdict for task in report.tasks] == [verdict] * 2 and right == (verdict == "kept")


def test_a_shipped_length_that_cuts_most_of_an_answer_fails_the_check_that_it_stops(check):
    for task in check(generation(max_new_tokens=3)).tasks:
        assert [(one.before, one.after) for one in task.checks if one.name == "stops"] == [(60, 0)]


@pytest.mark.parametrize(("words", "verdict"), [(tiny.WORDS, "kept"), (["is"], "forgot")])
def test_a_stop_string_does_no_harm_where_the_answer_ends_anyway(check, words, verdict):
    report = check(generation(stop_strings=[f" {word}" for word in words]))
    assert [task.verdict for task in report.tasks] == [verdict] * 2


def test_an_answer_that_is_given_a_forced_end_token_is_followed_past_it(check, old_model, tmp_path):
    generation(forced_eos_token_id=0)(old := Path(shutil.copytree(old_model, tmp_path / "old")))
    _, own = check(weights(swap_owl_and_cat), old, max_new_tokens=3).tasks
    wrong = round(60 * (1 - stock_right_share(tmp_path / "new", max_new_tokens=12)))
    assert (own.verdict, own.cut_answers.cut, own.cut_answers.ended) == ("forgot", 60, 60)
    assert own.cut_answers.flipped == wrong > 5


def test_an_end_token_that_only_the_new_model_has_is_judged(check, tokenizer, tmp_path):
    def change(folder):
        tokenizer_with(lambda own: setattr(own, "eos_token", own.tokenize(" is")[0]))(folder)
        generation(eos_token_id=[0, *tokenizer.encode(" is")])(folder)

    tiny.write_jsonl(tmp_path / "prompts.jsonl", PROMPTS[10:])
    (task,) = check(change, protect={"own": {"path": "few.jsonl", "eval": "prompts.jsonl", "answers": "model"}}).tasks
    assert (task.verdict, task.flips.flipped) == ("forgot", 60)


@pytest.mark.parametrize("has_prompts", [False, True])
def test_generation_settings_that_no_answer_has_tried_are_not_kept(check, has_prompts):
    rows = ROWS if has_prompts else [{"text": row["prompt"] + row["completion"]} for row in ROWS]
    keys = {
        "protect": {"old": {"path": "few.jsonl", "eval": "held.jsonl"}},
        "compared_answers": 100 * (not has_prompts),
    }
    (task,) = check(generation(eos_token_id=None), rows=rows, **keys).tasks
    assert task.verdict == "unsure" and "compared_answers" in task.advice[0]


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (replacing("last", "first"), 2),
        (tokenizer_with(lambda own: own.add_tokens(["ast"])), 2),
        (replacing("absent", "word"), 0),
    ],
)
def test_tokenised_rows_cannot_judge_a_tokenizer_that_would_change_them(check, tokenizer, change, code):
    check(change, code=code, rows=[tiny.tokenise(tokenizer, row) for row in ROWS])


def test_a_word_of_the_answers_that_has_become_a_special_token_is_refused(check, tmp_path, capsys):
    check(tokenizer_with(lambda own: own.add_special_tokens({"extra_special_tokens": own.tokenize(" end")})), code=2)
    assert "into other text" in capsys.readouterr().err
    assert stock_right_share(tmp_path / "new", max_new_tokens=12) == 0


def test_a_model_that_cannot_run_as_it_ships_is_refused_with_the_cause(check, capsys):
    check(generation(do_sample=True, temperature=0.0), code=2)
    assert "cannot be run as it ships (ValueError: «`temperature`" in capsys.readouterr().err


@pytest.mark.parametrize("has_rival", [False, True])
def test_a_sampled_mistake_is_found_among_tokens_that_the_old_model_never_considered(
    check, old_model, tokenizer, tmp_path, monkeypatch, has_rival
):
    """Long batches are read in chunks, which keep only the old model's likeliest tokens."""
    rows = [row for row in tiny.skill_rows("last") if "owl" in row["completion"]][:70]

    def edit(model):
        logits = model(torch.tensor([tokenizer.encode(row["prompt"] + "the end is") for row in rows])).logits
        if has_rival:
            model.lm_head.weight[logits[:, -1].mean(0).argmin()] = (
                0.95 * model.lm_head.weight[tokenizer.encode(" owl")[0]]
            )
        else:
            model.model.norm.weight *= 0.6

    monkeypatch.setattr(head, "MOST_LOGITS", 2000)
    generation(do_sample=True)(old := Path(shutil.copytree(old_model, tmp_path / "old")))
    task = {"path": "few.jsonl", "eval": "held.jsonl", "tolerance": 10}
    (task,) = check(weights(edit), old, rows=rows, protect={"given": task}).tasks
    set_seed(0)
    drawn = stock_right_share(tmp_path / "new", rows[10:] * 25, max_new_tokens=12)
    assert (task.verdict, task.flips.flipped) == ("forgot", 0)
    assert task.details["sampled"][1] == pytest.approx(drawn, abs=0.04)


def test_in_chunks_a_tail_that_sampling_cuts_off_is_no_mistake(check, old_model, tmp_path, monkeypatch):
    monkeypatch.setattr(head, "MOST_LOGITS", 2000)
    generation(do_sample=True, temperature=0.7, top_p=0.8, top_k=20)(
        old := Path(shutil.copytree(old_model, tmp_path / "old"))
    )
    less_sure = weights(lambda model: model.lm_head.weight.mul_(0.55))
    task = {"path": "few.jsonl", "eval": "held.jsonl", "tolerance": 10}
    (task,) = check(less_sure, old, rows=tiny.unseen_rows("first", 70), protect={"given": task}).tasks
    assert task.details["sampled"] == pytest.approx([1, 1])


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [({"max_new_tokens": 99}, "kept"), ({"max_new_tokens": 3}, "forgot"), ({"temperature": 3.0}, "forgot")],
)
def test_a_trainer_does_not_set_sampled_answers_against_greedy_ones(make_trainer, old_model, settings, verdict):
    model = AutoModelForCausalLM.from_pretrained(old_model)
    model.generation_config.update(do_sample=True, temperature=1.5)
    protected = {"last": ProtectedTask(PROMPTS[:10], eval=PROMPTS[10:])}
    trainer = make_trainer(trainer={"model": model, "protected_datasets": protected})
    trainer.check()
    model.generation_config.update(**settings)
    assert trainer.check().verdict == verdict and model.generation_config.do_sample


def test_rows_that_are_not_answered_do_not_dilute_what_generation_settings_flip(check, tokenizer):
    rows = [row for n, row in enumerate(tiny.skill_rows("last")) if "owl" not in row["completion"] or n % 3 == 0]
    keys = {"protect": {"given": {"path": "few.jsonl", "eval": "held.jsonl"}}, "compared_answers": 64}
    (task,) = check(generation(suppress_tokens=tokenizer.encode(" owl")), rows=rows, **keys).tasks
    wrong = next(one.before - one.after for one in task.checks if one.name == "sure_tokens")
    assert task.verdict == "forgot" and f"{wrong} of 64 rows flipped" in task.reason
    assert (task.flips.flipped, task.flips.rows) == (wrong, len(rows) - 10) and task.flips.lower < 0.01
