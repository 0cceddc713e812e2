import random

import pytest

from pytest_windtunnel.parsing.cache.sealing import LOCKED, Sealer
from pytest_windtunnel.parsing.records import Location, Miss
from pytest_windtunnel.parsing.spies.fingerprints import Fingerprints, Snapshot


def snapshot(**environ):
    return Snapshot(Fingerprints({"AIRFLOW_HOME": "/sandbox", **environ}))


def sealed(names, read_at=None, **environ):
    now = snapshot(**environ)
    return Sealer("secret", now).seal("name", b"the\nvalue", now.of(names), read_at or {})


def opened(entry, **environ):
    return Sealer("secret", snapshot(**environ)).open("name", entry)


def test_an_entry_opens_only_under_its_secret_and_its_name():
    entry = sealed([])
    assert opened(entry) == b"the\nvalue"
    assert Sealer("another", snapshot()).open("name", entry) is LOCKED
    assert Sealer("secret", snapshot()).open("another", entry) is LOCKED


@pytest.mark.parametrize(
    ("environ", "miss"),
    [
        ({"A": "1", "B": "1", "C": "1"}, Miss("a variable changed", "C", Location("dag.py", 3))),
        ({"A": "1", "B": "2"}, Miss("a variable changed", "A or B")),
        ({"A": "1"}, Miss("a variable changed", "one that is no longer set")),
    ],
)
def test_variables_are_judged_together(environ, miss):
    entry = sealed(["env:A", "env:B", "env:C"], {"env:C": ("dag.py", 3)}, A="1", B="1")
    assert opened(entry, A="1", B="1", UNRELATED="1") == b"the\nvalue"
    assert opened(entry, **environ) == miss


def test_a_wrong_guess_does_not_tell_which_variable_was_right():
    entry = sealed(["env:PIN", "env:TOKEN"], PIN="1234", TOKEN="long")
    assert opened(entry, PIN="1234", TOKEN="guess") == opened(entry, PIN="0000", TOKEN="guess")


def test_the_first_changed_input_is_named_and_none_after_it(tmp_path):
    dice = random.Random(3)
    paths = [tmp_path / str(number) for number in range(8)]
    for _ in range(40):
        for path in paths:
            path.write_text("a")
        entry = sealed([f"{dice.choice(['file', 'size'])}:{path}" for path in paths])
        changed = dice.sample(paths, dice.randint(1, 3))
        for path in changed:
            path.write_text("bb")
        assert opened(entry) == Miss("a file changed", str(min(changed)))


def test_any_damage_is_a_miss():
    dice = random.Random(4)
    entry = sealed([f"file:{__file__}", "env:A"], A="1")
    for position in range(len(entry)):
        flipped = bytearray(entry)
        flipped[position] ^= dice.randint(1, 255)
        assert isinstance(opened(bytes(flipped), A="1"), Miss)
        assert isinstance(opened(entry[:position], A="1"), Miss)
