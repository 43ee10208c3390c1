"""`amp-guard report`. The page itself is tested in tests/evidence."""


def test_it_writes_one_file(process, overflow, tmp_path):
    outcome = process("report", overflow.parent, "-o", "page.html")
    assert (outcome.code, outcome.out, outcome.err) == (0, "Wrote page.html\n", "")
    assert "<h1>float16 overflow in attn at step 3" in (tmp_path / "page.html").read_text("utf-8")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dumps", "page.html"]


def test_a_place_that_cannot_be_written_gets_one_line(cli, overflow):
    cli("report", overflow, "-o", "absent/page.html").assert_refused("absent/page.html")
