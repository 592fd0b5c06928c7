"""What `check` says of a change, as its exit code and its output tell a user."""

import io
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from retention_trainer import cli

VERDICTS = ("kept", "unsure", "forgot", "refused", "crashed")
_BY_EXIT_CODE = {code: verdict for verdict, code in cli.CHECK_EXIT_CODES.items()} | {cli.BAD_INPUT: "refused"}


def judge(folder: Path) -> dict[str, str]:
    """Check the recipe in `folder`, and return the verdict with the line that gives it. The rest goes to check.log."""
    (report := folder / "retention.json").unlink(missing_ok=True)
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as errors:
        try:
            code = cli.main(["check", str(folder / "recipe.yaml"), "--report", str(report)])
            if not (verdict := _BY_EXIT_CODE.get(code)):  # A signal ended the command, and is meant for this script.
                raise SystemExit(code)
            said = errors.getvalue().rpartition("error: ")[2] if verdict == "refused" else out.getvalue()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # A crash, or a panic in Rust, is one more wrong verdict.
            traceback.print_exc()
            verdict, said = "crashed", repr(error)
    (folder / "check.log").write_text(errors.getvalue() + out.getvalue(), encoding="utf-8")
    return {"verdict": verdict, "said": said.strip().partition("\n")[0]}
