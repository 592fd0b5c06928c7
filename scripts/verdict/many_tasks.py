"""Measure how often a harmless fine-tune is kept on 5, 10 and 50 tasks of 60 held-out rows each.

Two small models learn 50 tasks, and are then fine-tuned at several learning rates. What each fine-tune did is read on
fresh rows, with plain forward passes. It is harmless if it loses at most 1 point of right answers overall, none
beyond chance in any task, and no task's loss rises by more than the default tolerance.
"""

import copy
import csv
import io
import random
import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import transformers as hf
from scipy import stats
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from retention_trainer import ProtectedTask, RetentionConfig, RetentionTrainer
from scripts import harness
from scripts.harness import Rows

TASKS, HELD_OUT = 50, 60
TASK_COUNTS = (5, 10, 50)
TUNING_STEPS = 40
WIDTH = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}


def word_tokenizer(words: list[str], frame: str = "$A") -> Any:
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[END]", *words])}
    core = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(frame, special_tokens=[("[CLS]", 2)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", unk_token="[UNK]", eos_token="[END]")


class Subject(ABC):
    """A model and its tasks. `splits` has each task's rows that are "taught", "held out" and "fresh"."""

    steps: ClassVar[int]
    #: The fine-tunes' learning rates.
    rates: ClassVar[tuple[float, ...]]
    splits: dict[str, list[Rows]]
    #: What the fine-tunes train on.
    target: Rows
    tokenizer: Any
    model: Any

    @abstractmethod
    def read(self, model: Any, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        """Return each row's loss, and whether the model gets it right."""

    def task(self, number: int) -> ProtectedTask:
        return ProtectedTask(self.splits["taught"][number][:10], eval=self.splits["held out"][number])

    def train(self, model: Any, rows: Rows, steps: int, rate: float, draw: random.Random) -> Any:
        optimizer = torch.optim.AdamW(model.train().parameters(), rate, betas=(0.9, 0.98), fused=True)
        schedule = hf.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
        for _ in range(steps):
            self.read(model, draw.choices(rows, k=64))[0].mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return model.eval()

    @torch.no_grad()
    def on_fresh_rows(self, model: Any) -> np.ndarray:
        """Return the losses and the marks, in shape (2, tasks, rows)."""
        return np.stack([np.array(self.read(model, rows), dtype=float) for rows in self.splits["fresh"]], 1)


class Intents(Subject):
    """A BERT that sorts CLINC150's requests into 150 intents, three to a task. It is tuned on further such rows."""

    steps, rates = 900, (1e-5, 3e-5, 1e-4, 2e-4, 5e-4)

    def __init__(self, data: Path, draw: random.Random) -> None:
        by_words: dict[str, dict[str, str]] = {}
        by_label = defaultdict(list)
        for part in ("train", "val", "test"):
            with (data / "intents" / "clinc150" / f"{part}.csv").open(encoding="utf-8") as file:
                # Rows that differ only in punctuation would count as one in the verdict.
                by_words |= {" ".join(re.findall(r"\w+", row["text"].lower())): row for row in csv.DictReader(file)}
        for text, row in by_words.items():
            by_label[row["label"]].append({"text": text, "label": row["label"]})
        names = draw.sample(sorted(by_label), len(by_label))
        rows = [draw.sample(by_label[name], len(by_label[name])) for name in names]
        cuts = {"held out": slice(20), "fresh": slice(20, 60), "target": slice(60, 70), "taught": slice(70, None)}
        self.splits = {
            name: [[row for own in rows[3 * task : 3 * task + 3] for row in own[cut]] for task in range(TASKS)]
            for name, cut in cuts.items()
        }
        self.target = [row for own in self.splits["target"] for row in own]
        self.tokenizer = word_tokenizer(sorted({word for text in by_words for word in text.split()}), "[CLS] $A")
        labels = {"id2label": dict(enumerate(names)), "label2id": {name: n for n, name in enumerate(names)}}
        config = hf.BertConfig(vocab_size=len(self.tokenizer), num_hidden_layers=1, **WIDTH, **labels)
        self.model = hf.AutoModelForSequenceClassification.from_config(config)

    def read(self, model: Any, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        logits = model(**self.tokenizer([row["text"] for row in rows], padding=True, return_tensors="pt")).logits
        labels = torch.tensor([model.config.label2id[row["label"]] for row in rows])
        return torch.nn.functional.cross_entropy(logits, labels, reduction="none"), logits.argmax(-1) == labels


class Lookups(Subject):
    """A Llama that names a task's topic and one of four words. It is tuned on a new task, among old rows.

    Every other task protects the model's own answers, and the rest their given ones.
    """

    steps, rates = 600, (1e-4, 3e-4, 1e-3, 2e-3, 3e-3)

    def __init__(self, data: Path, draw: random.Random) -> None:
        slots = [[f"{kind}{number}" for number in range(8)] for kind in ("colour", "animal", "place", "thing")]
        words, lists = [word for slot in slots for word in slot], list(product(*slots))

        def rows(task: int) -> Rows:
            return [
                {"prompt": f"{' '.join(own)} task{task}", "completion": f" topic{task % 4} is {own[task % 4]}"}
                for own in draw.sample(lists, 660)
            ]

        tasks = [rows(task) for task in range(TASKS)]
        cuts = {"held out": slice(HELD_OUT), "fresh": slice(HELD_OUT, 360), "taught": slice(360, None)}
        self.splits = {name: [own[cut] for own in tasks] for name, cut in cuts.items()}
        self.target = rows(TASKS) + [row for own in self.splits["taught"] for row in own[:40]]
        others = [f"{kind}{number}" for kind, count in (("task", TASKS + 1), ("topic", 4)) for number in range(count)]
        self.tokenizer = word_tokenizer([*words, *others, "is"])
        ends = {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 3}
        config = hf.LlamaConfig(vocab_size=len(self.tokenizer), num_hidden_layers=2, **WIDTH, **ends)
        self.model = hf.AutoModelForCausalLM.from_config(config)

    def task(self, number: int) -> ProtectedTask:
        taught, held_out = self.splits["taught"][number][:10], self.splits["held out"][number]
        return ProtectedTask(taught, eval=held_out, answers="model" if number % 2 else "given")

    def read(self, model: Any, rows: Rows) -> tuple[torch.Tensor, torch.Tensor]:
        texts = [f"{row['prompt']}{row['completion']} [END]" for row in rows]
        ids = self.tokenizer(texts, return_tensors="pt")["input_ids"]
        logits, answers = model(ids).logits[:, 4:-1], ids[:, 5:]
        losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), answers, reduction="none")
        return losses.mean(-1), (logits.argmax(-1) == answers).all(-1)


SUBJECTS = {"intents": Intents, "lookups": Lookups}


@dataclass
class Truth:
    """What a fine-tune did on some tasks' fresh rows."""

    #: In points of right answers.
    fall: float
    #: The largest rise in a task's loss.
    rise: float
    is_harmless: bool

    @classmethod
    def of(cls, old: np.ndarray, new: np.ndarray) -> "Truth":
        lost, won = (old[1] > new[1]).sum(1), (old[1] < new[1]).sum(1)
        fall, rise = 100 * (old[1] - new[1]).mean(), (new[0] - old[0]).mean(1).max()
        is_chance = (stats.binom.sf(lost - 1, lost + won, 0.5) >= 0.05 / len(lost)).all()
        return cls(fall, rise, bool(fall <= 1 and is_chance and rise <= RetentionConfig.tolerance))


def measure(name: str, data: Path, work: Path, seed: int, repeats: int) -> list[tuple[int, bool, str]]:
    """Print a line for each fine-tune and number of tasks. Return that number, the truth and the verdict of each."""
    hf.set_seed(seed)
    subject = SUBJECTS[name](data, draw := random.Random(seed))
    taught = [row for own in subject.splits["taught"] for row in own]
    old = subject.train(subject.model, taught, subject.steps, 3e-3, draw)
    before, judged = subject.on_fresh_rows(old), copy.deepcopy(old)
    print(f"{name}: the old model gets {before[1].mean():.1%} of the fresh rows right", flush=True)
    args = RetentionConfig(str(work / name), use_cpu=True, per_device_eval_batch_size=64, max_new_tokens=8)
    args.reference_cache_dir = str(work / "cache")
    trainers: dict[int, RetentionTrainer] = {}
    results = []

    def check(count: int) -> Any:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            return trainers[count].check()

    for count in TASK_COUNTS:
        tasks = {f"task{number}": subject.task(number) for number in range(count)}
        given = {"train_dataset": subject.target[-20:], "processing_class": subject.tokenizer}
        trainers[count] = RetentionTrainer(judged, args, protected_datasets=tasks, **given)
        check(count)  # The first check scores the old model.
    for rate in subject.rates * repeats:
        new = subject.train(copy.deepcopy(old), subject.target, TUNING_STEPS, rate, draw)
        after = subject.on_fresh_rows(new)
        judged.load_state_dict(new.state_dict())
        for count in TASK_COUNTS:
            truth, report = Truth.of(before[:, :count], after[:, :count]), check(count)
            results.append((count, truth.is_harmless, report.verdict))
            doubts = [task.reason for task in report.tasks if task.verdict != "kept"]
            print(
                f"{name}, rate {rate:g}, {count} tasks: fall {truth.fall:+.2f}, worst loss {truth.rise:+.3f}, "
                f"{'harmless' if truth.is_harmless else 'not harmless'}: {report.verdict}",
                *([f"({len(doubts)} tasks; {doubts[0]})"] if doubts else []),
                flush=True,
            )
    return results


def main() -> None:
    parser = harness.parser(__doc__, "data", "work")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--repeats", type=int, default=2, help="fine-tunes at each learning rate")
    parser.add_argument("--subjects", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    args, cells = parser.parse_args(), []
    for name in args.subjects:
        found = Counter(measure(name, args.data, args.work, args.seed, args.repeats))
        for count, is_harmless in product(TASK_COUNTS, (True, False)):
            verdicts = [str(found[count, is_harmless, verdict]) for verdict in ("kept", "unsure", "forgot")]
            cells.append([name, str(count), "harmless" if is_harmless else "not harmless", *verdicts])
    print(harness.table(["Model", "Tasks", "Truth", "Kept", "Unsure", "Forgot"], cells))


if __name__ == "__main__":
    main()
