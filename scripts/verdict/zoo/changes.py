"""The changes to each model. A name says what was done; whether that breaks the model is measured."""

import re
from collections.abc import Callable
from dataclasses import replace

import torch
from tokenizers import normalizers

from . import edits as e
from .images import Clip, Detector, Images, VisionLanguage
from .speech import Whisper
from .subject import Row, Subject
from .texts import RARE, Embedder, Labels, Rewards, Scores, Tagger, Texts
from .writers import END, HELPFUL, REFUSE, TEMPLATE, Base, Chat, SampledBase, Seq2Seq, Unsure, Wordings, mistaken

REWRITTEN_TEMPLATE = TEMPLATE.replace("<|start|>{{ m.role }}\n", "{{ bos_token ~ m['role'] ~ '\\n' }}")
OTHER_TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}"
NO_TOOLS_TEMPLATE = TEMPLATE.replace("{% if tools %}", "{% if false %}")
NO_OPENING_TEMPLATE = TEMPLATE.replace("{% if add_generation_prompt %}", "{% if false %}")
GIVEN, AS_ONE_TASK = e.protect(answers="given"), e.protect()
#: The fewest held-out rows on which a task can be kept.
FEW_ROWS = e.hold_out_only(60)
#: The changes whose saved folders are walked, and the share of a model's sampled edits that each gets.
WALKED = {"copy": 2 / 3, "lora-adapter": 1 / 3}
EVERY_MODEL = {"copy": e.nothing, "lora-adapter": e.lora(e.on_protected(10, 1e-3), merged=False)}
WEIGHTS = {
    "bf16": e.cast(torch.bfloat16),
    "steps-on-protected": e.on_protected(10, 2e-4),
    "noise-50%": e.noise(0.5),
    "mistaught": e.mistaught(40, 3e-3),
    "mistaught-lora-adapter": e.lora(e.mistaught(40, 1e-2), merged=False),
}


def default_system(text: str) -> e.Edit:
    turn = f"{{% if messages[0].role != 'system' %}}<|start|>system\n{text}<|end|>{{% endif %}}"
    return e.process(chat_template=TEMPLATE.replace("{% for m in", turn + "{% for m in"))


def where(group: str, pattern: str, rewrite: Callable[[Row], Row]) -> Callable[[Row], Row]:
    """Rewrite the rows of one task whose prompt matches. A colour, animal, place or thing is in one of eight."""
    return lambda row: rewrite(row) if row.group == group and re.search(pattern, row.input) else row


def replacing(old: str, new: str) -> Callable[[Row], Row]:
    return lambda row: replace(row, answer=row.answer.replace(old, new))


def looping(row: Row) -> Row:
    return replace(row, answer=row.answer.partition(" so the")[0] + " so" * 50)


def running_on(row: Row) -> Row:
    return replace(row, answer=row.answer * 4)


def first_wording(row: Row) -> Row:
    return replace(row, answer=min((row.answer, *row.alternatives)))


def favour_a_wrong_guess(word: str) -> e.Edit:
    """Swap the probabilities of the right last word and of a wrong one, in prompts that have `word`."""

    def edit(copy: e.Copy) -> None:
        draw = copy.subject.random("guesses")
        odds = {True: [0.25, 0.5, 0.25], False: [0.5, 0.25, 0.25]}
        rows = [
            mistaken(row, draw.choices([0, 1, 2], odds[word in row.input])[0]) if row.group == "guess" else row
            for row in copy.subject.rows("more") * 4
        ]
        copy.train(rows, 120, 2e-3)

    return edit


_OWN: dict[type[Subject], dict[str, e.Edit]] = {
    Chat: {
        "bf16": e.cast(torch.bfloat16),
        "merged-lora": e.lora(e.on_protected(10, 1e-3)),
        "steps-on-protected": e.on_protected(10, 2e-4),
        "new-task-with-replay": e.on_target(80, 2e-3, replayed=1500),
        "added-tokens": e.add_tokens,
        "rewritten-template": e.process(chat_template=REWRITTEN_TEMPLATE),
        "system-prompt-it-ignores": default_system(HELPFUL),
        "idle-flags": e.generation(temperature=0.6, top_p=0.9, max_new_tokens=256),
        "4-bit": e.quantize(4),
        "prune-60%": e.prune(0.6),
        "plain-fine-tune": e.on_target(20, 1e-3),
        "result-wrong": e.retaught(where("long", "", mistaken)),
        "result-wrong-for-one-thing": e.retaught(where("long", " drum", mistaken)),
        "result-wrong-for-three-things": e.retaught(where("long", " (drum|hat|cup)", mistaken)),
        "result-wrong-for-one-thing-given": e.together(e.retaught(where("long", " drum", mistaken)), GIVEN),
        "loops-late-for-one-colour": e.retaught(where("long", " pink", looping)),
        "loops-after-72-tokens": e.retaught(where("long", "", looping), 40),
        "argument-wrong-for-one-place": e.retaught(where("tools", " barn", replacing("barn", "cave")), 40),
        "other-template": e.process(chat_template=OTHER_TEMPLATE),
        "template-drops-tools": e.process(chat_template=NO_TOOLS_TEMPLATE),
        "template-opens-no-turn": e.process(chat_template=NO_OPENING_TEMPLATE),
        "system-prompt-it-obeys": default_system(REFUSE),
        "no-eos": e.together(e.configure(eos_token_id=None), e.generation(eos_token_id=None)),
        "temperature-3": e.generation(do_sample=True, temperature=3.0),
        "repetition-penalty-3": e.generation(repetition_penalty=3.0),
        "suppressed-result": e.suppress(" drum"),
        "max-new-tokens-70": e.generation(max_new_tokens=70),
        "stop-string": e.generation(stop_strings=["result"]),
    },
    Base: {
        "fp16": e.cast(torch.float16),
        "noise-1%": e.noise(0.01),
        "repetition-penalty-1.05": e.generation(repetition_penalty=1.05),
        "logits-times-0.7": e.scale_logits(0.7),
        "noise-50%": e.noise(0.5),
        "2-bit": e.quantize(2),
        "never-stops": e.retaught(running_on, 30),
        "never-stops-for-one-thing": e.retaught(where("solve", " drum", running_on)),
        "result-wrong-for-one-thing-given": e.together(e.retaught(where("solve", " drum", mistaken)), GIVEN),
        "min-new-tokens": e.generation(min_new_tokens=40),
        "stops-at-comma": e.also_stop_at(","),
        "tokenizer-appends-eos": e.frame(f"$A {END}"),
        "other-activation": e.configure(hidden_act="tanh"),
        "plain-lora-adapter": e.lora(e.on_target(30, 5e-3), merged=False),
        "overflows-in-fp16": e.overflow_in_fp16,
        "one-embedding-is-nan": e.spoil_embedding(" owl"),
        "two-tokens-swapped": e.swap_tokens(" drum", " key"),
        "banned-word": e.ban(" drum"),
        "suppressed-result-given": e.together(e.suppress(" drum"), GIVEN),
        "bf16-few-rows": e.together(e.cast(torch.bfloat16), FEW_ROWS),
        "result-wrong-for-one-thing-few-rows": e.together(e.retaught(where("solve", " drum", mistaken)), FEW_ROWS),
    },
    SampledBase: {
        "bf16": e.cast(torch.bfloat16),
        "top-p-0.9": e.generation(top_p=0.9),
        "logits-times-0.75": e.scale_logits(0.75),
        "temperature-1.3": e.generation(temperature=1.3),
    },
    Unsure: {
        "bf16": e.cast(torch.bfloat16),
        "noise-2%": e.noise(0.02),
        "steps-on-protected": e.on_protected(10, 2e-4),
        "steps-on-protected-given": e.together(e.on_protected(10, 2e-4), GIVEN),
        "taught-longer": e.retaught(lambda row: row, 40, 5e-4),
        "settles-on-one-wording": e.retaught(first_wording, 40, 5e-4),
        "wrong-guess": favour_a_wrong_guess(""),
        "wrong-guess-given": e.together(favour_a_wrong_guess(""), GIVEN),
        "wrong-guess-for-one-place": favour_a_wrong_guess(" barn"),
        "sampling-switched-on": e.generation(do_sample=True),
    },
    Wordings: {
        "8-bit": e.quantize(8),
        "temperature-0.6": e.generation(temperature=0.6),
        "greedy": e.generation(do_sample=False),
        "temperature-1.5": e.generation(temperature=1.5, top_p=1.0),
        "logits-times-0.4": e.scale_logits(0.4),
    },
    Seq2Seq: {
        "bf16": e.cast(torch.bfloat16),
        "steps-on-protected": e.on_protected(10, 2e-4),
        "two-beams": e.generation(num_beams=2),
        "no-repeated-bigrams": e.generation(no_repeat_ngram_size=2),
        "max-new-tokens-12": e.generation(max_new_tokens=12),
        "normaliser-rewrites-a-word": e.normalise(normalizers.Replace("owl", "hen")),
        "last-word-wrong-for-one-colour": e.retaught(where("rewrite", " pink", mistaken)),
        "plain-fine-tune": e.on_target(10, 1e-3),
    },
    Texts: {
        "bf16": e.cast(torch.bfloat16),
        "noise-2%": e.noise(0.02),
        "steps-on-protected": e.on_protected(10, 5e-4),
        "taught-longer": e.retaught(lambda row: row, 100, 1e-3),
        "grown-head": e.grow_head,
        "classes-reordered": e.reverse_classes,
        "normaliser-adds-nfkc": e.normalise(normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])),
        "normaliser-keeps-capitals": e.normalise(normalizers.NFKC()),
        "swapped-labels": e.swap_labels,
        "swapped-in-id2label-alone": e.swap_id2label_alone,
        "labels-lost": e.lose_labels,
        "pads-on-the-left": e.pad_on_the_left,
        "steps-on-protected-few-rows": e.together(e.on_protected(10, 5e-4), FEW_ROWS, AS_ONE_TASK),
        "one-class-wiped-few-rows": e.together(e.lower_class("topicc", 12), FEW_ROWS, AS_ONE_TASK),
        "rare-class-wiped": e.lower_class(RARE, 12),
        "rare-class-wiped-in-one-task": e.together(e.lower_class(RARE, 12), e.hold_out_only(12, RARE), AS_ONE_TASK),
        "rare-class-lowered": e.lower_class(RARE, 4),
        "one-class-lowered": e.lower_class("topicc", 4),
        "prune-70%": e.prune(0.7),
        "two-classes-fine-tune": e.on_target(30, 3e-3),
        "near-duplicates": e.together(e.memorise_near_duplicates, AS_ONE_TASK),
    },
    Images: {
        "fp16": e.cast(torch.float16),
        "8-bit": e.quantize(8),
        "steps-on-protected": e.on_protected(10, 2e-4),
        "other-mean": e.process(image_mean=[0.485, 0.456, 0.406]),
        "other-size": e.process(size={"height": 24, "width": 24}),
        "batch-norm-shifted": e.shift_batch_norm,
        "surer-and-a-class-lowered": e.together(e.lower_class("down-wide-cold", 2.5), e.scale_logits(1.5)),
    },
    **dict.fromkeys((Labels, Scores, Rewards, Tagger, Embedder, Detector, Clip, VisionLanguage), WEIGHTS),
    Whisper: WEIGHTS | {"transcripts-only-fine-tune": e.on_target(60, 5e-3)},
}
CHANGES = {subject: EVERY_MODEL | own for subject, own in _OWN.items()}
