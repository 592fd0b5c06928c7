"""The command line: running a command, and its exit code."""

import gc
import io
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import InputError, Interrupted, advising_on_memory, is_out_of_memory, is_out_of_space
from ..text import printable
from .arguments import build_parser, split_recipe
from .interruption import Interruption
from .recipes.required import require_keys
from .recipes.tree import Node, read_tree

BAD_INPUT = 2
CHECK_EXIT_CODES = {"kept": 0, "forgot": 3, "unsure": 4}
#: As in a shell, a command that a signal ends exits with this plus the signal's number.
_SIGNALLED = 128
_NO_SPACE = (
    "the disk seems full. Make room for output_dir, reference_cache_dir and TMPDIR. Then --resume_from_checkpoint "
    "goes on from the last whole checkpoint."
)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pause garbage collection, which otherwise takes a third of the first import of torch and transformers."""
    if "transformers" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.freeze()
    finally:
        gc.enable()


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    options, others = build_parser().parse_known_args(words)
    (recipe, flags), interruption = split_recipe(others), Interruption()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The report quotes text that the terminal may not encode.
    try:
        with interruption.handling_signals(), advising_on_memory():
            tree = read_tree(None if options.command == "init" else recipe, flags)
            require_keys(tree, options.command, vars(options))
            return _run(options, recipe, tree, interruption)
    except (Interrupted, Exception) as error:
        if isinstance(error, Interrupted):
            code, message = _SIGNALLED + error.signal, interruption.advice(words)
        elif isinstance(error, InputError) or is_out_of_space(error):
            code, message = BAD_INPUT, f"error: {error if isinstance(error, InputError) else f'{_NO_SPACE} ({error})'}"
        elif is_out_of_memory(error):
            code, message = BAD_INPUT, f"error: out of memory ({str(error).partition('. If ')[0] or 'on the host'})"
        else:
            raise
        notes = getattr(error, "__notes__", [])
    gc.collect()  # Collected progress bars close, and so do not draw over the message.
    print(printable("\n".join([message, *notes])), file=sys.stderr)
    return code


def _run(options: Namespace, path: Path | None, tree: Node, interruption: Interruption) -> int:
    with _without_garbage_collection():  # These imports take seconds, which --help and a missing key do not wait for.
        from ..repairing.run import Repair
        from . import cache, check, commands, init
        from .dry_run import describe_run
        from .recipes.load import cache_folder_of, recipe_of
        from .stopping import SaveOnSignal

    if options.command == "init":
        init.write_recipe(path, tree)
        return 0
    if options.command == "cache":
        cache.show_cache(cache_folder_of(tree), options.clear)
        return 0
    if options.command == "check":
        names = options.new or [None]
        recipe = recipe_of(tree, options.old, names[0], only_judges=True)
        if options.dry_run:
            check.dry_run(recipe, options.old, names)
            return 0
        verdict = check.check(recipe, options.old, names, options.report)
        return BAD_INPUT if verdict is None else CHECK_EXIT_CODES[verdict]
    recipe = recipe_of(tree, getattr(options, "old", None), getattr(options, "new", None), options.command == "merge")
    if options.command == "merge":
        return CHECK_EXIT_CODES[commands.merge(recipe, options.new, options.to).verdict]
    if options.command == "prepare":
        commands.prepare(recipe)
    elif options.command == "repair":
        repair = Repair(recipe, options.old, options.new, set(tree.value))
        if options.dry_run:
            print(describe_run(repair.rehearse()))
        else:
            commands.repair(repair, [SaveOnSignal(interruption, recipe)])
    elif options.dry_run:
        commands.dry_run(recipe)
    else:
        commands.train(recipe, [SaveOnSignal(interruption, recipe)])
    return 0
