"""A walk of a Dag file's import, and a check that reads only that, run on source alone. No Airflow is imported."""

import tempfile
import textwrap
from types import SimpleNamespace

from pytest_windtunnel.analysis.at_import import ImportWalker, walk_import
from pytest_windtunnel.analysis.program import Program
from pytest_windtunnel.parsing.user_code import UserCode
from pytest_windtunnel.settings import Settings

HEAD = "import requests; from airflow.sdk import DAG, dag, task, task_group; from datetime import datetime\n"


def walked(code):
    with tempfile.NamedTemporaryFile("w", suffix=".py") as file:
        file.write(
            (HEAD if "requests" in code else HEAD.removeprefix("import requests; ")) + textwrap.dedent(code)
        )
        file.flush()
        walker = ImportWalker(Program(UserCode(()), ()))
        walker.walk_module(file.name)
    return walker


def lines(check, code, **options):
    """The lines of `code` that the check finds, counted from 1."""
    walker = walked(code)
    file = SimpleNamespace(
        shared=lambda make: walker if make is walk_import else make(file),
        trees=dict.fromkeys([walker.scope.path]),
        settings=Settings(**options),
        made=[],
        lookups=SimpleNamespace(seen=()),
    )
    return [finding.location.line - 1 for finding in check.check_file(file)]
