"""Time a large target of chat rows from its file to step 1, beside TRL's `SFTTrainer`, first cold and then cached.

The model is a tiny random one with the tokenizer of `--model`, so nearly all of the time goes to the rows.
"""

import random
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
from trl import SFTConfig, SFTTrainer

from retention_trainer import RetentionConfig, RetentionTrainer
from retention_trainer.data.starter import starter_rows
from scripts import harness
from scripts.data.public import SMOLLM2


def write_target(path: Path, count: int) -> None:
    """Write a question and an answer of about 30 words each."""
    words, draw = " ".join(row["prompt"] for row in starter_rows(["chat"])).split(), random.Random(0).choices
    turns = (
        [{"role": role, "content": " ".join(draw(words, k=30))} for role in ("user", "assistant")]
        for _ in range(count)
    )
    harness.write_rows(path, ({"messages": messages} for messages in turns))


def seconds_to_step_1(is_ours: bool, name: str, path: Path, processes: int) -> float:
    tokenizer, folder = AutoTokenizer.from_pretrained(name), path.parent
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    parts = {"model": LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **sizes)), "processing_class": tokenizer}
    settings: dict[str, Any] = {"max_steps": 1, "use_cpu": True, "bf16": False, "dataset_num_proc": processes}
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as output_dir, redirect_stdout(sys.stderr):
        if is_ours:
            args = RetentionConfig(output_dir, reference_cache_dir=str(folder), compared_answers=0, **settings)
            protected = {"some": [{"text": f"Text number {number}."} for number in range(5)]}
            RetentionTrainer(args=args, train_dataset=path, protected_datasets=protected, **parts).train()
        else:
            rows = datasets.Dataset.from_json(str(path), cache_dir=str(folder))
            SFTTrainer(args=SFTConfig(output_dir, **settings), train_dataset=rows, **parts).train()
    return time.perf_counter() - start


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--dataset_num_proc", type=int, default=2)
    parser.add_argument("--model", default=SMOLLM2)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_target(path := Path(folder) / "target.jsonl", options.rows)
        seconds = {
            (name, state): harness.alone(seconds_to_step_1, is_ours, options.model, path, options.dataset_num_proc)
            for name, is_ours in (("`SFTTrainer`", False), ("`RetentionTrainer`", True))
            for state in ("cold", "cached")
        }
    first = next(iter(seconds.values()))
    rows = ([", ".join(case), f"{own:.0f}", f"{own / first:.2f}x"] for case, own in seconds.items())
    print(harness.table(["Preparation", "Seconds", "Ratio"], rows))


if __name__ == "__main__":
    main()
