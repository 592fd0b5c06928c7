from retention_trainer.cli import main


def test_the_cache_is_shown_and_cleared_and_other_files_there_stay(make_recipe, old_model, tmp_path, capsys):
    protect = {"first": {"path": "first.jsonl", "max_rows": 20, "answers": "model"}}
    recipe, cache = str(make_recipe(protect=protect, benchmarks={"last": "last.jsonl"})), tmp_path / "cache"
    assert main(["prepare", recipe]) == 0
    written = [path for path in cache.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in written)
    (cache / "mine.arrow").write_text("the user's")
    capsys.readouterr()

    assert main(["cache", recipe]) == 0
    shown = capsys.readouterr().out
    assert f"holds {size / 1000:.3g}kB" in shown and f"scored rows of {old_model}" in shown
    assert "answers" in shown and "benchmarks" in shown and all(path.exists() for path in written)
    assert main(["cache", "--reference_cache_dir", str(cache), "--clear"]) == 0
    assert f"Deleted {len(written)} files." in capsys.readouterr().out
    assert list(cache.iterdir()) == [cache / "mine.arrow"]
    assert main(["cache", recipe]) == 0 and "holds nothing" in capsys.readouterr().out
