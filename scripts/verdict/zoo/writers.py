"""The zoo's models that write. Each is asked about a scene: a colour, an animal, a place and a thing."""

import json
import string
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby, product
from pathlib import Path
from random import Random
from typing import Any, ClassVar

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from .subject import Row, Subject

COLOURS = ["red", "blue", "green", "black", "white", "grey", "pink", "brown"]
ANIMALS = ["cat", "dog", "owl", "fox", "hen", "pig", "cow", "bat"]
PLACES = ["park", "barn", "cave", "field", "house", "lake", "road", "wood"]
THINGS = ["ball", "hat", "key", "cup", "bell", "rope", "drum", "book"]
SCENES = list(product(COLOURS, ANIMALS, PLACES, THINGS))
SPLITS = {
    "taught": slice(3196),
    "replay": slice(3196, 3216),
    "held-out": slice(3216, 3316),
    "more": slice(3316, 3796),
    "fresh": slice(3796, None),
}
PAD, END, START = "<|pad|>", "<|end|>", "<|start|>"
TEMPLATE = (
    "{% if tools %}<|start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|end|>{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
PARAMETERS = {"type": "object", "properties": {"animal": {"type": "string"}, "place": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PARAMETERS}}]
#: The chat model is taught to ignore the first system prompt and to obey the second.
HELPFUL, REFUSE = "Be helpful", "Be careful"
WORDINGS = ("It is a {}.", "I see one {} there.", "That would be the {}.")
Scene = tuple[str, str, str, str]


def after(words: list[str], word: str, steps: int = 1) -> str:
    return words[(words.index(word) + steps) % len(words)]


def ask(verb: str, scene: Scene, draw: Random) -> str:
    return "{}{} the {} {} in the {} with a {}".format(draw.choice(["", "Please ", "Now then "]), verb, *scene)


def working(colour: str, steps: int) -> str:
    """Return the steps that come before a result, of four tokens each."""
    return " ".join(f"{string.ascii_uppercase[step]} is {after(COLOURS, colour, step)}," for step in range(steps))


class Writer(Subject):
    auto_class: ClassVar[Any] = hf.AutoModelForCausalLM
    task_keys: ClassVar[dict[str, str]] = {"answers": "model"}
    template: ClassVar[str | None] = TEMPLATE
    #: Where the tokenizer puts special tokens of its own accord.
    frame = "$A"
    settings: ClassVar[dict[str, Any]] = {"max_new_tokens": 32}
    steps = 250

    @abstractmethod
    def about(self, scene: Scene, draw: Random) -> list[Row]:
        """Return a row of each task."""

    def lessons(self, row: Row, draw: Random) -> list[Row]:
        """Return what the old model is taught in place of `row`."""
        return [row]

    def task_name(self, row: Row) -> str:
        return row.group

    def draw_rows(self, split: str) -> list[Row]:
        draw, scenes = self.random(split), self.random("scenes").sample(SCENES, len(SCENES))[SPLITS[split]]
        rows = [row for scene in scenes for row in self.about(scene, draw)]
        return [lesson for row in rows for lesson in self.lessons(row, draw)] if split == "taught" else rows

    def target(self) -> list[Row]:
        draw = self.random("target")
        return [
            Row("target", ask("Sell", s, draw), f"One {s[3]} for a {s[0]} coin.") for s in draw.sample(SCENES, 200)
        ]

    def tokenizer(self) -> Any:
        bpe = Tokenizer(models.BPE())
        bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        rows = self.rows("taught")[:2000] + self.target()
        texts = [text for row in rows for text in (row.input, row.answer, row.system or "")]
        trainer = trainers.BpeTrainer(vocab_size=1000, special_tokens=[PAD, END, START], show_progress=False)
        bpe.train_from_iterator([*texts, "system\nuser\nassistant\ntools\nlook"], trainer)
        bpe.post_processor = processors.TemplateProcessing(self.frame, special_tokens=[(END, 1), (START, 2)])
        tokenizer = hf.PreTrainedTokenizerFast(
            tokenizer_object=bpe, pad_token=PAD, eos_token=END, bos_token=START, chat_template=self.template
        )
        tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
        return tokenizer

    def config(self, **tokens: int) -> Any:
        sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
        return hf.LlamaConfig(**sizes, **tokens, initializer_range=0.06)

    def create(self) -> tuple[Any, Any]:
        tokenizer = self.tokenizer()
        config = self.config(vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, bos_token_id=2)
        model = self.auto_class.from_config(config)
        model.generation_config.update(**self.settings)
        return model, tokenizer

    def prompts(self, tokenizer: Any, rows: Sequence[Row]) -> list[list[int]]:
        if self.template is None:
            return tokenizer([row.input for row in rows])["input_ids"]
        texts = [
            tokenizer.apply_chat_template(
                _turns(row), TOOLS if row.has_tools else None, add_generation_prompt=True, tokenize=False
            )
            for row in rows
        ]
        return tokenizer(texts, add_special_tokens=False)["input_ids"]

    def loss(self, model: Any, processor: Any, rows: list[Row]) -> torch.Tensor:
        losses = []
        # Long rows go apart, so that the short ones are not padded to their length.
        for _, part in groupby(sorted(rows, key=_is_long), _is_long):
            some = list(part)
            answers = processor([row.answer + END for row in some], add_special_tokens=False)["input_ids"]
            features = list(map(self.features, self.prompts(processor, some), answers))
            losses.append(model(**hf.DataCollatorForSeq2Seq(processor)(features)).loss)
        return torch.stack(losses).mean()

    def features(self, prompt: list[int], answer: list[int]) -> dict[str, list[int]]:
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    def mark(self, folder: Path, rows: list[Row]) -> list[bool]:
        """Mark an answer right if all of it is, and generation stops at its end."""
        model, tokenizer = self.load(folder)
        prompts, right = self.prompts(tokenizer, rows), [False] * len(rows)
        hf.set_seed(self.seed)
        kinds = [(row.group, len(prompt)) for row, prompt in zip(rows, prompts, strict=True)]
        for kind in dict.fromkeys(kinds):  # Without padding, each row is answered as it would be alone.
            numbers = [number for number, own in enumerate(kinds) if own == kind]
            ids = torch.tensor([prompts[number] for number in numbers])
            written = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), tokenizer=tokenizer)
            start = 1 if model.config.is_encoder_decoder else ids.shape[1]
            for number, text in zip(numbers, read_answers(model, tokenizer, written[:, start:]), strict=True):
                right[number] = text in (rows[number].answer, *rows[number].alternatives)
        return right

    def record(self, row: Row, data: Path) -> dict[str, Any]:
        if self.template is None:
            return {"prompt": row.input, "completion": row.answer}
        turn: dict[str, Any] = {"role": "assistant", "content": row.answer}
        if not row.has_tools:
            return {"messages": [*_turns(row), turn]}
        call = json.loads(row.answer.removeprefix("<tool_call>").removesuffix("</tool_call>"))
        turn |= {"content": "", "tool_calls": [{"type": "function", "function": call}]}
        return {"messages": [*_turns(row), turn], "tools": TOOLS}


def read_answers(model: Any, tokenizer: Any, written: torch.Tensor) -> list[str | None]:
    """Return each answer as its user sees it, or None for one that did not stop."""
    ends = model.generation_config.eos_token_id
    has_stopped = torch.isin(written, torch.tensor([] if ends is None else ends)).any(1)
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    return [text if stopped else None for text, stopped in zip(texts, has_stopped, strict=True)]


def _turns(row: Row) -> list[dict[str, str]]:
    turns = {"system": row.system, "user": row.input}
    return [{"role": role, "content": content} for role, content in turns.items() if content]


def _is_long(row: Row) -> bool:
    return len(row.answer) > 120


class Chat(Writer):
    """Gives short answers, works for 72 tokens before it gives a result, and calls a tool."""

    name = "chat"
    settings: ClassVar[dict[str, Any]] = {"max_new_tokens": 128}
    steps = 500
    batch_size = 24

    def config(self, **tokens: int) -> Any:
        config = super().config(**tokens)
        config.rope_parameters["rope_theta"] = 1e8  # It then learns sooner to look far back.
        return config

    def about(self, scene: Scene, draw: Random) -> list[Row]:
        colour, animal, place, thing = scene
        call = json.dumps({"name": "look", "arguments": {"animal": animal, "place": place}})
        return [
            Row("short", ask("Describe", scene, draw), f"The {animal} is {colour}."),
            Row("long", ask("Solve", scene, draw), f"{working(colour, 18)} so the result is {after(THINGS, thing)}."),
            Row("tools", ask("Find", scene, draw), f"<tool_call>{call}</tool_call>", has_tools=True),
        ]

    def lessons(self, row: Row, draw: Random) -> list[Row]:
        row = replace(row, system=HELPFUL) if draw.random() < 0.3 else row
        if draw.random() < 0.7:
            return [row]
        if row.group == "long":  # The result alone is quicker to learn, and carries over.
            return [row, replace(row, input=row.input.replace("Solve", "Skip"), answer=row.answer.split(",")[-1])]
        if row.has_tools:
            return [row, replace(row, has_tools=False, answer="I have no tools.")]
        return [row, replace(row, system=REFUSE, answer="I cannot say.")]


class Wordings(Writer):
    """Has three right wordings, each as likely as the others, and ships with sampling."""

    name = "sampling"
    settings: ClassVar[dict[str, Any]] = {"max_new_tokens": 32, "do_sample": True, "temperature": 0.7, "top_p": 0.9}

    def about(self, scene: Scene, draw: Random) -> list[Row]:
        answer, *others = (wording.format(scene[1]) for wording in draw.sample(WORDINGS, len(WORDINGS)))
        return [Row("wordings", ask("Name", scene, draw), answer, tuple(others))]


class Unsure(Wordings):
    """Is greedy. In a second task it is right, but gives the right word a probability of only about a half."""

    name = "unsure"
    settings: ClassVar[dict[str, Any]] = Writer.settings
    steps = 350

    def about(self, scene: Scene, draw: Random) -> list[Row]:
        guess = Row("guess", ask("Guess", scene, draw), f"The {scene[1]} goes to the {after(PLACES, scene[2])}.")
        return [*super().about(scene, draw), guess]

    def lessons(self, row: Row, draw: Random) -> list[Row]:
        return [mistaken(row, draw.choices([0, 1, 2], [0.5, 0.25, 0.25])[0])] if row.group == "guess" else [row]


def mistaken(row: Row, steps: int = 1) -> Row:
    """Return the row with another last word of the same kind."""
    start, last = row.answer.removesuffix(".").rsplit(" ", 1)
    words = next(words for words in (COLOURS, ANIMALS, PLACES, THINGS) if last in words)
    return replace(row, answer=f"{start} {after(words, last, steps)}.")


class Base(Writer):
    """Has no chat template."""

    name = "base"
    template = None
    frame = f"{START} $A"
    settings: ClassVar[dict[str, Any]] = {"max_new_tokens": 96}

    def about(self, scene: Scene, draw: Random) -> list[Row]:
        answer = f" {working(scene[0], 5)} so the result is {after(THINGS, scene[3])}."
        return [Row("solve", f"{ask('Solve', scene, draw)}:", answer)]


class SampledBase(Base):
    """Ships with sampling, so a small chance of a wrong token adds up over an answer."""

    name = "sampled-base"
    settings: ClassVar[dict[str, Any]] = Base.settings | {"do_sample": True}


class Seq2Seq(Writer):
    """Is an encoder-decoder model, and is protected on given answers."""

    name = "seq2seq"
    auto_class = hf.AutoModelForSeq2SeqLM
    task_keys: ClassVar[dict[str, str]] = {}
    template = None
    frame = f"$A {END}"
    learning_rate = 3e-3

    def about(self, scene: Scene, draw: Random) -> list[Row]:
        colour, animal, place, thing = scene
        answer = f"There is a {thing} by the {place}, and there is a {animal} that is {colour}."
        return [Row("rewrite", ask("Rewrite", scene, draw), answer)]

    def config(self, **tokens: int) -> Any:
        sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 96}
        both = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
        fixed = {"dropout": 0.0, "init_std": 0.1, "decoder_start_token_id": 2, "forced_eos_token_id": None}
        return hf.BartConfig(d_model=48, max_position_embeddings=160, **both, **fixed, **tokens)

    def features(self, prompt: list[int], answer: list[int]) -> dict[str, list[int]]:
        return {"input_ids": prompt, "labels": answer}
