import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel.checks.dag_params import MalformedCases, read_cases


@pytest.mark.parametrize("literal", ["[]", "{'': {}}", "{1: {}}", "{'a': []}", "{'a': {1: 2}}"])
def test_a_declaration_of_the_wrong_shape_is_refused(literal):
    with pytest.raises(MalformedCases):
        read_cases(f"PYTEST_DAG_CASES = {literal}".encode())


@settings(derandomize=True, max_examples=50, database=None, deadline=None)
@given(
    st.dictionaries(st.text(min_size=1), st.dictionaries(st.text(), st.integers() | st.text())),
    st.sampled_from(["{}", "\ufeff{}\r\n", "\n\n# é\n{}\n"]),
)
def test_any_well_formed_declaration_reads_back(cases, form):
    assert read_cases(form.format(f"PYTEST_DAG_CASES = {cases!r}").encode()) == cases
