"""`amp-guard doctor`."""

import contextlib
import platform
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import typer
from rich.text import Text

from amp_guard.cli.output import FOUND, Json, complain, print_json, print_table, say, text, working
from amp_guard.vocabulary.errors import first_line
from amp_guard.vocabulary.notices import GuardWarning

if TYPE_CHECKING:
    import torch

Facts = dict[str, Any]

_VERDICTS = {True: ("passed", "green"), False: ("failed", "bold red"), None: ("not run", "dim")}


def doctor(as_json: Json = False) -> None:
    """Check the kernels on each device, and measure what the guard costs on this machine."""
    errors: list[str] = []
    versions: dict[str, str | None] = {"Python": platform.python_version()}
    with _attempt("listing the versions", errors):
        versions |= _versions()
    if not as_json:
        rows = [[name, version or "not installed"] for name, version in versions.items()]
        print_table(["package", "version"], rows)

    found = [_examine(device, errors) for device in _devices(errors)]
    if as_json:
        print_json({"versions": versions, "devices": found, "errors": errors})
    else:
        _print(found)
        for error in errors:
            complain(error)
    failed = errors or any(facts.get("self_check_passed") is False for facts in found)
    raise typer.Exit(FOUND if failed else 0)


@contextlib.contextmanager
def _attempt(what: str, errors: list[str]) -> Iterator[None]:
    try:
        with working(what.capitalize()):
            yield
    except Exception as error:
        errors.append(f"{what} failed: {type(error).__name__}: {first_line(error)}")


def _versions() -> dict[str, str | None]:
    from importlib import metadata

    def version(name: str) -> str | None:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            return None

    names = ["amp-guard", "torch", "numpy", "numba"]
    # CuPy has a distribution for each CUDA release, and two of them at once break it.
    cupies = [name for name in ("cupy", "cupy-cuda12x", "cupy-cuda13x") if version(name)]
    return {name: version(name) for name in [*names, *(cupies or ["cupy"])]}


def _devices(errors: list[str]) -> "list[torch.device]":
    found = []
    with _attempt("finding the devices", errors):
        import torch

        from amp_guard.measure.devices import accelerators

        found.append(torch.device("cpu"))
        found += accelerators()
    return found


def _examine(device: "torch.device", errors: list[str]) -> Facts:
    facts: Facts = {"device": str(device)}
    with _attempt(f"checking the kernels on {device}", errors), warnings.catch_warnings():
        from amp_guard.measure.devices import choice_for, name_of

        warnings.simplefilter("ignore", GuardWarning)  # the table gives the same reason
        choice = choice_for(device)
        facts |= {"kernels": choice.kernels, "why": choice.why, "self_check_passed": choice.passed}
        facts["name"] = name_of(device)
    with _attempt(f"timing a step on {device}", errors):
        from amp_guard.cli.doctor_timing import step_times

        plain, guarded = step_times(device)
        facts |= {"step_ms": plain * 1e3, "added_ms": (guarded - plain) * 1e3}
        facts["ratio"] = guarded / plain
    return facts


def _print(found: list[Facts]) -> None:
    checked: list[list[Text | str]] = []
    timed = []
    for facts in found:
        device, name = facts["device"], facts.get("name", "")
        if "kernels" in facts:
            verdict = text(*_VERDICTS[facts["self_check_passed"]])
            checked.append([device, name, facts["kernels"], verdict, facts["why"]])
        if "ratio" in facts:
            times = [f"{facts[key]:.2f} ms" for key in ("step_ms", "added_ms")]
            timed.append([device, *times, f"{facts['ratio']:.2f}x"])
    if checked:
        say()
        print_table(["device", "name", "kernels", "self-check", "why"], checked)
    if timed:
        say()
        print_table(["device", "step>", "the guard adds>", "ratio>"], timed)
        say()
        say("The step has many layers and little arithmetic, so the ratio is near its worst.")
