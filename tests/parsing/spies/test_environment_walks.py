import os
import runpy
import textwrap

import pytest

from pytest_windtunnel.parsing.spies.environment_spies import watch_environment
from pytest_windtunnel.parsing.user_code import UserCode

PRELUDE = """
import os
from os import environ
PREFIX = "team_"
class Client:
    PREFIX = "TEAM_"
    NAMES = ["TEAM_A"]
    @property
    def computed(self): return "TEAM_"
client = Client()
"""
NARROWED = {
    "[k for k in os.environ if k.startswith('TEAM_')]": {"TEAM_"},
    "{k: environ[k] for k in sorted(environ) if k.lower().startswith(PREFIX)}": {"TEAM_"},
    "any(k.startswith('TEAM_') and v for k, v in os.environ.items())": {"TEAM_"},
    "any(\n    k == 'A' or k.startswith(f'{PREFIX}x')\n    for k in os.environ\n)": {"A", "TEAM_X"},
    "sorted(\n    filter(lambda k: k[0].startswith(client.PREFIX), os.environ.items())\n)": {"TEAM_"},
    "{k: v for k, v in os.environ.items() if k in client.NAMES}": {"TEAM_A"},
    "[k for k, v in os.environ.items() if v and k.endswith(('_A', '_B'))]": {"_A", "_B"},
    "[k for k in os.environ.keys() if 'TEAM' in k]": {"TEAM"},
    "for k, v in os.environ.items():\n    if k[:5] == 'TEAM_':\n        print(v)": {"TEAM_"},
    "for k in list(os.environ):\n    if not k.startswith(PREFIX + 'a'):\n        continue\n    k": {"TEAM_A"},
}
NOT_NARROWED = [
    "dict(os.environ)",
    "repr(os.environ)",
    "[k for k in os.environ if not k.startswith('TEAM_')]",
    "[k for k, v in os.environ.items() if v.startswith('TEAM_')]",
    "[k for k, v in os.environ.items() if k.startswith('TEAM_') or v]",
    "[k for k, v in os.environ.items() if print(end='') and k.startswith('TEAM_')]",
    "[k.startswith('TEAM_') for k in os.environ]",
    "all(k.startswith('TEAM_') for k in os.environ)",
    "[k for k in os.environ if k in 'TEAM_A TEAM_B']",
    "[k for k in os.environ if k.startswith(client.computed)]",
    "[k for k in os.environ if k.startswith('TEAM_')], dict(environ)",
    "[k for k in os.environ if k.startswith('TEAM_')]; dict(environ)",
    "[environ['PATH'] for k in os.environ if k.startswith('TEAM_')]",
    "for k in os.environ:\n    if k.startswith(PREFIX):\n        PREFIX = 'other'",
    "for k in os.environ:\n    if k.startswith(PREFIX):\n        pass\n    else:\n        k",
]


@pytest.fixture
def watched(tmp_path, monkeypatch):
    """Runs code, and gives the parts of names that it sought and the variables that it read."""
    monkeypatch.setenv("TEAM_A", "1")
    monkeypatch.setenv("UNRELATED", "1")

    def run(code):
        path = tmp_path / "walker.py"
        path.write_text(PRELUDE + textwrap.dedent(code))
        sought, read = set(), set()
        with watch_environment(UserCode([str(tmp_path)]), read.add, sought.add):
            runpy.run_path(str(path))
        return sought, read

    return run


@pytest.mark.parametrize("code", NARROWED)
def test_a_loop_that_tests_each_name_seeks_only_the_names_that_can_pass(watched, code):
    sought, read = watched(code)
    assert sought == NARROWED[code]
    assert "UNRELATED" not in read


@pytest.mark.parametrize("code", NOT_NARROWED)
def test_any_other_walk_seeks_every_name(watched, code):
    sought, _ = watched(code)
    assert sought == {""}


def test_a_variable_that_is_read_by_name_within_a_narrowed_loop_counts(watched):
    _, read = watched("[os.getenv('UNRELATED') for k, v in os.environ.items() if k.startswith('TEAM_')]")
    assert "UNRELATED" in read


def test_dotenv_seeks_every_name_that_its_file_refers_to(watched, tmp_path):
    pytest.importorskip("dotenv")
    (tmp_path / ".env").write_text("A=${FIRST}\nB=${SECOND:-b}\n")
    sought, _ = watched(f"import dotenv; dotenv.dotenv_values({os.fspath(tmp_path / '.env')!r})")
    assert sought >= {"FIRST", "SECOND"}
    assert "" not in sought
