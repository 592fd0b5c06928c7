"""Made-up reports, of each shape that the terminal, the page and the model card must show."""

import base64
import io

import numpy as np
from PIL import Image

from retention_trainer.evaluation.report import Report
from retention_trainer.report.results import (
    AnswerPair,
    Answers,
    CheckResult,
    ClassResult,
    CutAnswers,
    DataRecord,
    FlippedRow,
    Flips,
    KlBounds,
    MetricResult,
    ModelRecord,
    Provenance,
    StageTable,
    TargetResult,
    TaskResult,
    WorstRow,
)

HOSTILE = [
    "<script>top.ran = true</script>",
    '"><img src=x onerror="top.ran = true">',
    "' onload='top.ran = true",
    "</title></svg></table><h1>x",
    "a | b \\| c",
    "=SUM(A1:A9)",
    "**bold** _it_ `code` [link](x) ![image](x) ~~gone~~ &amp; $x$ \\1",
    "<!-- retention-trainer: end -->",
    "{{ 7 * 7 }} [red]:smile:",
]
_FLIP_TEXTS = ("input", "before", "old", "new", "after")
STEPS = list(range(5, 305, 5))
ADVICE = "Its multiplier stayed at its cap. Lower learning_rate, or give the task more rows."


def task(name, change=0.0, **fields):
    verdict = "forgot" if change - 0.02 > 0.05 else "kept" if change + 0.02 <= 0.05 else "unsure"
    reasons = {"forgot": "its loss changed by more than +0.05", "unsure": "about 400 held-out rows would settle it"}
    figures = {"before": 1.0, "after": 1 + change, "change": change, "lower": change - 0.02, "upper": change + 0.02}
    defaults = {"verdict": verdict, "reason": reasons.get(verdict), "allow": 0.0, "tolerance": 0.05, "rows": 120}
    return TaskResult(name=name, **defaults | figures | fields)


def report(tasks, verdict="forgot", **fields):
    target = TargetResult(2.5, 0.75, 500, True, MetricResult("accuracy", 0.125, 0.875, 200))
    return Report(verdict, target, tasks, **fields)


def picture(rng):
    image = Image.fromarray(rng.integers(256, size=(3, 3, 3), dtype=np.uint8)).resize((48, 48))
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def history(rng, change, weight):
    time = np.linspace(0, 1, len(STEPS))
    estimates = change * time + 0.5 * time * np.exp(-8 * time) + rng.normal(0, 0.003, len(STEPS))
    multipliers = weight * (0.5 + time + 4 * estimates)
    return {"estimates": estimates.tolist(), "multipliers": multipliers.tolist(), "mean_multiplier": weight}


def language():
    rng = np.random.default_rng(0)
    prompt, old = "Answer in a few words.\nWhen did the war end?", "It came to an end in the autumn of 1918."
    pairs = [AnswerPair(prompt, old, "When did the war end?", "echo"), AnswerPair(prompt, old, old, None)]
    flips = [
        FlippedRow(input=prompt, before=old[:-6], old=" 1918", new=" 1945", after=".<|im_end|>", probability=0.97),
        FlippedRow(input="Count to three.", before="one\ntwo\nthree", old="<|im_end|>", new="\n"),
    ]
    tasks = [
        task(
            name,
            change,
            kl=0.031,
            flips=Flips(rows=120, flipped=flipped, sure=flipped, examples=flips[:flipped]),
            distance=KlBounds(0.02, 0.04, 0.1),
            checks=[CheckResult("stops", 50, 50, 49, None)],
            answers=Answers(50, 1, 0, pairs),
            metric=MetricResult("exact_match", 0.8, 0.8 - change, 50),
            worst_rows=[WorstRow(input=prompt, expected="In 1918.", old=old, new="1945", before=0.4, after=2.1)],
            advice=[ADVICE] if change > 0.1 else [],
            **history(rng, change, weight),
        )
        for name, change, weight, flipped in [
            ("chat", -0.03, 0.4, 0),
            ("maths", 0.12, 0.9, 40),
            ("trivia", 0.04, 0.2, 4),
            ("code", 0, 0.1, 1),
        ]
    ]
    tasks[0].cut_answers = CutAnswers(cut=90, covered=0.4, compared=8, ended=8, flipped=1)
    return report(tasks, steps=STEPS, warnings=["trivia has only 120 held-out rows."])


def classes(count):
    """`class 7` is the worst, and `class 3` the next."""
    rng = np.random.default_rng(0)
    image, tasks = picture(rng), []
    for index in range(count):
        name, change = f"class {index}", {7: 0.3, 3: 0.2}.get(index, rng.normal(0, 0.02))
        row = {"image": image, "expected": name, "old": name, "new": "class 0", "before": 0.2, "after": 1.9}
        rows = [WorstRow(input=f"images/{index}/{i}.png", **row) for i in range(4)]
        fields = history(rng, change, (1 + 10 * abs(change)) / count)
        metric = MetricResult("accuracy", 0.9, 0.9 - change, 120)
        lost = max(round(120 * change), 0)
        flips = [FlippedRow(input=rows[0].input, image=image, old=name, new="class 0", probability=0.9)] * bool(lost)
        fields["flips"] = Flips(rows=120, flipped=lost, lost=lost, won=0, examples=flips)
        tasks.append(task(name, change, kl=0.01, pool="pets", metric=metric, worst_rows=rows, **fields))
    pool = task("pets", 0.01, verdict="forgot", reason="members forgot: class 3, class 7", rows=120 * count)
    return report(tasks, pooled=[pool], steps=STEPS)


def benchmark(name, verdict, lost, won, metric="accuracy"):
    change = (won - lost) / 200
    row = FlippedRow(input="Which of these is a gas at room temperature?", old="oxygen", new="table salt")
    return TaskResult(
        name=name,
        verdict=verdict,
        reason=None if verdict == "kept" else f"its {metric} fell from 0.540 to {0.54 + change:.3f}",
        metric=MetricResult(metric, 0.54, 0.54 + change, 200, None, change - 0.04, change + 0.04),
        flips=Flips(rows=200, flipped=lost, lost=lost, won=won, examples=[row]),
        is_benchmark=True,
        **{"allow": 0.0, "tolerance": 0.0, "rows": 200},
    )


def benchmarked():
    tasks = [task("chat"), benchmark("science", "kept", 6, 4), benchmark("hard_science", "forgot", 30, 2)]
    return report(tasks, differences=["chat template: changed", "generation config: top_k from 1 to 50"])


def staged():
    stages = StageTable(
        stages=["sql", "bash", "regex"],
        tasks=["chat", "sql", "bash", "regex"],
        losses=[[1.0, 0.5, None, None], [1.01, 0.52, 0.7, None], [1.02, 0.56, 0.72, 0.9]],
        metrics=[[None, 0.8, None, None], [None, 0.79, 0.6, None], [None, 0.75, 0.59, 0.4]],
        forgetting={"loss": 0.04, "metric": 0.03},
        backward_transfer={"loss": -0.04, "metric": -0.03},
    )
    judged = MetricResult("exact_match", 0.79, 0.75, 120, tolerance=0.1, lower=-0.07, upper=-0.01)
    tasks = [
        task("chat", 0.01),
        task("sql", 0.04, verdict="kept", reason=None, tolerance=0.1, metric=judged),
        task("bash", 0.02, metric=MetricResult("rouge", 0.6, 0.59, 120)),
    ]
    return report(tasks, "kept", stages=stages)


def hostile():
    """Every field of text holds each of `HOSTILE`."""
    rng, tasks = np.random.default_rng(0), []
    for text in HOSTILE:
        row = {"input": text, "expected": text, "old": text, "new": text, "before": 0.0, "after": 1.0}
        fields = {
            "answers": Answers(1, 0, 0, [AnswerPair(text, text, text + "!", None)]),
            "flips": Flips(rows=1, flipped=1, examples=[FlippedRow(**dict.fromkeys(_FLIP_TEXTS, text))]),
            "checks": [CheckResult(text, 1, 1, 1, None)],
            "worst_rows": [WorstRow(**row), WorstRow(image=picture(rng), **row)],
            "metric": MetricResult(text, 0.5, 0.5, 1, 0.1, -0.1, 0.1),
        }
        tasks.append(task(text, 0.1, reason=text, advice=[text], **fields, **history(rng, 0.1, 0.5)))
    cells = [[1.0] * len(HOSTILE)] * len(HOSTILE)
    result = report(tasks, warnings=HOSTILE, steps=STEPS, stages=StageTable(HOSTILE, HOSTILE, cells, cells, {}, {}))
    result.target.classes = [ClassResult(text, 5, text, 0.0, 0.5) for text in HOSTILE]
    result.provenance = Provenance(
        old=ModelRecord(HOSTILE[0]),
        new=ModelRecord(HOSTILE[-1], base=ModelRecord(HOSTILE[0])),
        data=[DataRecord(text, [text], False, {"replay": 1}, "0" * 64) for text in HOSTILE],
        settings=dict(zip(HOSTILE, HOSTILE, strict=True)),
        versions={},
        date="2026-01-02T03:04:05+00:00",
    )
    result.target.metric.name, result.differences = HOSTILE[0], HOSTILE
    return result


def unmeasured():
    """Every figure that may be missing is."""
    stages = StageTable(["one"], ["lost"], [[None]], [[None]], {"loss": None}, {"loss": None})
    tasks = [TaskResult(name="lost", allow=0.0, tolerance=0.0, rows=0)]
    return Report("unsure", TargetResult(None, None, 0, False), tasks, stages=stages)
