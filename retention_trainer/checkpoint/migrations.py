"""Bringing what earlier releases stored up to date. No other module knows their formats."""

from typing import Any

#: The layout of a checkpoint's `constraints`. The first two releases recorded none.
CONSTRAINTS_VERSION = 2


def migrate_constraints(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's `constraints` in today's layout, with its estimates, penalties and counters kept."""
    if "version" in state:
        return state
    state = state | {"version": CONSTRAINTS_VERSION}
    if state.pop("answer_rules", None) is None:
        # The first release. Its early readings may be placeholders, or changes in loss where probes now read the KL.
        state["next_probes"] = [probe | {"previous": None} for probe in state["next_probes"]]
    if owners := state.pop("deciding", None):
        # It also had constraints on control tokens, after the tasks' own. `owners` has the task of each. A task's
        # worst token now holds what such a constraint did, so the task takes over its penalty.
        tasks, history = len(state["repairs_read"]) - len(owners), state["history"]
        estimates, rho = (state["method"][name] for name in ("estimates", "rho"))
        inherited = dict(zip(owners, rho[tasks:], strict=True))
        state |= {
            "method": {"estimates": estimates[:tasks], "rho": [rho[k] + inherited.get(k, 0) for k in range(tasks)]},
            "history": history | {key: [row[:tasks] for row in history[key]] for key in ("estimates", "multipliers")},
            "next_probes": [probe for probe in state["next_probes"] if probe["task"] < tasks],
            **{name: state[name][:tasks] for name in ("probes_read", "repairs_read")},
        }
    return state
