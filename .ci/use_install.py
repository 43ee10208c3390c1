"""Guards a run with the amp_guard that is installed in the given folder."""

import sys
from pathlib import Path

import hydra
import torch

site = Path(sys.argv[1])
with hydra.initialize(config_path=None, version_base="1.3"):
    node = hydra.compose(overrides=["+guard=default", "guard.level=1"]).guard
assert "amp_guard" not in sys.modules, "Hydra must find the presets with no import"

import amp_guard  # noqa: E402
from amp_guard.evidence.page import report  # noqa: E402

with amp_guard.check(config=node) as guard:
    (torch.nn.Linear(2, 2)(torch.ones(1, 2)) * 0).log().sum().backward()
assert guard.incidents[0].op == "log"
assert amp_guard.load_dump(guard.incidents[0].dump).incident.op == "log"

for name in ("amp_guard", "amp_guard_kernels.cpu", "hydra_plugins.amp_guard_presets"):
    assert Path(sys.modules[name].__file__).is_relative_to(site), name
assert any(Path(report.__file__).with_name("templates").glob("*.j2"))
for data in ("amp_guard/py.typed", "amp_guard_kernels/cuda/scan.cu", "bin/amp-guard"):
    assert (site / data).exists(), data
