import re
import runpy
from pathlib import Path

import pytest
import torch

import amp_guard
from tests.processes import python

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.usefixtures("sandbox")


def example(name, run_name=None):
    return runpy.run_path(str(ROOT / "examples" / name), run_name=run_name)


@pytest.fixture(params=[1, 2])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def test_the_demo_overflows_and_shows_its_dump(capsys, threads):
    example("demo.py", "__main__")
    printed = capsys.readouterr().out
    headline = "float16 overflow in blocks.0.attn at step 40 (forward, rank 0)"
    assert headline in printed
    assert headline in (ROOT / "README.md").read_text()
    assert "scores = q @ k" in printed
    assert "tried on this step, and it stays finite" in printed
    assert 'amp_guard.keep_float32(model, ["blocks.0.attn"])' in printed
    assert "tensors.safetensors" in printed


@pytest.mark.parametrize("seed", range(3))
def test_the_demo_does_not_depend_on_rounding(seed):
    demo = example("demo.py")
    torch.manual_seed(seed)
    model, inputs, scores = demo["PitchClassifier"](), [], []

    def record(module, args, output):
        q, k, _ = output.detach().double().chunk(3, dim=-1)
        inputs.append(output.abs().max().item())
        scores.append((q @ k.mT).max().item())

    model.blocks[0].attn.to_qkv.register_forward_hook(record)
    # With the fix that the message gives, the run goes on to its end.
    amp_guard.keep_float32(model, ["blocks.0.attn"])
    with amp_guard.check():
        demo["train"](model)
    limit = torch.finfo(torch.float16).max
    assert scores.pop(demo["BAD_STEP"]) > 10 * limit
    assert max(scores) < limit / 100
    assert max(inputs) < limit / 10


def test_the_watchpoint_warns_long_before_the_overflow(capsys):
    example("early_warning.py", "__main__")
    steps = re.search(r"warning at step (\d+), first NaN at step (\d+)", capsys.readouterr().out)
    assert int(steps[1]) + 20 < int(steps[2])


def test_the_plain_loop_survives_its_corrupt_batch(capsys, caplog):
    example("plain_loop.py", "__main__")
    assert re.match(r"final loss \d.*'dropped_steps': 1,", capsys.readouterr().out)
    assert "sample   row 5\n" in caplog.text


@pytest.mark.parametrize(
    ("overrides", "code"), [([], 1), (["guard.level=Warn", "guard.skipped_ops=[log]"], 0)]
)
def test_lightning_with_hydra(overrides, code):
    run = python(ROOT / "examples/lightning_hydra.py", "+guard=default", *overrides)
    assert run.returncode == code, run.stderr
    assert "every label is ignore_index" in run.stdout + run.stderr


@pytest.mark.pretrained
@pytest.mark.skipif(torch.cuda.is_available(), reason="the expected values are those of a CPU")
@pytest.mark.parametrize("depth", ["step", "op"])
def test_flan_t5_overflows_in_the_right_layer(pretrained, depth):
    folder = pretrained("google/flan-t5-small")
    with pytest.raises(amp_guard.NumericsError) as info:
        example("flan_t5.py")["train_one_step"](folder, torch.float16, depth=depth)
    found = info.value.incident
    assert (found.op, found.module) == ("mm", "encoder.block.6.layer.1.DenseReluDense.wo")
    assert found.true_peak == pytest.approx(70_300, rel=0.005)


@pytest.mark.pretrained
def test_flan_t5_is_silent_in_bfloat16(pretrained):
    loss = example("flan_t5.py")["train_one_step"](
        pretrained("google/flan-t5-small"), torch.bfloat16
    )
    assert loss == pytest.approx(0.6, abs=0.1)


@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_distilgpt2_is_silent(pretrained, dtype):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = pretrained("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained(folder)
    ids = AutoTokenizer.from_pretrained(folder)("The house is wonderful.", return_tensors="pt")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    scaler = torch.amp.GradScaler("cpu", enabled=dtype == torch.float16)
    with amp_guard.check() as guard:
        with torch.autocast("cpu", dtype=dtype):
            loss = model(**ids, labels=ids.input_ids).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
    assert (guard.incidents, guard.run.step) == ([], 1)
