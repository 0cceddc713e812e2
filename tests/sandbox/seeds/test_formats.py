import json

import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel.sandbox.seeds import formats
from pytest_windtunnel.sandbox.seeds.tables import Malformed, Table
from pytest_windtunnel.sandbox.seeds.yaml_format import parse_yaml

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)


@quick
@given(st.dictionaries(st.text(), st.recursive(st.text() | st.integers(), st.lists, max_leaves=3)))
def test_json_and_yaml_give_back_what_was_written(data):
    table = formats.parse_json(json.dumps(data, indent=1))
    assert table == data == parse_yaml(yaml.safe_dump(data))
    assert table.lines.keys() == data.keys()


@quick
@given(st.text(st.sampled_from("a ='\"#\\\n{}[]:,-") | st.characters()))
def test_any_text_is_read_or_refused_with_a_line(text):
    for parse in (formats.parse_json, parse_yaml, formats.parse_env):
        for start in ("", "AIRFLOW_VAR_A=1\n"):
            try:
                outcome = parse(start + text)
            except Malformed as error:
                outcome = int(str(error).partition(":")[0])
            assert isinstance(outcome, Table) or outcome >= 1
