import os
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest

DOCS = Path(__file__).parents[2] / "docs"
URL = os.environ.get("WINDTUNNEL_TEST_POSTGRES_URL")


def write_examples(project, *pages):
    """Write each block of Python as the file that its first line names, and return how many tests they hold."""
    text = "".join((DOCS / page).read_text() for page in pages)
    blocks = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    project.write({block.partition("\n")[0].removeprefix("# "): block for block in blocks})
    return "".join(blocks).count("\ndef test_")


@pytest.mark.requires_airflow3
def test_the_examples_of_the_manual_pass(project):
    count = write_examples(project, "unit-testing.md", "operations.md", "platform.md")
    run = project.run("--dag-folder=dags").expect(0)
    assert list(run.outcomes.values()) == ["passed"] * count


@pytest.mark.skipif(not URL, reason="WINDTUNNEL_TEST_POSTGRES_URL is not set")
def test_the_recipe_for_sql_passes_on_a_real_postgres(project):
    pytest.importorskip("pytest_postgresql")
    pytest.importorskip("airflow.providers.postgres")
    write_examples(project, "database.md")
    # CI runs as root, for which Postgres does not start.
    url = urlsplit(URL)
    server = {"host": url.hostname, "port": url.port, "user": url.username, "password": url.password}
    conftest = (
        f"from pytest_postgresql import factories\npostgresql_proc = factories.postgresql_noproc(**{server})"
    )
    run = project.write({"conftest.py": conftest}).run().expect(0)
    assert list(run.outcomes.values()) == ["passed"]
