"""The names of a module, with Python itself as the judge. No Airflow is imported."""

import random

import pytest

from pytest_windtunnel.analysis.module_names import ModuleNames

BINDINGS = (
    "{0} = 1",
    "import os as {0}",
    "for {0} in (1,): pass",
    "[{0} for {0} in (1,)]",
    "[({0} := n) for n in (1,)]",
    "(lambda {0}: {0})(1)",
    "def {0}(): pass",
    "class Row:\n        {0} = 1",
    "match 1:\n        case {0}: pass",
    "note: {0} = 1",
)


def test_a_global_that_is_read_is_one_that_python_looks_for():
    dice = random.Random(5)
    missing = 0
    for _ in range(200):
        body = "\n    ".join(dice.choice(BINDINGS).format(dice.choice("ab")) for _ in range(2))
        source = f"def f():\n    {body}\n    return a\n"
        names = ModuleNames(source.encode())
        found = {read.argument for read in names.reads_of(names.global_reads & {"a"})}
        module = {}
        exec(source, module)
        try:
            module["f"]()
        except NameError:
            missing += 1
            assert found == {"a"}, source
        else:
            assert not found, source
    assert 50 < missing < 150


@pytest.mark.parametrize(
    ("source", "is_bound"),
    [
        ("if False:\n    import rows", True),
        ("def f():\n    global rows\n    rows = 1", True),
        ("def f():\n    rows = 1", False),
        ("if TYPE_CHECKING:\n    import rows", False),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    rows = 1", True),
        ("if __name__ == '__main__':\n    rows = 1", False),
        ("rows = (", False),
    ],
)
def test_which_names_an_import_may_bind(source, is_bound):
    assert ("rows" in ModuleNames(source.encode()).bound) is is_bound
