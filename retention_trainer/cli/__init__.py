"""The command line: running a command, and its exit code."""

import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import InputError, is_out_of_space
from ..text import printable
from .arguments import build_parser

BAD_INPUT = 2
CHECK_EXIT_CODES = {"kept": 0, "forgot": 3, "unsure": 4}
_NO_SPACE = (
    "the disk seems full. Make room for output_dir, reference_cache_dir and TMPDIR. Then --resume_from_checkpoint "
    "goes on from the last whole checkpoint."
)


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """For the first import of torch and transformers, a third of which goes to tracing objects that never die."""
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
    options, flags = build_parser().parse_known_args(argv)
    with _without_garbage_collection():
        from . import commands  # This import takes seconds, which --help should not wait for.

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # The report quotes text that the terminal may not encode.
    try:
        if options.command == "train":
            (commands.dry_run if options.dry_run else commands.train)(options.recipe, flags)
            return 0
        if options.command == "prepare":
            commands.prepare(options.recipe, flags)
            return 0
        if options.command == "merge":
            report = commands.merge(options.recipe, flags, options.new, options.to)
        else:
            report = commands.check(options.recipe, flags, options.old, options.new, options.report)
        return CHECK_EXIT_CODES[report.verdict]
    except InputError as error:
        print(printable(f"error: {error}"), file=sys.stderr)
        return BAD_INPUT
    except Exception as error:
        if not is_out_of_space(error):
            raise
        print(printable(f"error: {_NO_SPACE} ({error})"), file=sys.stderr)
        return BAD_INPUT
