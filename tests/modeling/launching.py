"""Starting `launched.py` in two processes, under one of the repository's Accelerate configs."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
from multiprocessing.connection import wait
from pathlib import Path

import torch
from accelerate.commands.launch import launch_command, launch_command_parser
from accelerate.state import AcceleratorState, GradientState

from . import launched

ROOT = Path(__file__).parents[2]
TIMEOUT = 400
FORK = multiprocessing.get_context("fork")
WRITE_ENVIRONMENT = "import json, os, sys; json.dump(dict(os.environ), open(sys.argv[1] + os.environ['RANK'], 'w'))"


def launch(engine, device, commands, folder):
    (path := folder / "commands.json").write_text(json.dumps(commands))
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    config = str(ROOT / "recipes" / "accelerate" / f"{engine}.yaml")
    options = ["--config_file", config, "--num_processes", "2", "--main_process_port", port]
    if engine != "ddp" and not torch.accelerator.is_available():
        return in_forks(options, path)
    command = [sys.executable, "-m", "accelerate.commands.launch", *options, "--module", launched.__name__, path]
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, env=os.environ | hidden, cwd=ROOT)


def in_forks(options, path):
    """Run in forks of this process, with the environments that `accelerate launch` gives. That saves the imports."""
    script = ["--no_python", sys.executable, "-c", WRITE_ENVIRONMENT, str(path.with_name("environment-"))]
    (
        launcher := FORK.Process(target=launch_command, args=[launch_command_parser().parse_args(options + script)])
    ).start()
    launcher.join(TIMEOUT)
    ranks = [FORK.Process(target=as_rank, args=(rank, path)) for rank in range(2)]
    for process in ranks:
        process.start()
    wait([process.sentinel for process in ranks], TIMEOUT)
    ranks[1].join(10)
    for process in ranks:
        process.kill()
        process.join()
    printed = ["".join(path.with_name(f"{name}-{rank}").read_text() for rank in range(2)) for name in ("out", "err")]
    return subprocess.CompletedProcess(options, ranks[1].exitcode, *printed)


def as_rank(rank, path):
    os.environ.update(json.loads(path.with_name(f"environment-{rank}").read_text()))
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "False"  # The launcher has ended, so the first process is the server.
    sys.stdout, sys.stderr = (path.with_name(f"{name}-{rank}").open("w", buffering=1) for name in ("out", "err"))
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    launched.start(path)
