"""`amp-guard replay`."""

import json

import pytest

from tests.evidence.failures import dump_of, edit

WIDER = ["bfloat16", "float32", "float64"]


def finite_in(outcome):
    return [trial["dtype"] for trial in outcome.json["trials"] if trial["finite"]]


def test_it_shows_which_dtypes_overflow(process, overflow):
    outcome = process("replay", overflow)
    assert (outcome.code, outcome.err) == (0, "")
    lines = outcome.out.splitlines()
    assert lines[1] == "aten.bmm.default(float16[4, 6, 8], float16[4, 8, 6])"
    assert [line.split()[0] for line in lines if "not finite" in line] == ["float16"]
    assert lines[-1] == "It fails in float16, and is finite in bfloat16, float32 and float64."


@pytest.mark.parametrize(
    ("case", "dtypes", "conclusion"),
    [
        ("autocast_input_cast_overflow", WIDER, "fails in float16"),
        ("batchnorm_stats_poisoned", WIDER, "fails in float16"),
        ("inplace_view_exp_overflow", WIDER, "fails in float16"),
        ("scale_collapse_huge_targets", WIDER, "fails in float16"),
        ("custom_function_backward_overflow", ["float64"], "fails in bfloat16"),
        ("sqrt_zero_distance", [], "the values that reach it"),
        ("foreach_adam_unused_rows", [], "the values that reach it"),
        ("ctc_target_longer_than_input", [], "the values that reach it"),
        ("nan_pixel_in_input", [], "inputs already hold NaN"),
    ],
)
def test_each_kind_of_fault_is_reproduced(cli, tmp_path, case, dtypes, conclusion):
    outcome = cli("replay", dump_of(case, tmp_path), "--json")
    assert finite_in(outcome) == dtypes
    assert conclusion in outcome.json["conclusion"]


def test_a_dump_that_names_a_gpu_replays_on_the_cpu(cli, tmp_path):
    dump = dump_of("autocast_input_cast_overflow", tmp_path)
    path = dump / "incident.json"
    path.write_text(path.read_text().replace('"cpu"', '"cuda:3"'))
    call = json.loads(path.read_text())["call"]
    edit(dump, call=call | {"kwargs": call["kwargs"] | {"device": {"device": "cuda:3"}}})
    assert finite_in(cli("replay", dump, "--json")) == WIDER


@pytest.mark.parametrize(
    "op", ["aten.from_file.default", "aten._print.default", "prims.add.default"]
)
def test_only_numeric_aten_ops_are_run(cli, overflow, op):
    edit(overflow, call={"overload": op, "args": ["words"]})
    cli("replay", overflow).assert_refused(op, "not one of the numeric aten ops")


def test_a_result_too_large_to_hold_is_refused_from_its_shape(cli, overflow):
    args = [{"tensor": "input 0"}, [2**16, 2**16]]
    edit(overflow, call={"overload": "aten._adaptive_avg_pool2d.default", "args": args})
    cli("replay", overflow).assert_refused("the limit is 268,435,456")


def test_a_dump_without_the_op_or_its_inputs_says_why(cli, tmp_path):
    capped = dump_of("attention_scores_overflow", tmp_path, max_dump_mb=0)
    cli("replay", capped).assert_refused("input 0", "max_dump_mb is 0")
    stale = dump_of("scale_collapse_stale_gradients", tmp_path)
    cli("replay", stale).assert_refused("no call of an op")
