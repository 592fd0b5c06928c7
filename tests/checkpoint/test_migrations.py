"""The constraints' state of earlier releases, in today's layout."""

import pytest
from datasets import Dataset

from retention_trainer.checkpoint.resuming import target_digest
from retention_trainer.migrations import as_once_hashed, migrate_constraints, with_todays_hashes
from retention_trainer.run_warnings import RunWarnings

HISTORY = {"steps": [0], "estimates": [[0.1, 0.2]], "multipliers": [[0.5, 0.75]]}
SECOND = {
    "method": {"estimates": [0.1, 0.2], "rho": [0.5, 0.75]},
    "probes_made": 3,
    "probes_read": [4, 5],
    "repairs_read": [6, 7],
    "next_probes": [{"task": 1, "row": 2, "previous": 0.3}],
    "history": HISTORY,
}
MIGRATED = SECOND | {"version": 3, "method": SECOND["method"] | {"shares": [[0, 0], [0, 0]]}}


def test_the_last_release_loses_only_its_rules():
    stored = SECOND | {"answer_rules": {"probes_distance": True, "whole_answer_tokens": 512}}
    assert migrate_constraints(stored) == migrate_constraints(SECOND | {"version": 2}) == MIGRATED
    assert "answer_rules" in stored


def test_the_first_release_loses_its_early_readings_and_its_constraints_on_control_tokens():
    stored = {
        "method": {"estimates": [0.1, 0.2, 0.9], "rho": [0.5, 0.5, 0.25]},
        "probes_made": 3,
        "probes_read": [4, 5, 9],
        "repairs_read": [6, 7, 9],
        "next_probes": [{"task": 2, "row": 0, "previous": 0.0}, {"task": 1, "row": 2, "previous": 0.0}],
        "history": HISTORY | {"estimates": [[0.1, 0.2, 0.9]], "multipliers": [[0.5, 0.75, 0.9]]},
        "deciding": [1],
    }
    unread = [{"task": 1, "row": 2, "previous": None}]
    assert migrate_constraints(stored) == MIGRATED | {"next_probes": unread}


@pytest.mark.parametrize(("ids", "warns"), [([1, 2], False), ([1, 3], True)])
def test_a_target_that_is_hashed_in_another_way_is_named_only_if_its_tokens_differ(ids, warns):
    stored = {"the target's rows": target_digest(Dataset.from_list([{"input_ids": [1, 2]}]))}
    today, warnings = {"the target's rows": [1, 7]}, RunWarnings(False)
    hashes = map(target_digest, as_once_hashed(Dataset.from_list([{"input_ids": ids, "payload": b""}])))
    assert with_todays_hashes(stored, today, hashes, warnings) == today and bool(warnings.messages) == warns
