"""`amp-guard run`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from amp_guard.vocabulary.errors import OptionError


def run(
    context: typer.Context,
    script: Annotated[str, typer.Argument(help="A Python file, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(help="Passed on to the script.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run a module, as python -m does.")] = False,
    settings: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="An option of check(), such as level=1. Can be repeated; goes before the script.",
        ),
    ] = None,
    tally: Annotated[Path | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run a script under the guard, without editing it.

    Under torchrun: torchrun --nproc-per-node 2 -m amp_guard run train.py
    """
    from amp_guard.cli.script import Script, run_guarded
    from amp_guard.vocabulary.options import make_config

    config = make_config(None, dict(map(_setting, settings or ())))
    config.require_dump_for_debugger()
    target = Script(script, module, args or [], settings or [])
    target.require_exists()
    context.obj.append(lambda: run_guarded(target, config, tally))


def _setting(pair: str) -> tuple[str, Any]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise OptionError(f"--set takes KEY=VALUE, such as level=1, and not {pair!r}.")
    key = key.strip().replace("-", "_")
    # The options read their own text. Only a watchpoint has more structure than that.
    if key == "watch" and "{" in value:
        try:
            return key, json.loads(value)
        except ValueError as error:
            example = '[{"condition": "spike"}]'
            raise OptionError(
                f"watch={value!r} is not valid JSON ({error}). It takes the form {example}."
            ) from None
    return key, value
