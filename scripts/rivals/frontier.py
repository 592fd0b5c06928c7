"""Set one untuned run of `auto` against the best run of each rival's search.

DATA is laid out as for `scripts.scoreboard`. Each rival's knob is swept on validation
rows, and its best value is then run with three seeds on test rows. WORK gets `frontier.md` and `frontier.png`.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig

from retention_trainer import ProtectedTask, RetentionConfig
from scripts import harness
from scripts.rivals.methods import (
    ABLATIONS,
    DEFAULTS,
    EQUAL_TIME,
    FOR_CLASSIFIERS,
    FOR_OWN_ANSWERS,
    READ_NO_PROTECTED_ROWS,
    RIVALS,
    UNTUNED,
    WIDER,
    variant,
)
from scripts.rivals.results import Result, best, plot, tables
from scripts.rivals.settings import SETTINGS, Setting

SEEDS = (0, 1, 2)
#: How many held-out rows of the target, and of each task, a language model answers for their ROUGE-L.
COMPARED_ANSWERS = 150


@dataclass
class Job:
    setting: str
    split: str
    method: str
    knob: float | None
    seed: int
    steps_factor: float = 1.0


@dataclass(frozen=True)
class Sources:
    """Where the settings come from. `model` and `steps` take the place of a setting's own."""

    data: Path
    work: Path
    model: str | None
    steps: int | None


RunAll = Callable[[list[Job]], Iterator[Result]]


@cache
def load(name: str, sources: Sources) -> Setting:
    setting = SETTINGS[name](sources.data, sources.work, sources.model)
    return replace(setting, steps=sources.steps or setting.steps)


def train(job: Job, setting: Setting, folder: str, cache_folder: Path) -> Result:
    chosen, (target_held_out, held_out) = variant(job.method, job.knob), setting.held_out[job.split]
    batches: dict[str, Any] = {"per_device_train_batch_size": 16, "per_device_eval_batch_size": 64}
    task: dict[str, Any] = {"split_by": "task"} | setting.task
    args = RetentionConfig(
        folder,
        learning_rate=setting.learning_rate * chosen.rate_factor,
        max_steps=round(setting.steps * job.steps_factor),
        seed=job.seed,
        compared_answers=COMPARED_ANSWERS,
        metric=None if setting.is_classifier else "rougeL",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
        reference_cache_dir=str(cache_folder),
        **batches | setting.args | chosen.args,
    )
    tasks = ProtectedTask(setting.protected, eval=held_out, **task)
    trainer = chosen.trainer(
        model=(model := setting.model()),
        processing_class=getattr(model, "tokenizer", None),
        args=args,
        train_dataset=setting.target,
        eval_dataset=target_held_out,
        protected_datasets={"old": tasks},
        **({"peft_config": LoraConfig(**setting.lora)} if setting.lora else {}),
    )
    trainer.add_callback(clock := harness.Clock())
    trainer.train()
    return Result.of(trainer.check(), job.method, job.knob, clock.seconds, setting.is_classifier)


def run(sources: Sources, job: Job) -> Result:
    setting, work = load(job.setting, sources), sources.work
    owner = (job.method in READ_NO_PROTECTED_ROWS and setting.twin) or job.setting
    path = work / owner / f"{job.split}-{job.method}-{job.knob}-{job.seed}.json".replace(" ", "_")
    if not path.exists():
        torch.set_num_threads(1)
        with harness.quiet_run() as folder:
            result = train(job, setting, folder, work / "cache")
            path.parent.mkdir(exist_ok=True)
            shutil.copy(Path(folder) / "retention.json", path.with_suffix(".report.json"))
        path.write_text(json.dumps(asdict(result)), encoding="utf-8")
        print(job.setting, job.split, job.seed, result, flush=True)
    return Result(**json.loads(path.read_text(encoding="utf-8")))


def applies(method: str, name: str, setting: Setting) -> bool:
    if method in FOR_OWN_ANSWERS and setting.task.get("answers") != "model":
        return False
    if method == "OSF" and setting.is_classifier:
        return False  # It works on the linear layers under a head, which the small classifiers have one of, or none.
    if method == "everything together" and setting.task.get("answers") == "model":
        return False  # Those rows are prompts alone until a protected run has had them answered.
    if method in FOR_CLASSIFIERS and not setting.is_classifier:
        return False
    # Only this setting has so few tasks that `auto` settles and probes less, and it is there for that alone.
    return (method == "always probes") == (name == "four-skills")


def best_knobs(name: str, is_classifier: bool, rivals: list[str], run_all: RunAll) -> dict[str, float | None]:
    def sweep(knobs: dict[str, list[float]]) -> dict[str, float | None]:
        swept = list(run_all([Job(name, "validation", r, knob, SEEDS[0]) for r in rivals for knob in knobs[r]]))
        return {rival: best([one for one in swept if one.method == rival], is_classifier).knob for rival in rivals}

    knobs = {rival: list(RIVALS[rival][0]) for rival in rivals}
    for rival, knob in sweep(knobs).items():
        ends = zip((knobs[rival][0], knobs[rival][-1]), WIDER.get(rival, ()), strict=False)
        knobs[rival] += [further for end, further in ends if end == knob]
    return sweep(knobs)


def small_runs(name: str, is_classifier: bool, split: str, methods: list[str], run_all: RunAll) -> list[Result]:
    runs: list[tuple[str, float | None]] = [(method, None) for method in UNTUNED]
    knobs = best_knobs(name, is_classifier, [method for method in methods if method in RIVALS], run_all)
    for rival, knob in knobs.items():
        runs.append((rival, knob))
        # The closest rival also gets its next weight, which gives up some gain to forget less, as `auto` does.
        if rival.endswith("anchored replay") and knob is not None:
            runs += [(rival, weight) for weight in RIVALS[rival][0] if weight > knob][:1]
    runs += [(method, None) for method in methods if method in ABLATIONS | DEFAULTS]
    results = list(run_all([Job(name, split, *run, seed) for run in runs for seed in SEEDS]))
    if "replay" in knobs:
        auto, replay = (sum(one.seconds for one in results if one.method == method) for method in ("auto", "replay"))
        results += run_all([Job(name, split, EQUAL_TIME, knobs["replay"], seed, auto / replay) for seed in SEEDS])
    return results


def main() -> None:
    parser = harness.parser(__doc__, "data", "work")
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS), default=list(SETTINGS))
    methods = [*RIVALS, *ABLATIONS]
    parser.add_argument(
        "--methods", nargs="*", choices=[*methods, *DEFAULTS], default=methods, help="to run beside none and auto"
    )
    parser.add_argument("--validation", action="store_true", help="never read the test rows, as when tuning auto")
    parser.add_argument("--jobs", type=int, default=2, help="runs at a time, of one thread each")
    parser.add_argument("--model", help="in place of a setting's pretrained model; use a new WORK")
    parser.add_argument("--steps", type=int, help="in place of a setting's own; use a new WORK")
    options = parser.parse_args()
    sources = Sources(options.data, options.work, options.model, options.steps)
    split, results = "validation" if options.validation else "test", {}
    with harness.processes(options.jobs) as pool:

        def run_all(jobs: list[Job]) -> Iterator[Result]:
            # Not the built-in `map`, which would take a run's `StopIteration` for the end of the jobs.
            return pool.map(partial(run, sources), jobs) if options.jobs > 1 else (run(sources, job) for job in jobs)

        for name in options.settings:
            setting = load(name, sources)
            setting.model()  # Trains the old model once, before the runs that would each try to.
            methods = [method for method in options.methods if applies(method, name, setting)]
            results[name] = small_runs(name, setting.is_classifier, split, methods, run_all)
    harness.publish(options.work / "frontier", tables(results), partial(plot, results), dpi=100)


if __name__ == "__main__":
    main()
