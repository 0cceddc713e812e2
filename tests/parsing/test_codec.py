import dataclasses
import types
import typing
from datetime import timedelta
from typing import Any

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_windtunnel.parsing import codec
from pytest_windtunnel.parsing.records import Finding, Location, ParsedFolder

# Lone surrogates too: that is how Python holds a file name that is not UTF-8.
TEXT = st.text(st.characters(exclude_categories=["Cs"]) | st.just("\udce9"), max_size=6)
PLAIN = {str: TEXT, int: st.integers(), bool: st.booleans(), float: st.floats(allow_nan=False)}
JSON = st.recursive(
    st.none() | st.one_of(*PLAIN.values()), lambda s: st.lists(s) | st.dictionaries(TEXT, s), max_leaves=4
)


def values(hint):
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Location:
        return st.builds(Location, TEXT, st.none() | st.integers(), st.none() | st.builds(Location, TEXT))
    if hint is Finding:
        plain = st.builds(Finding, values(Location), TEXT)
        return st.builds(Finding, values(Location), TEXT, parts=st.lists(plain, max_size=2).map(tuple))
    if dataclasses.is_dataclass(hint):
        return st.builds(hint, **{name: values(each) for name, each in typing.get_type_hints(hint).items()})
    if origin in (types.UnionType, typing.Union):
        return st.none() | values(arguments[0])
    if origin in (tuple, frozenset):
        return st.lists(values(arguments[0]), max_size=2).map(origin)
    if origin is dict:
        return st.dictionaries(TEXT, values(arguments[1]), max_size=2)
    if hint is timedelta:
        return st.timedeltas()
    return JSON if hint is Any else PLAIN[hint]


@settings(
    derandomize=True, max_examples=40, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
@given(values(ParsedFolder))
def test_any_corpus_survives_the_json_round_trip(folder):
    assert codec.loads(ParsedFolder, codec.dumps(folder)) == folder
