"""Tokenised rows wait in a compact form until they are encoded."""

import json
import tracemalloc

from retention_trainer.data.sources import Source
from retention_trainer.data.token_columns import TokenColumns

from .. import tiny


def test_every_column_comes_back_as_it_came():
    row = {"ids": [7, -100], "mask": [True, False], "large": [2**40], "mixed": [1, 1.5], "empty": [], "task": "a"}
    assert json.dumps(dict(TokenColumns(row))) == json.dumps(row)


def test_a_token_takes_about_four_bytes(tmp_path):
    path = tiny.write_jsonl(tmp_path / "rows.jsonl", [{"input_ids": list(range(1000, 3000))}] * 50)
    tracemalloc.start()
    examples = list(Source(path, "rows").examples())
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(examples) == 50 and held < 8 * 50 * 2000
