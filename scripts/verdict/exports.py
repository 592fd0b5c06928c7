"""Judge a SmolLM2 adapter's merge at 16, 8 and 4 bits: as GGUF files, on llama-server, and by llama.cpp's own KL.

llama.cpp's programs have to be on PATH, and run on one thread. Further flags go to every check.
"""

import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from pathlib import Path

from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from retention_trainer import Report
from retention_trainer.cli.recipes.load import recipe_of
from retention_trainer.cli.recipes.tree import read_tree
from retention_trainer.comparison import checking_run
from retention_trainer.report.exports import cells
from scripts import harness
from scripts.verdict.gguf_file import write_gguf
from scripts.verdict.smollm2 import TOPICS

PROMPTS_A_TOPIC = 16
#: conda-forge's build is fast only on batches of 32 tokens or more, which go to MKL.
AT_ONCE = 64
#: The tokens that llama-perplexity reads at a time.
WINDOW = 256
QUANTISED = ("Q8_0", "Q4_0")
WRONG_TEMPLATE = ["--no-jinja", "--chat-template", "llama2"]


def llama(program: str, *arguments: object) -> str:
    command = [f"llama-{program}", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def write_files(old: str, adapter: Path, work: Path) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(old, dtype="float32"), AutoTokenizer.from_pretrained(old)
    write_gguf(model, tokenizer, work / "old.gguf", pre_tokenizer="smollm")
    merged = PeftModel.from_pretrained(model, adapter).merge_and_unload()
    write_gguf(merged, tokenizer, work / "F16.gguf", pre_tokenizer="smollm")
    for kind in QUANTISED:
        llama("quantize", work / "F16.gguf", work / f"{kind}.gguf", kind, 1)


@contextmanager
def serving(file: Path, *flags: str) -> Iterator[str]:
    """Run llama-server for the length of a block, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", str(file), "--host", "127.0.0.1", "--port", str(port), "-t", "1"]
    command += ["--parallel", str(AT_ONCE), "--ctx-size", str(160 * AT_ONCE), "--kv-unified"]
    with file.with_suffix(".log").open("w") as log, subprocess.Popen([*command, *flags], stderr=log) as server:
        try:
            while not is_ready(port):
                if server.poll() is not None:
                    raise SystemExit(f"llama-server has ended. See {log.name}")
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_ready(port: int) -> bool:
    try:
        (connection := HTTPConnection("127.0.0.1", port)).request("GET", "/health")
    except ConnectionError:
        return False
    return connection.getresponse().status == 200


def old_answers(recipe: Path, adapter: Path, flags: list[str]) -> str:
    """Return the old model's answers to the judged prompts, as one text."""
    run = checking_run(recipe_of(read_tree(recipe, flags), only_judges=True), None, str(adapter))
    with run.reference() as reference:
        answers = [row.answer_ids for rows in reference.held_out().tasks for row in rows]
    return "\n\n".join(run.objective.tokenizer.batch_decode(answers, skip_special_tokens=True))


def llamas_kl(file: Path, text: Path) -> str:
    """Return llama.cpp's mean KL from the old model, which it reads on the second half of each window."""
    logits, result = text.with_suffix(".logits"), file.with_suffix(".kl")
    settings = ["-t", 1, "-c", WINDOW, "-b", WINDOW, "--kl-divergence-base", logits]
    if not logits.exists():
        llama("perplexity", "-m", file.with_stem("old"), "-f", text, *settings)
    if not result.exists():
        result.write_text(llama("perplexity", "-m", file, "--kl-divergence", *settings), encoding="utf-8")
    (mean,) = re.findall(r"Mean +KLD: +(\S+)", result.read_text(encoding="utf-8"))
    return f"{float(mean):z.3f}"


def main() -> None:
    parser = harness.parser(__doc__, "work")
    parser.add_argument("adapter", type=lambda text: Path(text).resolve(), help="the output_dir of a LoRA run")
    options, flags = parser.parse_known_args()
    work, adapter = options.work, options.adapter
    old = PeftConfig.from_pretrained(adapter).base_model_name_or_path
    settings = {"model_name_or_path": old, "protect": {"starter": TOPICS}, "output_dir": str(adapter)}
    settings |= {"max_checked_rows": PROMPTS_A_TOPIC, "max_whole_answer_tokens": 0, "reference_cache_dir": "cache"}
    settings |= {"max_concurrent_requests": AT_ONCE}
    recipe, text = harness.write_recipe(work / "recipe.yaml", settings), work / "answers.txt"
    if not text.exists():
        write_files(old, adapter, work)
        text.write_text(old_answers(recipe, adapter, flags), encoding="utf-8")

    def judged(name: str, new: object) -> Report:
        return harness.check(recipe, work / f"{name}.json", ["--new", str(new), *flags])

    def served(name: str, file: Path, *server_flags: str) -> list[str]:
        with serving(file, *server_flags) as url:
            verdict, _, flips, kl = cells(judged(f"served-{name}", url))
        return [verdict, flips, kl]

    rows = [["The old model, F16", *"----", *served("old", work / "old.gguf"), "-"]]
    for kind in ("F16", *QUANTISED):
        file = work / f"{kind}.gguf"
        rows.append([kind, *cells(judged(kind, file)), *served(kind, file), llamas_kl(file, text)])
    rows.append(["Q8_0, wrong template", *"----", *served("template", work / "Q8_0.gguf", *WRONG_TEMPLATE), "-"])
    headings = ["New model", "As a file", "Size", "Flips", "KL", "Served", "Flips", "KL", "llama.cpp's KL"]
    print(harness.table(headings, rows))


if __name__ == "__main__":
    main()
