import dataclasses
import json
import types
import typing
from datetime import timedelta
from typing import Any

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pytest_windtunnel.corpus import artifact, codec
from pytest_windtunnel.corpus.assemble import assemble
from pytest_windtunnel.corpus.records import Listing, Location, Survey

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
@given(values(Survey))
def test_any_corpus_survives_the_json_round_trip(survey):
    assert codec.loads(Survey, codec.dumps(survey)) == survey


SURVEY = Survey("dags", Listing(), (), producer_pid=1)


def test_a_published_artifact_is_versioned_json_that_the_next_worker_reads(tmp_path):
    path = tmp_path / "corpus.json"
    artifact.shared(path, "run", lambda: SURVEY)
    assert json.loads(path.read_text())["version"] == artifact.VERSION
    assert assemble(artifact.shared(path, "run", pytest.fail)) == assemble(SURVEY)


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[: len(text) // 2],
        lambda text: text.replace(b'"producer_pid":1', b'"producer_pid":7'),
        lambda text: text.replace(b'"version": 1', b'"version": 2'),
        lambda text: artifact.encode(SURVEY, "another run"),
        lambda text: b"\xff[]",
    ],
    ids=["truncated", "edited", "newer", "foreign", "junk"],
)
def test_a_damaged_or_foreign_artifact_is_rebuilt(tmp_path, damage):
    path = tmp_path / "corpus.json"
    path.write_bytes(damage(artifact.encode(SURVEY, "run")))
    rebuilt = dataclasses.replace(SURVEY, producer_pid=2)
    assert artifact.shared(path, "run", lambda: rebuilt) == rebuilt
    assert artifact.shared(path, "run", pytest.fail) == rebuilt
