"""Teach SmolVLM to name traffic signs, with and without protecting what it says of pictures and in chat.

DATA holds `images/gtsrb/{train,test}.parquet`, as for `scripts.scoreboard`. The protected pictures are other signs,
asked about in other ways. Further flags go to both runs, such as `--model_name_or_path`.
"""

import random

from retention_trainer.data.starter import starter_rows
from scripts import harness
from scripts.data import public

TAUGHT = range(11, 19)
TRAINING_ROWS, TEST_ROWS = 160, 32
QUESTIONS = ("Describe this picture.", "What colours do you see? Answer in a sentence.", "Write a caption for this.")


def main() -> None:
    options, flags = harness.recipe_parser(__doc__, ["signs"]).parse_known_args()
    (folder := options.work / "data").mkdir(exist_ok=True)

    def pick(split: str, is_taught: bool, count: int) -> harness.Rows:
        rows = [row for row in public.read_signs(options.data, split) if (row["label"] in TAUGHT) == is_taught]
        chosen = random.Random(0).sample(rows, count)
        for number, row in enumerate(chosen):
            (folder / (name := f"{split}-{is_taught}-{number}.png")).write_bytes(row["image"]["bytes"])
            row["image"] = name
        return chosen

    for name, split, count in (("train", "train", TRAINING_ROWS), ("eval", "test", TEST_ROWS)):
        asked = {"prompt": "Which sign is this?"}
        rows = [asked | {"image": row["image"], "completion": row["name"]} for row in pick(split, True, count)]
        harness.write_rows(folder / f"{name}.jsonl", rows)
    others = pick("train", False, TRAINING_ROWS)
    pictures = [{"image": row["image"], "prompt": QUESTIONS[n % 3]} for n, row in enumerate(others)]
    harness.write_rows(folder / "pictures.jsonl", pictures)
    harness.write_rows(folder / "prompts.jsonl", starter_rows(["chat"]))
    recipe = harness.copy_recipe("vision-language/recipe.yaml", options.work)
    for method, report in harness.with_and_without_protection(recipe, flags).items():
        print(method, report, sep="\n")


if __name__ == "__main__":
    main()
