"""`amp-guard replay`."""

from typing import TYPE_CHECKING

from rich.text import Text

from amp_guard.cli.dumps import DumpPath, open_dump
from amp_guard.cli.output import Json, alarm, print_json, print_table, say, text, working
from amp_guard.vocabulary.numbers import figure

if TYPE_CHECKING:
    from amp_guard.evidence.dump_replay import Trial


def replay(path: DumpPath, as_json: Json = False) -> None:
    """Run the blamed op again, in its own dtype and in wider ones.

    It needs neither your code nor a GPU. Only numeric aten ops are run.
    """
    from amp_guard.evidence import dump_replay

    dump = open_dump(path)
    with working("Replaying"):
        result = dump_replay.replay(dump)
    if as_json:
        trials = [{**vars(trial), "finite": trial.finite} for trial in result.trials]
        print_json({"op": result.op, "trials": trials, "conclusion": result.conclusion})
        return
    inputs = [f"{i.dtype}{list(i.shape)}" for i in dump.incident.inputs if i.dtype]
    say(text(dump.incident.headline, "bold"))
    say(f"{result.op}({', '.join(inputs)})\n")
    print_table(["dtype", "result", "NaN>", "inf>", "finite peak>"], map(_row, result.trials))
    say("\n", text(result.conclusion, "bold"))


def _row(trial: "Trial") -> list[Text | str]:
    label = f"{trial.dtype} (as it ran)" if trial.as_run else trial.dtype
    if (stats := trial.stats) is None:
        return [label, text(f"not run: {trial.error}", "yellow"), "", "", ""]
    result = text("finite", "green") if stats.finite else text("not finite", "bold red")
    peak = "" if stats.peak is None else figure(stats.peak)
    return [label, result, alarm(stats.num_nan), alarm(stats.num_inf), peak]
