import json
import pickle
import re

import pytest
import torch
from torch import nn

from amp_guard import audit, keep_float32
from tests.audit.models import WIDTH, Apply, Attention, linear, loss_of, stack

HOSTILE = '<script>alert("x")</script>'


@pytest.fixture
def model():
    body = nn.Sequential()
    body.add_module(HOSTILE, Attention(500.0))
    return stack(body, *(nn.Identity() for _ in range(10)))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_the_shares_are_what_a_real_cast_gives(name):
    values = torch.logspace(-44, 2, 4_000)
    model = nn.Sequential(Apply(lambda x: x * 1))
    fit = audit(model, lambda: model(values).sum()).modules["0"].activations.fits[name]
    info, cast = torch.finfo(getattr(torch, name)), values.to(getattr(torch, name)).float()
    subnormal = (cast > 0) & (values < info.smallest_normal)
    assert fit.flushed == pytest.approx((cast == 0).float().mean().item(), abs=1e-3)
    assert fit.subnormal == pytest.approx(subnormal.float().mean().item(), abs=1e-3)
    assert fit.headroom == pytest.approx(info.max / 100)


def test_a_mask_does_not_count_against_the_headroom():
    model = nn.Sequential(Apply(lambda x: x + torch.finfo(x.dtype).min * (x < 2)))
    result = audit(model, lambda: model(torch.arange(5.0)).softmax(0)[-1])
    assert result.modules["0"].activations.peak == 4


def test_the_printed_call_is_the_fix(model):
    result = audit(model, loss_of(model))
    text = str(result)
    assert text.startswith("Sequential in float16: keep 1 module in float32")
    assert "NaN in float16" in text and "12 of 18 modules" in text
    assert "of 18 modules" not in result.table(None)
    names = json.loads(re.search(r"amp_guard.keep_float32\(model, (\[.*\])\)", text)[1])
    assert keep_float32(model, names).names == result.keep_float32 == [f"1.{HOSTILE}"]


def test_large_values_that_stay_in_float32_are_told_from_those_that_overflow():
    model = stack(linear(2e5), nn.Identity(), nn.LayerNorm(WIDTH))
    lines = audit(model, loss_of(model)).table(None).splitlines()
    assert re.match(r"  1 \* +[\d,]+ +0\.\d+x ", next(s for s in lines if s.startswith("  1 ")))
    assert re.match(r"  2 +[\d,]+ +\(0\.\d+x\) ", next(s for s in lines if s.startswith("  2 ")))


def test_it_saves_as_strict_json(model, tmp_path):
    result = audit(model, loss_of(model))
    text = result.save(tmp_path / "new" / "audit.json").read_text()
    data = json.loads(text, parse_constant=pytest.fail)
    assert (data["format"], data["autocast_loss"]) == (1, "nan")
    assert data["keep_float32"] == result.keep_float32
    assert data["modules"]["0"]["gradients"]["fits"]["float8_e5m2"]["headroom"] > 0
    assert pickle.loads(pickle.dumps(result)).to_dict() == data
    with pytest.raises(ValueError, match=r"\.json or \.html"):
        result.save(tmp_path / "audit.txt")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_page_and_the_cell_show_names_as_text(model, tmp_path, dtype):
    result = audit(model, loss_of(model), dtype)
    page = result.save(tmp_path / "audit.html").read_text()
    for html in (page, result._repr_html_()):
        assert "<script" not in html and "&lt;script&gt;" in html and "<table" in html
    assert page.count('class="values"') >= len(result.modules)
    assert "http" not in page.replace("http-equiv", "")


def test_an_audit_that_could_not_finish_still_renders(tmp_path):
    result = audit(model := stack(Apply(torch.log)), loss_of(model))
    page = result.save(tmp_path / "audit.html").read_text()
    assert all(
        "not finite in float32 either" in s for s in (page, str(result), result._repr_html_())
    )
    assert json.loads(result.save(tmp_path / "audit.json").read_text())["verified"] is False
