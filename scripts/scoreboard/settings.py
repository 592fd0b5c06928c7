"""The scoreboard's settings. Each lays out what one of the repository's recipes reads."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import yaml

from scripts import harness
from scripts.data import classifiers, kinds, public
from scripts.data.kinds import Parts

STAGES = 3
#: The held-out rows of a language model's target, and of each skill that it keeps.
TARGET_TEST_ROWS, SKILL_TEST_ROWS = 100, 150


@dataclass
class Place:
    """Where a setting is laid out, and from what."""

    data: Path
    work: Path
    validation: bool
    #: A model to use in place of the setting's pretrained one.
    model: str | None = None

    def write(self, parts: Parts, suffix: str = "jsonl") -> None:
        for name, rows in parts.items():
            if suffix == "jsonl":
                harness.write_rows(self.work / "data" / f"{name}.jsonl", rows)
            else:
                datasets.Dataset.from_list(rows).to_parquet(self.work / "data" / f"{name}.parquet")

    def text(self, folder: str, name: str, test_rows: int | None = None) -> Parts:
        train, test = public.read_text_task(self.data / "text" / folder, self.validation)
        return {name: train, f"{name}_eval": test[:test_rows]}


@dataclass
class Setting:
    title: str
    recipe: str
    #: Writes the recipe's files, and returns what to change in it.
    lay_out: Callable[[Place], dict[str, Any] | None]
    #: The weight of the rival's replayed rows.
    rival_weight: float = 1.0
    #: Trains one model on all the rows, and returns its accuracy on the target's held-out rows.
    together: Callable[[Place], float] | None = None
    #: For a repair, the flags of the plain fine-tune that it mends. `{work}` stands for the setting's folder.
    tuning: list[str] | None = None

    @property
    def folder(self) -> str:
        """A repair shares its files, and its cache, with the setting whose recipe it has."""
        return Path(self.recipe).parent.name

    def write_recipe(self, place: Place) -> Path:
        if not (path := place.work / "recipe.yaml").exists():
            recipe = _read(self.recipe) | (self.lay_out(place) or {})
            if place.model and recipe["model_name_or_path"] != "old":
                recipe["model_name_or_path"] = place.model
            harness.write_recipe(path, recipe | {"reference_cache_dir": "cache", "save_strategy": "no"})
        return path


def _read(recipe: str) -> dict[str, Any]:
    return yaml.safe_load((harness.RECIPES / recipe).read_text(encoding="utf-8"))


def chat(place: Place) -> dict[str, Any] | None:
    place.write(place.text("targets/nl2bash", "new", TARGET_TEST_ROWS))
    return {"protect": {"starter": "starter:languages,refusals,multi_turn,long_answers"}} if place.validation else None


def base_model(place: Place) -> None:
    place.write(place.text("corpora/shakespeare", "new", TARGET_TEST_ROWS))
    place.write({"unseen": place.text("corpora/wikitext", "unseen", SKILL_TEST_ROWS)["unseen_eval"]})


def seq2seq(place: Place) -> None:
    skills = {skill: place.text(f"skills/{skill}", "skills", SKILL_TEST_ROWS) for skill in public.FLAN_T5_SKILLS}
    place.write(place.text("targets/nl2bash", "nl2bash", TARGET_TEST_ROWS))
    for name in ("skills", "skills_eval"):
        place.write({name: [row | {"skill": skill} for skill, parts in skills.items() for row in parts[name]]})


def new_classes(read: Callable[..., classifiers.Setting], place: Place) -> None:
    """Train the old model. What it protects is the very file that it was trained on."""
    setting = read(place.data, place.validation, place.model)
    (place.work / "data").mkdir(exist_ok=True)
    for name, rows in setting.parts.items():
        setting.write(rows, place.work / "data" / name)
    model = classifiers.train_classifier(setting, setting.parts["old"], place.work / "old")
    classifiers.save_grown(setting, model, place.work / "grown")


def all_classes(read: Callable[..., classifiers.Setting], place: Place) -> float:
    setting = read(place.data, place.validation, place.model)
    model = classifiers.train_classifier(setting, setting.train, place.work / "together")
    return classifiers.accuracy(setting, model, setting.parts["new_eval"])


def stages(place: Place) -> dict[str, Any]:
    listed = _read("stages/recipe-intents.yaml")["stages"][:STAGES]
    for suffix, split in (("", "train"), ("_eval", "val" if place.validation else "test")):
        rows = public.read_intents(place.data, split)
        place.write({one["name"] + suffix: [row for row in rows if row["domain"] == one["name"]] for one in listed})
    return {"stages": listed}


def all_stages(place: Place) -> float:
    """The target is the last stage's."""
    names = [one["name"] for one in _read("stages/recipe-intents.yaml")["stages"][:STAGES]]
    setting = classifiers.intents(place.data, place.validation, place.model)
    rows = [row for row in setting.train if row["domain"] in names]
    model = classifiers.train_classifier(setting, rows, place.work / "together")
    return classifiers.accuracy(setting, model, [row for row in setting.held_out if row["domain"] == names[-1]])


def kind(read: Callable[[Path, bool], Parts], suffix: str, place: Place) -> None:
    place.write(read(place.data, place.validation), suffix)


def labels(place: Place) -> None:
    place.write(parts := kinds.emotions(place.data, place.validation))
    classifiers.train_multi_label(place.model or classifiers.MINILM, parts["old"], place.work / "old")


def _classes(title: str, recipe: str, read: Callable[..., classifiers.Setting]) -> Setting:
    return Setting(title, recipe, partial(new_classes, read), 3.0, partial(all_classes, read))


SETTINGS = {
    "chat": Setting("Chat", "chat/recipe.yaml", chat),
    "base-model": Setting("Base model", "base-model/recipe.yaml", base_model),
    "seq2seq": Setting("Seq2seq", "seq2seq/recipe.yaml", seq2seq),
    "intents": _classes("New intents", "intents/recipe.yaml", classifiers.intents),
    "signs": _classes("New signs", "signs/recipe.yaml", classifiers.signs),
    "stages": Setting("Stages", "stages/recipe-intents.yaml", stages, 3.0, all_stages),
    "tagger": Setting("Tagger", "entities/recipe.yaml", partial(kind, kinds.entities, "jsonl")),
    "detector": Setting("Detector", "detection/recipe.yaml", partial(kind, kinds.detection, "parquet")),
    "labels": Setting("Labels", "emotions/recipe.yaml", labels),
    "embeddings": Setting("Embeddings", "embedding/recipe.yaml", partial(kind, kinds.embedding, "jsonl")),
    "speech": Setting("Speech", "speech/recipe.yaml", partial(kind, kinds.speech, "parquet")),
}
SETTINGS["chat-repair"] = replace(SETTINGS["chat"], title="Repair, chat", tuning=[])
# Plain fine-tuning learns the new intents only at a higher rate, and from a head whose new rows differ.
_TUNING = ["--learning_rate", "3e-4", "--model_name_or_path", "{work}/grown"]
SETTINGS["intents-repair"] = replace(SETTINGS["intents"], title="Repair, intents", together=None, tuning=_TUNING)
