"""From each criterion's finding to a task's verdict, a pool's and the run's."""

from collections import Counter, defaultdict
from dataclasses import replace

from ..report.results import VERDICTS, TaskResult
from ..tasks.roles import ALPHA, LEAST_ROWS_KEPT
from ..tasks.task import Task
from .criteria import CRITERIA
from .criteria.base import Evidence, Finding
from .criteria.flips import FlippedRows

#: The least strain of a task that shows a fall.
FALLEN = 1.01


def shared_alpha(tasks: list[Task], benchmarks: int = 0) -> float:
    """Return the chance of a false "forgot" that each task, pool and benchmark may spend."""
    return ALPHA / max(len(tasks) + len({task.pool for task in tasks} - {None}) + benchmarks, 1)


def _doubt_alpha(tasks: list[Evidence]) -> float:
    """A pool answers for its members, so it takes one share however many it has."""
    return ALPHA / max(len({one.task.pool or one.task.name for one in tasks}), 1)


def _findings(tasks: list[Evidence], alpha: float | None) -> list[Finding]:
    distinct = [one for one in tasks if not one.task.whole]  # A class's rows are among its whole's.
    held = frozenset(one.name for one in CRITERIA if len(distinct) > 1 and one.holds_together(distinct))
    doubt_alpha, sizes = _doubt_alpha(tasks), Counter(one.task.pool for one in tasks if one.task.pool)
    alpha = alpha or shared_alpha([evidence.task for evidence in tasks])
    return [
        _finding(replace(one, held_together=held, doubt_alpha=doubt_alpha / sizes.get(one.task.pool or "", 1)), alpha)
        for one in tasks
    ]


def judge_tasks(tasks: list[Evidence], alpha: float | None = None) -> tuple[list[TaskResult], list[TaskResult]]:
    """Return the results of the tasks, and those of their pools."""
    members = defaultdict(list)
    for evidence in tasks:
        if evidence.task.pool is not None:
            members[evidence.task.pool].append(evidence)
    alpha, doubt_alpha = alpha or shared_alpha([evidence.task for evidence in tasks]), _doubt_alpha(tasks)
    findings = _findings(tasks, alpha)
    by_task = {evidence.task.name: finding for evidence, finding in zip(tasks, findings, strict=True)}
    pools = []
    for name, group in members.items():
        # A pool's claim is about its mean already, so that mean needs a bound of its own.
        pool = replace(Evidence.pooled(name, group), doubt_alpha=doubt_alpha)
        pools.append(_judge_pool(pool, {one.task.name: by_task[one.task.name] for one in group}, alpha))
    return list(map(_result, tasks, findings)), pools


def strains(tasks: list[Evidence]) -> dict[str, float]:
    """Return, for each pool and each task in none, the most of any limit that it uses. Up to 1, it holds.

    One that shows a fall beyond chance, or has a member that does, is over 1 whatever its figures.
    """
    groups = defaultdict(list)
    for evidence, finding in zip(tasks, _findings(tasks, None), strict=True):
        groups[evidence.task.pool or evidence.task.name].append((evidence, finding))
    found = {}
    for name, members in groups.items():
        together = Evidence.pooled(name, [evidence for evidence, _ in members])
        findings = [finding for evidence, finding in members if evidence.rows > 1]  # One odd row says too little.
        findings += [_finding(together, ALPHA)] * (len(members) > 1)
        has_fallen = any(one.shows_fall or one.verdict == "forgot" for one in findings)
        found[name] = max(FALLEN * has_fallen, *(criterion.strain(together) for criterion in CRITERIA))
    return found


def run_verdict(results: list[TaskResult]) -> str:
    """Return the worst verdict. A pool answers for its members."""
    return max((result.verdict for result in results if result.pool is None), key=VERDICTS.index, default="kept")


def judge_task(evidence: Evidence, alpha: float = ALPHA) -> TaskResult:
    return _result(evidence, _finding(evidence, alpha))


def _finding(evidence: Evidence, alpha: float) -> Finding:
    findings = {one.name: one.judge(evidence.measured.get(one.name, []), evidence, alpha) for one in CRITERIA}
    finding = Finding.worst(findings.values())
    # Equal outputs settle every other doubt. They say nothing of the rows that were not seen, or not answered.
    is_unchanged = (evidence.identical_rows or 0) >= LEAST_ROWS_KEPT and findings[FlippedRows.name].verdict == "kept"
    if is_unchanged and finding.verdict == "unsure" and evidence.task.allow + evidence.task.tolerance >= 0:
        return Finding(figures=finding.figures | {"rows_needed": None})
    if evidence.task.pool and finding.verdict == "unsure" and not finding.shows_fall:
        return replace(finding, advice=[])  # The run goes by its pool's verdict, so it needs no more rows.
    return finding


def _result(evidence: Evidence, finding: Finding) -> TaskResult:
    task, figures = evidence.task, finding.figures | ({"rows_needed": None} if finding.verdict == "forgot" else {})
    figures |= {"verdict": finding.verdict, "reason": finding.reason, "advice": finding.advice, "rows": evidence.rows}
    return TaskResult.of(name=task.name, allow=task.allow, tolerance=task.tolerance, pool=task.pool, **figures)


def _judge_pool(evidence: Evidence, members: dict[str, Finding], alpha: float) -> TaskResult:
    finding = _finding(evidence, alpha)
    if lost := [name for name, member in members.items() if member.verdict == "forgot"]:
        finding = replace(finding, verdict="forgot", reason=f"members forgot: {', '.join(lost)}", advice=[])
    elif fallen := {name: member for name, member in members.items() if member.shows_fall}:
        advice = [one for member in fallen.values() for one in member.advice]
        doubt = Finding("unsure", f"members fell beyond chance: {', '.join(fallen)}", advice=advice)
        finding = Finding.worst([finding, doubt])
    return _result(evidence, finding)
