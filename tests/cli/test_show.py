"""`amp-guard show`, and what all the commands that open a dump have in common."""

import contextlib
import os

import pytest

from tests.evidence.failures import dump_of, edit

COMMANDS = ["run", "show", "replay", "report", "scan", "compare"]


def test_it_prints_the_message_again_with_no_colour_in_a_pipe(process, overflow):
    outcome = process("show", overflow)
    assert (outcome.code, outcome.err) == (0, "")
    assert outcome.out == (overflow / "message.txt").read_text()
    assert outcome.out.startswith("float16 overflow in attn at step 3")


def test_a_terminal_gets_colour(cli, overflow, monkeypatch):
    reader, terminal = pytest.importorskip("pty").openpty()
    monkeypatch.setenv("TERM", "xterm")
    for name in "NO_COLOR", "FORCE_COLOR":
        monkeypatch.delenv(name, raising=False)
    with open(terminal, "w") as out, contextlib.redirect_stdout(out):
        assert cli("show", overflow).code == 0
    with open(reader, "rb", buffering=0) as screen:
        assert screen.read(100).startswith(b"\x1b[1;31mfloat16 overflow")


def test_json_has_the_incident(cli, overflow):
    data = cli("show", overflow, "--json").json
    assert (data["format"], data["op"], data["module"], data["step"]) == (1, "bmm", "attn", 3)
    assert data["tensors"][:3] == ["input 0", "input 1", "output"]


def test_a_folder_is_listed_oldest_first_and_a_damaged_dump_is_named(cli, overflow):
    dump_of("sqrt_zero_distance", overflow.parent)
    edit(damaged := dump_of("dice_sum_overflow", overflow.parent), format=2)
    outcome = cli("show", "dumps")
    assert (outcome.code, outcome.out.splitlines()[-1]) == (0, "2 failures in 2 dumps")
    assert damaged.name in outcome.err
    failures = cli("show", "dumps", "--json").json["failures"]
    assert [failure["op"] for failure in failures] == ["bmm", "sqrt"]
    cli("report", "dumps").assert_refused("holds 2 failures")


def test_escape_codes_in_a_dump_do_not_reach_the_terminal(cli, overflow):
    (overflow / "message.txt").write_text("\x1b[2J[red]x[/red]\n")
    assert cli("show", overflow).out == "\\x1b[2J[red]x[/red]\n"


DAMAGE = {
    "cut": ("tensors.safetensors", lambda path: os.truncate(path, 100), "cut short"),
    "foreign": ("incident.json", lambda path: path.write_text("[1]"), "not written by amp_guard"),
    "newer": ("incident.json", lambda path: edit(path.parent, format=2), "upgrade amp_guard"),
    "oversized": ("incident.json", lambda path: os.truncate(path, 2**27), "the limit is 64 MiB"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_unreadable_dump_gets_one_line_from_every_command(cli, overflow, damage):
    name, spoil, cause = DAMAGE[damage]
    spoil(overflow / name)
    for command in "show", "replay", "report":
        cli(command, overflow).assert_refused(name, cause)


def test_a_path_with_no_dump_gets_one_line(cli):
    cli("show", "absent").assert_refused("absent", "no such file")
    cli("show", ".").assert_refused("holds no dumps")


def test_help_lists_the_commands_and_needs_no_torch(process):
    outcome = process("--help", launcher=("-X", "importtime", "-m", "amp_guard"))
    assert outcome.code == 0
    assert all(command in outcome.out for command in COMMANDS)
    assert "torch" not in outcome.err


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_exits_2_without_its_argument(cli, command):
    assert (cli(command, "--help").code, cli(command).code) == (0, 2)
