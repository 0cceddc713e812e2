import re

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel.checks.shared import dag_graph


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.text(st.sampled_from('a_.-#;"`<*\n w') | st.characters()))
def test_any_id_is_a_mermaid_label_that_reads_back(name):
    label = dag_graph.label(name)
    assert re.fullmatch(r"(#\d+;|[\w.-])*", label)
    assert re.sub(r"#(\d+);", lambda match: chr(int(match[1])), label) == name
