import shutil

import pytest

from retention_trainer import check

from .. import tiny
from .servers import TEMPLATE, FakeServer


@pytest.fixture(scope="session")
def chat_model(old_model, tmp_path_factory):
    folder = shutil.copytree(old_model, tmp_path_factory.mktemp("served") / "chat")
    tiny.make_tokenizer(TEMPLATE).save_pretrained(folder)
    return str(folder)


@pytest.fixture
def serve():
    """`serve(respond)` starts a `FakeServer` for the length of the test."""
    started = []
    yield lambda *arguments: started.append(FakeServer(*arguments)) or started[-1]
    for server in started:
        server.shutdown()
        server.server_close()


@pytest.fixture
def check_server(chat_model, make_config):
    """Judge a URL on `rows`, or on that many prompts of an old skill. Keyword arguments are settings."""

    def run(url, rows=12, old=chat_model, benchmarks=None, **settings):
        rows = [{"prompt": row["prompt"]} for row in tiny.unseen_rows("last", rows)] if isinstance(rows, int) else rows
        return check(old, url, protected_datasets={"old": rows}, benchmarks=benchmarks, args=make_config(**settings))

    return run
