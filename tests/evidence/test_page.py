"""The report page, in headless Chromium."""

import shutil

import pytest
import torch
from torch import nn

from amp_guard import load_dump
from amp_guard.evidence.page.report import render_report
from tests.evidence.failures import dump_from, dump_of

sync_api = pytest.importorskip("playwright.sync_api")

MARKUP = "<script>alert(1)</script><img src=x onerror=alert(2)>"
WATCH = {"condition": "too_large", "max_gt": 0, "action": "raise"}


@pytest.fixture(scope="module")
def tab():
    """One for all tests, since each new one starts a process."""
    names = ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        pytest.skip("there is no Chromium on the PATH")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program).new_page(offline=True)


@pytest.fixture
def visit(tab, tmp_path):
    """Opens a dump's page. The test fails if the page logs, throws or asks for anything."""
    file, events = tmp_path / "report.html", []
    listeners = dict.fromkeys(("console", "pageerror"), lambda event: events.append(str(event)))
    listeners["request"] = lambda r: r.url == file.as_uri() or events.append(r.url)

    def open_page(dump, width=1280, color_scheme="light"):
        file.write_text(render_report(load_dump(dump)), encoding="utf-8")
        tab.set_viewport_size({"width": width, "height": 720})
        tab.emulate_media(color_scheme=color_scheme)
        tab.goto(file.as_uri())
        return tab

    for kind, listener in listeners.items():
        tab.on(kind, listener)
    yield open_page
    for kind, listener in listeners.items():
        tab.remove_listener(kind, listener)
    assert events == []


class Loud(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(6e4, dtype=torch.float16))

    def forward(self, x):
        return x * self.gain  # <b>not bold</b>


def overflow_in(model, folder):
    x = torch.full((2, 3), 2.0, dtype=torch.float16, requires_grad=True)
    return dump_from(lambda: model(x).sum().backward(), folder, model, depth="module")


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map(section => section.id)")


def test_it_opens_on_the_answer_and_has_the_evidence_below(visit, tmp_path):
    page = visit(dump_of("attention_scores_overflow", tmp_path))
    answer = page.locator("#answer")
    box, text = answer.bounding_box(), answer.inner_text()
    assert box["y"] + box["height"] < page.viewport_size["height"]
    assert "attention_scores_overflow.py:25 in Attention.forward of module attn" in text
    assert "float16 ends at 65,504" in text and "keep_float32" in text
    assert page.inner_text("#source mark") == "q @ k.transpose(1, 2)"
    assert " ".join(sections(page)) == "source path tensors history modules stack environment"
    output = page.locator(".tensor", has=page.get_by_role("heading", name="output"))
    assert output.locator(".chart .limit").count() == 1
    assert output.locator(".map rect.inf").count() > 0


def test_a_backward_fault_shows_the_forward_line_and_both_stacks(visit, tmp_path):
    page = visit(dump_of("sqrt_zero_distance", tmp_path))
    assert page.inner_text("#source mark") == "squared.sqrt()"
    assert "dim 0: only at 4" in page.inner_text("#tensors")
    stacks = page.text_content("#stack")
    assert "loss.backward()" in stacks and "return squared.sqrt()" in stacks


def test_a_scale_collapse_leads_with_its_history(visit, tmp_path):
    page = visit(dump_of("scale_collapse_huge_targets", tmp_path))
    assert sections(page)[0] == "history"
    assert page.locator('svg[aria-label="Loss scale by step"] circle.skipped').count() == 17
    labels = page.locator('svg[aria-label="Loss by step"] text.end').all_text_contents()
    assert len(set(labels)) == len(labels) > 1


@pytest.mark.parametrize(
    ("case", "options", "words"),
    [
        ("adam_eps_in_half", {}, "stopped being finite"),
        ("nan_pixel_in_input", {}, "The batch"),
        ("scale_collapse_stale_gradients", {}, "never cleared"),
        ("dice_sum_overflow", {"max_dump_mb": 0}, "Not in this dump: max_dump_mb is 0"),
        ("healthy_log_zero_masked_off", {"strict": True}, "Under strict"),
        ("sqrt_zero_distance", {"watch": [WATCH]}, "A watchpoint fired"),
    ],
)
def test_every_kind_of_incident_fits_a_phone(visit, tmp_path, case, options, words):
    page = visit(dump_of(case, tmp_path, **options), width=400)
    assert words in page.inner_text("main")
    assert page.evaluate("document.documentElement.scrollWidth") == 400


@pytest.mark.parametrize(("scheme", "bright"), [("light", True), ("dark", False)])
def test_it_follows_the_colour_scheme(visit, tmp_path, scheme, bright):
    page = visit(dump_of("dice_sum_overflow", tmp_path), color_scheme=scheme)
    red = "name => +getComputedStyle(document.body)[name].match(/\\d+/)[0]"
    paper, ink = page.evaluate(red, "backgroundColor"), page.evaluate(red, "color")
    assert (paper > 200, ink < 50) == (bright, bright)


def test_names_and_source_stay_text(visit, tmp_path):
    model = nn.Sequential()
    model.add_module(MARKUP, Loud())
    page = visit(overflow_in(model, tmp_path))
    for part in "h1", "#answer", "#path", "#modules":
        assert MARKUP in page.inner_text(part)
    assert "# <b>not bold</b>" in page.inner_text("#source")
    assert page.locator("script, img, b").count() == 0


def test_of_1000_modules_only_the_way_to_the_blamed_one_is_unfolded(visit, tmp_path):
    model = nn.Sequential(*(nn.Sequential(*(nn.Identity() for _ in range(24))) for _ in range(40)))
    model[30][7] = Loud()
    page = visit(overflow_in(model, tmp_path))
    assert page.locator(".module .name").count() == 1 + 1000
    shown = page.eval_on_selector_all(
        ".module .name", "all => all.filter(n => n.checkVisibility()).map(n => n.title)"
    )
    assert (shown[:3], len(shown)) == (["", "30", "30.7"], 1 + 40 + 24)
    headroom = {
        name: page.locator(f'.name[title="{name}"] ~ .num').last.inner_text()
        for name in ("30", "29")
    }
    assert headroom == {"30": "none", "29": "33,000\N{MULTIPLICATION SIGN}"}
    assert len(page.content()) < 2**20


def test_a_long_path_has_its_gap_where_ops_were_left_out(visit, tmp_path):
    tail = [nn.Softplus(), nn.ELU(), nn.SELU()]
    model = nn.Sequential(Loud(), *(nn.ReLU() for _ in range(40)), *tail)
    page = visit(overflow_in(model, tmp_path))
    modules = page.locator("#path li > code:not(.place), #path .gap").all_inner_texts()
    assert modules[:20] == [str(index) for index in range(20)]
    assert modules[20:] == ["21 more ops", "41", "42", "43", ""]
