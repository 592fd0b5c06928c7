"""Count the multiple-choice rows on which we pick what lm-evaluation-harness picks, through its own `HFLM`.

DATA holds the sets as `choices/<name>.jsonl`.
"""

from pathlib import Path
from typing import Any

import datasets
import numpy as np
from accelerate import Accelerator
from transformers import AutoModelForCausalLM, AutoTokenizer

from retention_trainer import RetentionConfig
from retention_trainer.config import BenchmarkSettings
from retention_trainer.data.sources import Source
from retention_trainer.evaluation.benchmarks.choices import MultipleChoice
from retention_trainer.evaluation.benchmarks.runner import Runner
from retention_trainer.objectives.registry import make_objective
from retention_trainer.reference.scorer import Scorer
from scripts import harness
from scripts.data.public import SMOLLM2

#: As the harness has ARC, but for where the rows come from.
TASK = {
    "task": "choices",
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "Question: {{question}}\nAnswer:",
    "doc_to_choice": "choices",
    "doc_to_target": "answer",
    "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
}


def our_picks(model: Any, tokenizer: Any, path: Path, rows: harness.Rows) -> list[int | None]:
    objective = make_objective(model, RetentionConfig(use_cpu=True, disable_tqdm=True), tokenizer)
    benchmark = MultipleChoice(path.stem, BenchmarkSettings(str(path)), Source(rows, path.stem), objective)
    return benchmark.predict(Runner(Scorer(model, objective, Accelerator(cpu=True)), path.stem))


def their_picks(model: Any, tokenizer: Any, rows: harness.Rows) -> list[int]:
    from lm_eval import evaluate
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM

    task = ConfigurableTask(config=TASK | {"custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(rows)}})
    results = evaluate(HFLM(model, tokenizer=tokenizer, batch_size=8), {"choices": task}, bootstrap_iters=0)
    samples = sorted(results["samples"]["choices"], key=lambda sample: sample["doc_id"])
    return [int(np.argmax([value for value, _ in sample["filtered_resps"]])) for sample in samples]


def main() -> None:
    parser = harness.parser(__doc__, "data")
    parser.add_argument("--model", default=SMOLLM2)
    parser.add_argument("--rows", type=int, help="take the first rows of each set")
    options = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    tokenizer, lines = AutoTokenizer.from_pretrained(options.model), []
    for path in sorted((options.data / "choices").glob("*.jsonl")):
        rows = harness.read_rows(path)[: options.rows]
        ours, theirs = np.array(our_picks(model, tokenizer, path, rows)), np.array(their_picks(model, tokenizer, rows))
        answers = [row["answer"] for row in rows]
        lines.append(
            [path.stem, len(rows), *(int(same.sum()) for same in (ours == theirs, ours == answers, theirs == answers))]
        )
    print(harness.table(["Set", "Rows", "Same pick", "Right, by us", "Right, by the harness"], lines))


if __name__ == "__main__":
    main()
