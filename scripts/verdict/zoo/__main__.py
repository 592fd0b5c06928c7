"""Measure how often `check`, at its defaults, errs on broken and harmless changes to tiny models.

Models, truths and verdicts are made once and kept in WORK. After editing a change, delete its folder there.
"""

import gc
import resource
import statistics
import sys
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any

import torch
import transformers as hf

from scripts import harness

from .changes import CHANGES, WALKED
from .study import Study
from .truth import KINDS, Truth
from .verdicts import VERDICTS
from .walk import FileEdit, sample

Result = dict[str, Any]
#: Without its sizes, a config describes a model of billions of weights. That must fail, and not fill the machine.
MEMORY_LIMIT = 4 * 2**30


def chosen(study: Study, options: Namespace, sizes: Counter[str]) -> Iterator[tuple[str, FileEdit | None]]:
    """Yield the changes that the options ask for. `sizes` gets the number of edits of each folder that is walked."""
    model = study.subject.name

    def is_wanted(name: str) -> bool:
        return any(fnmatchcase(f"{model}/{name}", pattern) for pattern in options.only)

    yield from ((name, None) for name in filter(is_wanted, study.changes))
    # Walking needs a taught model, so a pattern's first part alone says whether it may match.
    patterns = [pattern.partition("/") for pattern in options.only]
    if not any(fnmatchcase(model, first) and (not rest or "/" in rest or "*" in rest) for first, _, rest in patterns):
        return
    for source, share in WALKED.items():
        edits = study.file_edits(source)
        sizes[f"{model}/{source}"] = len(edits)
        drawn = sample(edits, round(options.edits * share), study.subject.random(f"edits of {source}"))
        named = [name for name in edits if f"{model}/{name}" in options.only]
        yield from ((name, edits[name]) for name in dict.fromkeys([*filter(is_wanted, drawn), *named]))


def is_error(result: Result) -> bool:
    verdict = result["verdict"]
    return verdict == "crashed" or result["kind"] == ("broken" if verdict == "kept" else "harmless")


def cells(result: Result) -> list[str]:
    shown = [result["name"], result["kind"], result["measured"], result["verdict"], result["said"][:120]]
    return [cell.replace("|", "\\|") for cell in shown]


def counts(results: list[Result], heading: str, part_of: Callable[[Result], str]) -> str:
    rows = []
    for part in dict.fromkeys(map(part_of, results)):
        for kind in KINDS:
            if own := Counter(one["verdict"] for one in results if (part_of(one), one["kind"]) == (part, kind)):
                rows.append([f"{part}, {kind}", own.total(), *(own[verdict] for verdict in VERDICTS)])
    return harness.table([f"{heading} and truth", "Changes", *map(str.capitalize, VERDICTS)], rows)


def main() -> None:
    parser = harness.parser(__doc__, "work")
    parser.add_argument("--seed", type=int, default=0, help="gives the models, the rows and the sample of edits")
    parser.add_argument(
        "--only",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="such as 'chat/*', '*/bf16' or '*/copy/config.json:*'. An edit's whole name runs it, sampled or not",
    )
    parser.add_argument("--edits", type=int, default=6, help="how many edits of its files each model gets")
    parser.add_argument("--rejudge", action="store_true", help="make the verdicts anew, and keep models and truths")
    options = parser.parse_args()
    work, results, sizes, taught = options.work / f"seed-{options.seed}", [], Counter[str](), {}
    for kind, changes in CHANGES.items():
        study = Study(kind(options.seed), changes, work / kind.name)
        for name, edit in chosen(study, options, sizes):
            truth, verdict = study.truth(name, edit), study.verdict(name, options.rejudge)
            result: Result = (
                {"name": f"{kind.name}/{name}", "model": kind.name, "is_walked": bool(edit)} | truth | verdict
            )
            result["measured"] = str(Truth(**{key: truth[key] for key in truth.keys() - {"seconds"}}))
            result |= {"seconds": truth["seconds"] + verdict["seconds"], "folder": str(study.folder(name))}
            results.append(result)
            taught[kind.name] = study.before()
            print(*cells(result), sep=" | ", file=sys.stderr)
    if not results:
        parser.error("--only matches no change. Give a pattern for MODEL/CHANGE, as changes.py names them.")
    harness.write_rows(work / "results.jsonl", results)
    minutes = sum(one["seconds"] for one in [*taught.values(), *results]) / 60
    shares = (f"{name} {statistics.mean(own['marks']):.0%}" for name, own in taught.items())
    print(
        f"The old models' right answers: {', '.join(shares)}.",
        "Broken but kept, harmless but not kept, or crashed:",
        harness.table(["Change", "Truth", "On fresh rows", "Verdict", "Said"], map(cells, filter(is_error, results))),
        counts(results, "Model", lambda one: one["model"]),
        counts(results, "Change", lambda one: "edits of files" if one["is_walked"] else "named changes"),
        counts(results, "All", lambda one: "all"),
        f"{sum(one['is_walked'] for one in results)} of {sizes.total():,} edits of files were run. "
        f"These results took {minutes:.1f} minutes of processor time.",
        sep="\n\n",
    )


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    gc.freeze()  # Each check collects garbage, and would trace all the libraries' objects again.
    torch.set_num_threads(1)
    hf.logging.disable_progress_bar()
    hf.logging.set_verbosity_error()
    main()
