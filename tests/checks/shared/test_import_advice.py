"""Advice that can be followed: for a file that does not import, for a lookup, and for the ini file."""

import sys

import pytest
from checks.spellings import _about

from support import healthy

LIBRARY = """
    from airflow.models import Variable

    def build(name, key="default_cache"):
        Variable.get(f"cache__{name}", None), Variable.get(key, None)

    def read(*keys):
        return Variable.get(keys[0], None)

    def optional():
        try:
            import fast_parser
        except ImportError:
            raise ImportError("install the extra")

    class NoCredentialsError(Exception): ...
"""
# By file: its code, and what its finding says.
FAILING = {
    "reraised": ("try: import gauge\nexcept ImportError: raise RuntimeError('vague')", "provides 'gauge'"),
    "reraised_by_a_library": ("import library; library.optional()", "provides 'fast_parser'"),
    "long_message": (
        "try: {}['k']\nexcept KeyError: raise OSError('a\\nb')",
        "OSError: a (caused by KeyError: 'k')",
    ),
    "loader": ("import ctypes; ctypes.CDLL('libabsent.so.2')", "environment lacks a system library"),
    "magic": ("raise ImportError('failed to find libmagic')", "environment lacks a system library"),
    "passed_on": ("raise RuntimeError('deps failed:\\n[Errno 111] Connection refused')", "lacks a service"),
    "scheme": ("raise ValueError('No filesystem registered for scheme s3')", "lacks a provider"),
    "cloud": ("import library; raise library.NoCredentialsError()", "environment lacks credentials"),
    "environment": ("import os; os.environ['SITE']", "environment lacks the environment variable SITE"),
    "service": ("raise ConnectionRefusedError(111)", "environment lacks a service"),
    "moved": ("from json import absent", "Import the name from"),
    "of_another_airflow": ("import airflow.absent", "This version of Airflow has no 'airflow.absent'"),
    "of_another_provider": (
        "import airflow.providers.common.sql.absent",
        "installed version of that provider",
    ),
    "provider": ("import airflow.providers.common.absent", "Install the package"),
    "patched": ("import colorsys; colorsys.rgb_to_hsv(0, 0, 0)", "a patch that conftest.py makes"),
    "path_of_the_servers": ("open('/opt/airflow/dags/uses.py')", "If it is the project's dags/uses.py"),
    "path_of_the_project": ("open('absent.yaml')", "Fix the error."),
    "own": ("{}['SITE']", "Fix the error."),
}
if sys.version_info < (3, 12):
    FAILING["newer_syntax"] = ("print(f'{vars()['a']}')", "lacks Python 3.12")
if sys.version_info < (3, 14):
    FAILING["recent_name"] = ("from uuid import uuid7", "lacks Python 3.14")


@pytest.fixture(scope="module")
def failures(new_project):
    project = new_project().ini(pythonpath="site-packages").write({"site-packages/library.py": LIBRARY})
    project.write({"conftest.py": "import colorsys; colorsys.rgb_to_hsv = lambda *color: color.hue"})
    project.write({f"dags/{name}.py": healthy(name, code) for name, (code, _) in FAILING.items()})
    project.write(
        {"dags/uses.py": healthy("uses", "import library; library.build('a'); library.read('handed')")}
    )
    return project.smoke("-v", "-k", "integrity or variable").expect(1).failures


@pytest.mark.parametrize("name", FAILING)
def test_an_import_error_keeps_its_cause_and_tells_a_gap_from_a_fault(failures, name):
    text = failures["test_dag_bag_integrity"]
    # Neighbours that need the same fix are told it once, after the last.
    assert FAILING[name][1] in _about(name, text) + (_about("magic", text) if name == "loader" else "")


def test_a_librarys_lookup_is_a_finding_only_if_the_file_gave_it_the_key(failures):
    headlines = [
        line for line in failures["test_no_top_level_variable_access"].splitlines() if line[0] != " "
    ]
    assert headlines == ['dags/uses.py:2: Variable.get("handed") runs on every parse']
