"""What the scoreboard keeps of a run."""

from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from retention_trainer import Report
from retention_trainer.report.results import to_json
from scripts import harness


def figures(report: Report, seconds: list[float], steps: list[int]) -> dict[str, Any]:
    """Return the figures on held-out rows. The old tasks' are over their pools, and the tasks that are in none."""
    target, groups = report.target, report.pooled + [task for task in report.tasks if task.pool is None]
    # A tagger's pool has each row twice: in the whole task, and under its class.
    groups = [task for task in report.tasks if task.name.endswith("/all")] or groups
    flips, metrics = [one.flips for one in groups if one.flips], [one.metric for one in groups if one.metric]
    whole = [one.cut_answers for one in groups if one.cut_answers]
    metric = target.metric
    name, before, after = (
        (metric.name, metric.before, metric.after) if metric else ("loss", target.before, target.after)
    )
    return {
        "verdict": report.verdict,
        "reason": next((task.reason for task in report.pooled + report.tasks if task.verdict == report.verdict), None),
        "target_metric": name,
        "target_before": before,
        "target": after,
        "target_loss": target.after,
        "rows": sum(one.rows for one in flips),
        "flips": sum(one.flipped for one in flips),
        "sure_flips": sum(one.sure or 0 for one in flips),
        "whole_answers": sum(one.compared for one in whole),
        "whole_flips": sum(one.flipped for one in whole),
        "old_metric": metrics[0].name if metrics else None,
        "old_before": fmean(one.before for one in metrics) if metrics else None,
        "old": fmean(one.after for one in metrics) if metrics else None,
        "kl": max((one.kl for one in groups if one.kl is not None), default=None),
        "taken": sum(one.among_all_classes.taken for one in report.tasks if one.among_all_classes),
        "tried": to_json(report.finish),
        "seconds": round(sum(seconds), 1),
        "steps": sum(steps),
    }


@torch.no_grad()
def text_loss(model: str, path: Path) -> float:
    """Return a base model's mean loss on the rows of `path`, by the stock loaders."""
    tokenizer, loaded = AutoTokenizer.from_pretrained(model), AutoModelForCausalLM.from_pretrained(model)
    encoded = (tokenizer(row["text"], return_tensors="pt").input_ids for row in harness.read_rows(path))
    return fmean(loaded(ids, labels=ids).loss.item() for ids in encoded)
