"""`check` on GGUF files and quantised folders, and on several new models at once."""

import re
import shutil

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig, LlamaConfig, LlamaForCausalLM

from retention_trainer import InputError, Report, check
from retention_trainer.cli import main
from retention_trainer.objectives.generative.base import Generative
from retention_trainer.tasks.trained import TRAINED_ROWS_NAME
from scripts.verdict.gguf_file import write_gguf

from . import tiny

PROMPTS = [{"prompt": row["prompt"]} for row in tiny.unseen_rows("last", 60)]


def export(folder, path, tokenizer=None, kind="F16"):
    return str(
        write_gguf(AutoModelForCausalLM.from_pretrained(folder), tokenizer or tiny.make_tokenizer(), path, kind)
    )


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "last.jsonl", PROMPTS)
    flags = ["--protect.last", "last.jsonl", "--reference_cache_dir", "cache", "--max_new_tokens", "8"]
    return lambda old, *words: main(["check", "--old", str(old), *words, *flags])


def test_a_quantised_file_is_judged_as_its_rounded_weights_are(tokenizer, make_config, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(**sizes, vocab_size=len(tokenizer), eos_token_id=0, initializer_range=0.3))
    for name in ("old", "rounded"):
        model.save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        for weight in (weight for weight in model.parameters() if weight.ndim > 1):
            kind = gguf.GGMLQuantizationType.Q4_0
            weight.data = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.data.numpy(), kind), kind))
    file = export(tmp_path / "old", tmp_path / "q4.gguf", kind="Q4_0")
    of_file, of_folder = (
        check(tmp_path / "old", new, protected_datasets={"old": PROMPTS[:20]}, args=make_config()).task("old")
        for new in (file, tmp_path / "rounded")
    )
    assert of_file.kl == pytest.approx(of_folder.kl, rel=1e-3) and of_file.kl > 0.01
    assert of_file.flips.flipped == of_folder.flips.flipped > 0


def test_a_files_own_template_and_stop_token_are_judged_and_not_those_beside_it(old_model, make_config, tmp_path):
    old = shutil.copytree(old_model, tmp_path / "old")
    tiny.make_tokenizer("{{ messages[0].content }}").save_pretrained(old)

    def judged(template, stop):
        tokenizer = tiny.make_tokenizer(template)
        tokenizer.eos_token = stop
        file = export(old, old / "model.gguf", tokenizer)
        report = check(old, file, protected_datasets={"old": PROMPTS[:12]}, args=make_config())
        return report.task("old").flips.flipped, report.differences

    assert judged("{{ messages[0].content }}", "<|end|>") == (0, [])
    flipped, (difference,) = judged("first {{ messages[0].content[5:] }}", "<|end|>")
    assert flipped == 12 and difference.startswith("chat_template.jinja")
    assert judged("{{ messages[0].content }}", "<s>") == (12, ["generation_config.json: eos_token_id from [0] to [2]"])


def test_several_exports_give_one_table_and_the_old_model_writes_once(
    command, old_model, tuned_model, tmp_path, capsys, monkeypatch
):
    old = shutil.copytree(old_model, tmp_path / "old")
    # With a penalty, the old model also answers by its own generation settings.
    GenerationConfig(eos_token_id=0, repetition_penalty=1.01).save_pretrained(old)
    export(old, tmp_path / "f32.gguf", kind="F32"), export(old, tmp_path / "f16.gguf")
    export(tuned_model(False), tmp_path / "tuned.gguf")
    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    AutoModelForCausalLM.from_pretrained(old, quantization_config=four_bits).save_pretrained("nf4")
    tiny.make_tokenizer().save_pretrained("nf4")
    generate, written = Generative.generate, []

    def counting(self, model, rows, decoding=None):
        written.extend(rows if model.name_or_path == str(old) else [])
        return generate(self, model, rows, decoding)

    monkeypatch.setattr(Generative, "generate", counting)
    names = ["f32.gguf", "f16.gguf", "tuned.gguf", "nf4"]
    flags = [word for name in names for word in ("--new", name)]
    assert command(old, *flags, "--dry_run") == 0 and not written
    assert command(old, *flags, "--report", "r.json") == 3
    assert len(written) == 2 * len(PROMPTS)

    reports, shown = [Report.load(f"r-{number}.json") for number in range(1, 5)], capsys.readouterr().out
    assert [report.verdict for report in reports[:3]] == ["kept", "kept", "forgot"]
    assert reports[3].precision.new == "nf4" and reports[3].task("last").kl > reports[1].task("last").kl
    for name, report in zip(names, reports, strict=True):
        task, size = report.task("last"), (tmp_path / name.replace("nf4", "nf4/model.safetensors")).stat().st_size
        cells = [name, report.verdict, f"{size / 1000:.1f} kB", f"{task.flips.flipped}/60", f"{task.kl:z.3f}"]
        assert re.search(" +".join(cells), shown)
    assert shown.endswith(f"The smallest that is kept: {'nf4' if reports[3].verdict == 'kept' else 'f16.gguf'}\n")


def test_an_export_that_cannot_be_run_leaves_the_others_judged(command, old_model, tmp_path, capsys):
    (shutil.copytree(old_model, tmp_path / "broken") / "model.safetensors").write_bytes(b"cut")
    assert command(old_model, "--new", "broken", "--new", old_model, "--report", "r.html") == 2
    shown = capsys.readouterr()
    assert re.search(r"broken +error", shown.out) and "broken: cannot load the weights" in shown.err
    assert [path.name for path in tmp_path.glob("r*.html")] == ["r-2.html"]


def test_a_bad_file_is_refused_before_any_model_is_judged(command, old_model, tmp_path, capsys):
    (tmp_path / "bad.gguf").write_bytes(b"not a model")
    for name, cause in (("bad.gguf", "cannot load the model's config"), ("none.gguf", "no such file")):
        assert command(old_model, "--new", old_model, "--new", name) == 2
        assert f"{name}: {cause}" in capsys.readouterr().err and not list(tmp_path.glob("cache/*"))
    with pytest.raises(InputError, match="Name that with --old"):
        check(None, "bad.gguf")


def test_an_export_is_not_judged_on_the_rows_that_its_run_trained_on(make_trainer, old_model, make_config, tmp_path):
    trainer = make_trainer(trainer={"protected_datasets": {"old": PROMPTS}}, max_steps=1, finish=False)
    trainer.train()
    trainer.save_model()
    assert (tmp_path / "run" / TRAINED_ROWS_NAME).exists()

    def rows(new, output_dir):
        return (
            check(old_model, new, protected_datasets={"old": PROMPTS}, args=make_config(output_dir)).task("old").rows
        )

    unseen, file = rows(tmp_path / "run", "other"), export(tmp_path / "run", tmp_path / "model.gguf")
    assert rows(file, "run") == rows(shutil.copy(file, tmp_path / "run"), "other") == unseen < rows(file, "other")
