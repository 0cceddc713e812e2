from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel import Finding, Location
from pytest_windtunnel.reports import baseline
from pytest_windtunnel.settings import Settings


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("a: b: c", "1: must be `version"),
        ("version: 1\n\nnonsense", "3: is not"),
        ("version: 2\n[brakes]", "2: is not"),
        ("<<<<<<< HEAD", "1: is a merge"),
    ],
)
def test_a_malformed_line_is_named(text, error):
    with pytest.raises(ValueError, match=error):
        baseline.parse(text)


ROOT = Settings(root=Path("/r"))


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.text(min_size=1), st.text(min_size=1), st.text(), st.lists(st.text(), max_size=3)))
)
def test_any_findings_read_back_as_they_were_written(parts):
    written = baseline.Baseline()
    for path, check, message, names in parts:
        entry = baseline.entry_for(
            Finding(Location(f"/r/{path}.py"), message, check=check, subject=names), ROOT
        )
        sentence = baseline.steady(message, ROOT)
        written.entries.update([entry, replace(entry, text=sentence, is_sentence=True)])
        written.messages.setdefault(entry, []).append(sentence)
    read = baseline.parse(str(written))
    assert (read.entries, str(read)) == (written.entries, str(written))
