"""Hub ids and `push_to_hub`, against a stand-in for the hub on this machine."""

import base64
import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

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
PROGRAM = """
import gc, sys

gc.set_threshold(100_000)  # As in `tests/__init__.py`.

def stay_on_this_machine(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        raise RuntimeError(f"{args[0]} is not the stand-in")

sys.addaudithook(stay_on_this_machine)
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
        body, url = self.rfile.read(int(self.headers["Content-Length"])), f"http://{self.headers['Host']}/org/tuned"
        if "/paths-info/" in self.path:
            return self.reply(self.listing(DATASET, [name for name in DATASET if name.encode() in body]))
        if "/preupload/" in self.path:
            how = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply({"files": [{"path": file["path"]} | how for file in json.loads(body)["files"]]})
        if "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.repos["org/tuned"] |= {file["path"]: base64.b64decode(file["content"]) for file in files}
        self.reply({"url": url, "commitUrl": f"{url}/commit/0", "commitOid": "0" * 40})

    @staticmethod
    def listing(files, names):
        return [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in names]


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repos = {"org/set": DATASET, "org/tuned": {}}
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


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
    environment = {
        name: value
        for name, value in os.environ.items()
        if not re.match(r"(?i)HF_|HUGGING|TRANSFORMERS_|.*_proxy", name)
    }
    environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
    command = [sys.executable, "-c", PROGRAM, recipe, old_model, tmp_path / "pushed.json"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    pushed = hub.repos["org/tuned"]
    assert pushed["adapter_model.safetensors"] == (tmp_path / "run" / "adapter_model.safetensors").read_bytes()
    assert {"README.md", "adapter_config.json", "tokenizer.json"} <= pushed.keys()
    ours, theirs = (json.loads((tmp_path / name).read_text()) for name in ("run/retention.json", "pushed.json"))
    assert theirs["tasks"][0]["after"] == pytest.approx(ours["tasks"][0]["after"])
