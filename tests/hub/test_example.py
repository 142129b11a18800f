"""How `make pretrained` reads a user's text."""

import pytest

from examples.pretrained import read_text

LINES = [f"a café, review {index}" for index in range(32)]


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("\n", " \r\r")])
def test_a_text_is_its_lines_however_it_was_saved(tmp_path, start, end):
    (tmp_path / "text").write_bytes((start + end.join(LINES)).encode())
    assert read_text(tmp_path / "text") == LINES


@pytest.mark.parametrize(
    ("encoding", "count", "words"),
    [("utf-16", 32, "not UTF-8"), ("cp1252", 32, "not UTF-8"), ("utf-8", 31, "at least 32")],
)
def test_a_bad_text_is_refused_with_its_cause(tmp_path, encoding, count, words):
    (tmp_path / "text").write_text("\n".join(LINES[:count]), encoding)
    with pytest.raises(SystemExit, match=words):
        read_text(tmp_path / "text")
