"""The `amp-guard` command. Each subcommand imports what it needs when it runs."""

import sys
from collections.abc import Callable

import typer

from amp_guard.cli.compare import compare
from amp_guard.cli.diff import diff
from amp_guard.cli.doctor import doctor
from amp_guard.cli.dumps import replay, report, show
from amp_guard.cli.output import WRONG_CALL, complain
from amp_guard.cli.restore import restore
from amp_guard.cli.run import run
from amp_guard.cli.scan import scan
from amp_guard.vocabulary.errors import DumpError, OptionError

app = typer.Typer(
    help="Find where a PyTorch run's NaN or infinity was born.",
    epilog="Exit status: 0 when clean, 1 when run, scan, diff, compare or doctor found "
    "something, 2 for a wrong call or an unreadable input.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
# Everything after the script's name is the script's.
app.command(context_settings={"allow_interspersed_args": False})(run)
for command in (show, replay, report, restore, scan, diff, compare, doctor):
    app.command()(command)


def main() -> None:
    # `run` leaves its script here, to start once the parser's frames are off the stack: they
    # would be in every incident's stack, and the parser would catch the script's exceptions.
    scripts: list[Callable[[], int]] = []
    try:
        app(prog_name="amp-guard", obj=scripts)
    except (DumpError, OptionError) as error:
        complain(str(error))
        sys.exit(WRONG_CALL)
    except OSError as error:
        complain(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        sys.exit(WRONG_CALL)
    except MemoryError:
        complain("the input is too large for the memory that is free")
        sys.exit(WRONG_CALL)
    except SystemExit:
        if not scripts:
            raise
    sys.exit(scripts[0]())
