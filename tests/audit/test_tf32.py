"""What is called float32 is computed without TF32, and the settings stay as the user made them."""

import json

import pytest
import torch
from torch import nn

import amp_guard
from tests.audit.op_cases import Case
from tests.audit.test_ops import alerts_of
from tests.processes import python
from tests.support import caught

pytestmark = pytest.mark.usefixtures("sandbox")

# Some of these states cannot be left again, so each is made in a forked process.
PROGRAM = """
import json, os, sys, torch
from amp_guard.hooks import tf32

b = torch.backends
OPS = "b.cuda.matmul b.cudnn.conv b.cudnn.rnn b.mkldnn.matmul b.mkldnn.conv b.mkldnn.rnn".split()
OPS = [f"{each}.fp32_precision" for each in OPS]
OLD = ["torch.get_float32_matmul_precision()", "b.cuda.matmul.allow_tf32", "b.cudnn.allow_tf32"]

def read(names):
    for name in names:
        try:
            yield eval(name)
        except RuntimeError:
            yield "raises"

for disables in (False, True):
    if os.fork() == 0:
        exec(sys.argv[1])
        inside, seen = None, []
        if disables:
            with tf32.disabled(), tf32.disabled():
                inside = list(read(OPS + OLD[:2]))
        # A setting that was inherited must still follow its parent.
        for later in "pass", *(f"{p}.fp32_precision = {v!r}" for p in ("b", "b.cudnn")
                               for v in ("ieee", "tf32", "none")):
            exec(later)
            seen.append(list(read(OPS + OLD + ["b.fp32_precision", "b.cudnn.fp32_precision"])))
        print(json.dumps([inside, seen]), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "b.cuda.matmul.allow_tf32 = b.cudnn.allow_tf32 = True",
        "b.cudnn.allow_tf32 = False",
        "torch.set_float32_matmul_precision('medium')",
        "b.fp32_precision = 'tf32'",
        "b.cudnn.fp32_precision = 'tf32'; b.cudnn.rnn.fp32_precision = 'ieee'",
        "b.cuda.matmul.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high'); b.mkldnn.conv.fp32_precision = 'bf16'",
    ],
)
def test_the_settings_are_put_back_whichever_way_they_were_made(setting, tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = python("program.py", setting, cwd=tmp_path)
    (_, untouched), (inside, restored) = map(json.loads, done.stdout.splitlines())
    assert inside == ["ieee"] * 6 + ["highest", False]
    assert restored == untouched


@pytest.fixture
def products(capsys):
    """Allows TF32, and returns what lists the setting that each float32 `mm` has met."""
    matmul = torch.backends.cuda.matmul

    def mm(left, right):
        if left.dtype == torch.float32:
            print(matmul.fp32_precision)  # A list would be put back after a replay.
        return torch.bmm(left[None], right[None])[0].clone()

    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("mm", mm, "CPU")
        yield lambda: capsys.readouterr().out.split()
    assert matmul.fp32_precision == "tf32"
    matmul.fp32_precision = before


overrides_mm = pytest.mark.filterwarnings("ignore:Warning only once for all operators")


@overrides_mm
def test_the_reference_is_float32_and_the_model_may_read_the_flags(products):
    model, x, flags = nn.Linear(8, 8, bias=False), torch.randn(4, 8), set()

    def loss():
        flags.add((torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.fp32_precision))
        return model(x).float().square().mean()

    amp_guard.audit(model, loss, torch.bfloat16)
    assert products() == ["ieee"] * 2  # forward and backward
    assert flags == {(True, "tf32")}


@overrides_mm
def test_the_shadows_are_float32(products):
    class Clock(nn.Linear):
        def forward(self, t):
            return super().forward((t[:, None] @ 0.5 ** torch.arange(8.0)[None]).cos())

    model = Clock(8, 1)
    case = Case(model, lambda: model(torch.arange(900.0, 1000.0)).float().sum())
    assert [alert.op for alert in alerts_of(case)] == ["mm"]
    assert products()[0] == "ieee"


@overrides_mm
def test_an_op_is_redone_in_float32(products):
    model = nn.Linear(8, 8, bias=False).half()
    nn.init.constant_(model.weight, 300.0)
    with caught(max_dumps=0) as error:
        model(torch.full((4, 8), 300.0).half()).sum().backward()
        torch.optim.SGD(model.parameters()).step()
    assert (error.value.incident.true_peak, products()[0]) == (720_000, "ieee")
