"""A task of lm-evaluation-harness. It makes the prompts and scores each row, and the model runs as for any other."""

import copy
import json
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ...config import DECODING, BenchmarkSettings
from ...data.examples import digest
from ...errors import InputError, suggest
from ...objectives.base import Objective
from ...objectives.rows import Row
from ...report.results import FlippedRow
from ..metrics import Prediction
from .answers import MAX_NEW_TOKENS
from .base import Benchmark, Question
from .likelihoods import context_limit, encode_pair, encode_text
from .runner import Runner

#: The harness's default, for drawing the worked examples of a prompt.
FEWSHOT_SEED = 1234
_QUESTION_COLUMNS = ("question", "question_stem", "problem", "goal", "prompt")
_GREEDY_SETTINGS = ("repetition_penalty", "no_repeat_ngram_size", "num_beams")


@dataclass
class _Document:
    """A row of a task, with the harness's requests to the model for it."""

    task: Any
    requests: list[Any]
    filter: str


class HarnessTask(Benchmark):
    """A prediction is a row's score, and what the model answered. A group's rows are judged as one set."""

    def __init__(self, name: str, settings: BenchmarkSettings, objective: Objective) -> None:
        super().__init__(name, settings)
        if objective.writer is None or objective.processor is None:
            raise InputError("lm_eval's tasks are for a model that writes, with its tokenizer. Give rows of your own.")
        self.tasks, self.documents = _load(settings), list[_Document]()
        self.metric_name = str(settings.metric or _default_metric(self.tasks[0]))
        self._metric, _, wanted_filter = self.metric_name.partition(",")
        self.greater_is_better = self.tasks[0].higher_is_better().get(self._metric) is not False
        for task in self.tasks:
            _check(task, self._metric)
            if task.get_config("num_fewshot") != 0:  # A task that sets 0 has no examples to draw from.
                task.set_config("num_fewshot", _first(settings.num_fewshot, task.get_config("num_fewshot"), 0))
            task.set_fewshot_seed(FEWSHOT_SEED)
            try:
                task.build_all_requests(limit=settings.max_rows)
            except Exception as error:  # The task's own templates and code.
                raise InputError(f"{task.task_name} cannot make its prompts ({error!r}). Correct it.") from error
            self.is_capped |= len(task.eval_docs) > (settings.max_rows or np.inf)
            self._add_rows(task, wanted_filter)
        self.is_written = any(map(_writes, self._requests()))
        self.can_be_served = all(_writes(one) and not one.args[1].get("do_sample") for one in self._requests())
        # On made-up answers, so that a task that cannot be scored shows before training.
        self._scored([["" if _writes(one) else (-1.0, False)] * one.repeats for one in self._requests()], trial=True)

    def _add_rows(self, task: Any, wanted_filter: str) -> None:
        filters = [one["name"] for one in task.get_config("filter_list") or ()] or ["none"]
        if wanted_filter not in ("", *filters):
            raise InputError(f'{task.task_name} has no filter "{wanted_filter}". {suggest(wanted_filter, filters)}')
        by_row = defaultdict(list)
        for request in task.instances:
            by_row[request.doc_id].append(request)
        for requests in by_row.values():
            row = requests[0].doc
            texts = (row[name] for name in _QUESTION_COLUMNS if isinstance(row.get(name), str))
            text = next(texts, None) or task.doc_to_text(row)
            self.documents.append(
                _Document(task, sorted(requests, key=lambda one: one.idx), wanted_filter or filters[0])
            )
            self.questions.append(Question(text if isinstance(text, str) else requests[0].args[0], digest(row)))

    def _requests(self) -> list[Any]:
        return [request for document in self.documents for request in document.requests]

    def key(self) -> object:
        return [super().key(), self.metric_name, self.settings.max_new_tokens, [one.args for one in self._requests()]]

    def predict(self, runner: Runner) -> list[Any]:
        requests, objective = self._requests(), runner.scorer.objective
        answers: list[list[Any]] = [[] for _ in requests]
        by_settings: dict[str | None, list[int]] = defaultdict(list)
        for number, request in enumerate(requests):
            key = json.dumps(request.args[1], sort_keys=True) if _writes(request) else None
            by_settings[key] += [number] * request.repeats
        for key, numbers in by_settings.items():
            if key is None:
                results: list[Any] = runner.likelihoods([encode_pair(objective, *requests[n].args) for n in numbers])
            else:
                results = self._write(runner, [requests[n].args[0] for n in numbers], json.loads(key))
            for number, result in zip(numbers, results, strict=True):
                answers[number].append(result if key else tuple(result))
        return self._scored(answers)

    def _write(self, runner: Runner, prompts: list[str], settings: dict[str, Any]) -> list[str]:
        from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

        objective = copy.copy(runner.scorer.objective)
        objective.max_length = limit = context_limit(runner.scorer)
        (scorer := copy.copy(runner.scorer)).objective = objective
        settings = dict(normalize_gen_kwargs(settings, MAX_NEW_TOKENS))
        most = self.settings.max_new_tokens or settings["max_gen_toks"]
        if (room := limit if objective.is_encoder_decoder else limit - most) <= 0:
            raise InputError(f"the model reads {limit} tokens, and answers take {most}. Lower its max_new_tokens.")
        encoded = (encode_text(objective.tokenizer, prompt)[-room:] for prompt in prompts)
        # The harness keeps those of a model's own settings that the task leaves open.
        own = scorer.model.generation_config
        decoding = {"repetition_penalty": own.repetition_penalty or 1.0, "num_beams": own.num_beams or 1}
        names = (*DECODING, "num_beams") if settings["do_sample"] else _GREEDY_SETTINGS
        decoding |= {name: settings[name] for name in names if name in settings}
        rows = [Row.from_mask(ids, [False] * len(ids)) for ids in encoded]
        answers = replace(runner, scorer=scorer).answers(rows, decoding | {"max_new_tokens": most})
        texts = objective.tokenizer.batch_decode(answers, skip_special_tokens=True)
        return [postprocess_generated_text(text, settings["until"], None) for text in texts]

    def _scored(self, answers: list[list[Any]], trial: bool = False) -> list[Any]:
        for request, own in zip(self._requests(), answers, strict=True):
            request.resps = own
        try:
            for task in self.tasks:
                task.apply_filters()
            return list(map(self._prediction, self.documents[:1] if trial else self.documents))
        except Exception as error:  # The task's own code.
            raise InputError(f"its {self._metric} cannot be computed ({error!r}). Choose another metric.") from error

    def _prediction(self, document: _Document) -> list[Any]:
        results = [request.filtered_resps[document.filter] for request in document.requests]
        score = float(document.task.process_results(document.requests[0].doc, results)[self._metric])
        shown = str(results[0]) if _writes(document.requests[0]) else "right" if score else "wrong"
        if document.task.OUTPUT_TYPE == "multiple_choice" and self._metric in ("acc", "acc_norm"):
            choices = document.task.doc_to_choice(document.requests[0].doc)
            lengths = [max(len(choice), 1) if self._metric == "acc_norm" else 1 for choice in choices]
            shown = str(choices[np.argmax(np.divide([value for value, _ in results[: len(choices)]], lengths))])
        return [score, shown]

    def row_scores(self, rows: list[Prediction]) -> tuple[np.ndarray, np.ndarray]:
        return np.array([row.old[0] for row in rows]), np.array([row.new[0] for row in rows])

    def flipped_row(self, index: int, old: Any, new: Any) -> FlippedRow:
        return super().flipped_row(index, old[1], new[1])


def _first(*values: Any) -> Any:
    return next(value for value in values if value is not None)


def _writes(request: Any) -> bool:
    return request.request_type == "generate_until"


def _load(settings: BenchmarkSettings) -> list[Any]:
    """Return the task, or all those of a group or a tag."""
    try:
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise InputError('lm-evaluation-harness is missing. Run: pip install "retention-trainer[lm_eval]"') from error
    name, folders = str(settings.harness_task), [settings.include_path] if settings.include_path else []
    is_file = name.endswith((".yaml", ".yml"))
    for path in [name] * is_file + folders:
        if not Path(path).exists():
            raise InputError(f"{path}: no such file or folder. Correct the path.")
    is_alone = is_file and not re.search(rb"(?m)^group\s*:", Path(name).read_bytes())
    folders += [str(Path(name).parent)] * (is_file and not is_alone)
    # Listing the tasks that come with the harness takes seconds, and a task of the user's own needs none of them.
    manager = TaskManager(include_path=folders, include_defaults=False)
    if not is_alone and name not in manager.all_subtasks:
        manager = TaskManager(include_path=folders)
    if not is_file and name not in manager.all_tasks:
        raise InputError(f'lm_eval has no task "{name}". {suggest(name, manager.all_tasks)}')
    try:
        tasks = list(manager.load([name])["tasks"].values())
    except Exception as error:  # The task's own code, or its download.
        raise InputError(
            f"{name} cannot be loaded ({error!r}). Correct the task, or make its data available."
        ) from error
    if not tasks:
        raise InputError(f"{name} has no tasks in it. Name another.")
    return tasks


def _means(task: Any) -> list[str]:
    from lm_eval.api.metrics import mean

    return [name for name, aggregate in task.aggregation().items() if aggregate is mean]


def _default_metric(task: Any) -> str:
    return next(iter([*_means(task), *task.aggregation()]), "acc")


def _check(task: Any, metric: str) -> None:
    name, means = task.task_name, _means(task)
    if getattr(task, "UNSAFE_CODE", False) or getattr(task, "MULTIMODAL", False):
        raise InputError(
            f"{name} runs code that the model writes, or has images or sound. Run it with lm_eval itself."
        )
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        raise InputError(f"{name} measures the perplexity of texts. Protect such texts as a task instead.")
    if metric not in means:
        cause = (
            f"'s {metric} is not a mean of its rows' scores" if metric in task.aggregation() else f' has no "{metric}"'
        )
        fix = f"Set metric to one of: {', '.join(means)}." if means else "Give its rows as a file, with a metric."
        raise InputError(f"{name}{cause}, so a change in it cannot be bounded. {fix}")
