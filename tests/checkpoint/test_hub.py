"""Hub ids and `push_to_hub`, against a stand-in for the hub on this machine."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from . import pushing

CARD = b"""---
configs:
- {config_name: other, data_files: [{split: train, path: a.csv}]}
- {config_name: main, data_files: [{split: train, path: a.csv}, {split: test, path: b.csv}]}
---
"""
DATASET = {
    "README.md": CARD,
    "a.csv": b"prompt,completion\nred,cat\n",
    "b.csv": b"prompt,completion\nred,007\nblue,1e5\ncat,NA\n",
}
# The libraries read the hub's address when they are imported, so this needs a process of its own.
PREAMBLE = """
import gc, sys

gc.set_threshold(100_000)  # As in `tests/__init__.py`.

def stay_on_this_machine(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        raise RuntimeError(f"{args[0]} is not the stand-in")

sys.addaudithook(stay_on_this_machine)
import huggingface_hub.constants  # Before `tests` puts it offline, which would shut out the stand-in too.
"""
PROGRAM = """
import datasets
from retention_trainer.cli import main
from retention_trainer.data.sources import Source

datasets.config.USE_PARQUET_EXPORT = False  # That service has an address of its own.
assert [row.messages[1]["content"] for row in Source("org/set:main@test", "rows").examples()] == ["007", "1e5", "NA"]
assert main(["train", sys.argv[1]]) == 0
assert main(["check", sys.argv[1], "--old", sys.argv[2], "--new", "org/tuned", "--report", sys.argv[3]]) == 4
"""


class Hub(BaseHTTPRequestHandler):
    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        headers |= {"Content-Length": len(body), "X-Repo-Commit": "0" * 40, "ETag": hashlib.sha1(body).hexdigest()}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        match = re.search(r"(org/\w+)(?:/(\w+)/[^/]+/?(.*))?", unquote(urlsplit(self.path).path))
        repo, action, name = match.groups() if match else (None, None, None)
        if (files := self.server.repos.get(repo)) is None or (name and name not in files):
            return self.reply({}, 404, **{"X-Error-Code": "EntryNotFound" if files else "RepoNotFound"})
        if action == "resolve":
            return self.reply(files[name])
        siblings = [{"rfilename": path} for path in files]
        self.reply(
            self.listing(files, files) if action == "tree" else {"id": repo, "sha": "0" * 40, "siblings": siblings}
        )

    do_HEAD = do_GET

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        is_new = self.path.endswith("/repos/create")
        repo = "org/" + (json.loads(body)["name"] if is_new else self.path.partition("org/")[2].partition("/")[0])
        url = f"http://{self.headers['Host']}/{repo}"
        if "/paths-info/" in self.path:
            return self.reply(self.listing(DATASET, [name for name in DATASET if name.encode() in body]))
        if "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"]} | how for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            if repo.endswith("_retried") and not self.server.mended.exists():
                return self.reply({"error": "the quota is used up"}, 403)
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            commit = {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.server.commits[repo].append(commit)
            self.server.repos.setdefault(repo, {}).update(commit)
        self.reply({"url": url, "commitUrl": f"{url}/commit/0", "commitOid": "0" * 40})

    @staticmethod
    def listing(files, names):
        return [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in names]


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos, server.commits = {"org/set": DATASET, "org/tuned": {}}, defaultdict(list)
        server.mended = tmp_path / "mended"  # While this file is missing, some pushes fail.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def run_against(hub, program, folder, *arguments):
    environment = {
        name: value
        for name, value in os.environ.items()
        if not re.match(r"(?i)HF_|HUGGING|TRANSFORMERS_|.*_proxy", name)
    }
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(folder / "home")}
    environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [sys.executable, "-c", PREAMBLE + program, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.slow
def test_rows_come_from_the_hub_as_typed_and_the_adapter_goes_to_it(hub, make_recipe, old_model, tmp_path):
    recipe = make_recipe(
        train="org/set:main@test",
        protect={"last": {"path": "last.jsonl", "max_rows": 10}},
        lora={"r": 2, "target_modules": ["q_proj"]},
        push_to_hub=True,
        hub_model_id="org/tuned",
        save_strategy="no",
    )
    run_against(hub, PROGRAM, tmp_path, recipe, old_model, tmp_path / "pushed.json")

    pushed = hub.repos["org/tuned"]
    assert pushed["adapter_model.safetensors"] == (tmp_path / "run" / "adapter_model.safetensors").read_bytes()
    assert {"README.md", "adapter_config.json", "tokenizer.json"} <= pushed.keys()
    ours, theirs = (json.loads((tmp_path / name).read_text()) for name in ("run/retention.json", "pushed.json"))
    assert theirs["tasks"][0]["after"] == pytest.approx(ours["tasks"][0]["after"])


@pytest.mark.slow
def test_no_route_pushes_a_row_or_a_token_or_weights_with_no_word_of_their_verdict(
    hub, old_model, tuned_model, old_classifier, old_of_kind, tmp_path
):
    program = f"from {pushing.__name__} import push_by_every_route\npush_by_every_route(*sys.argv[1:])"
    models = old_model, tuned_model(True), old_classifier("vit"), old_of_kind("embedder")
    result = run_against(hub, program, tmp_path, tmp_path, *models)
    assert result.stderr.count("To try again, add --resume_from_checkpoint") == 2
    assert hub.commits.keys() == {f"org/{route}" for route in pushing.ROUTES}
    assert pushing.TOKEN not in result.stdout + result.stderr
    for route in ("train", "resumed", "python", "repair"):  # What must not leave was there to be sent.
        assert pushing.MARKER in (tmp_path / route / "retention.json").read_text()
    assert b"iVBORw0KGgo" in (tmp_path / "images" / "retention.html").read_bytes()

    # A row as text, as a PNG in base64 or in bytes, and as tokens in an Arrow file.
    private = [pushing.MARKER.encode(), b"iVBORw0KGgo", b"\x89PNG", b"ARROW1", pushing.TOKEN.encode()]
    for repo, commits in hub.commits.items():
        for commit in commits:
            assert not [(repo, name, sign) for name, content in commit.items() for sign in private if sign in content]
            assert not [name for name in commit if re.search("retention|protected|cache", name)]
        cards = [commit["README.md"].decode() for commit in commits if "training_args.bin" in commit]
        assert "**Verdict: " in cards[-1] and "Not judged" not in cards[-1]
        is_pushed_early = repo in ("org/checkpoints", "org/mixin", "org/sentences")
        assert all(("Not judged yet" if is_pushed_early else "**Verdict: ") in card for card in cards[:-1])
        assert len(cards) > 1 or not is_pushed_early
    assert "**Verdict: forgot" in hub.repos["org/train"]["README.md"].decode()
    assert "checkpoint-2/optimizer.pt" in hub.repos["org/checkpoints"]
    for route in ("stages", "stages_retried", "train_retried", "sentences"):
        assert hub.repos[f"org/{route}"]["model.safetensors"] == (tmp_path / route / "model.safetensors").read_bytes()
    assert any(name.endswith("_LayerNorm/model.safetensors") for name in hub.repos["org/sentences"])
