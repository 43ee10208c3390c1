"""Real models: one that is known to give NaN in float16, and one that is known to be fine."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch

from amp_guard import audit

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.pretrained

EXAMPLE = Path(__file__).parents[2] / "examples" / "audit_flan_t5.py"


def test_the_example_cures_flan_t5_and_fine_tunes_it(pretrained, tmp_path, monkeypatch, capsys):
    folder, saved = pretrained("google/flan-t5-small"), tmp_path / "audit.json"
    arguments = ["--model", folder, "--steps", "2", "--save", str(saved)]
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *arguments])
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    result = json.loads(saved.read_text())
    assert result["autocast_loss"] == "nan" and result["verified"]
    assert 0 < result["kept_share"] <= 0.05
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+)", capsys.readouterr().out)]
    # The first step is a float16 run that the audit has no part in.
    assert losses[0] == pytest.approx(result["float32_loss"], rel=0.01)
    assert losses[0] > losses[1] > 0


def test_distilgpt2_needs_nothing_kept(pretrained):
    folder = pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("The house is wonderful.", return_tensors="pt").input_ids
    result = audit(model, lambda: model(ids, labels=ids).loss)
    assert (result.keep_float32, result.findings, result.verified) == ([], [], True)
    assert result.autocast_loss == pytest.approx(result.float32_loss, rel=0.01)
