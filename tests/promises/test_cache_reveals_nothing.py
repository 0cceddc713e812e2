"""What CI uploads of the cache tells nothing to someone who lacks the environment and the untracked files."""

import base64
import hashlib
import stat

import pytest

from support import healthy

MARK = "zqzq"
ENVIRON = {
    "LOGIN": f"{MARK}-login",
    "TOKEN": f"{MARK}-token",
    "AIRFLOW_VAR_POOL": f"{MARK}-pool",
    "AIRFLOW__SMTP__SMTP_USER": f"{MARK}-option",
}
DOTENV = f"{MARK}-dotenv"
LEAKY = """
    import os
    print("signing in as", os.environ["LOGIN"])
    own = open(".env").read()
    os.path.exists(f"/nowhere/{os.environ['TOKEN']}/{own}"), os.environ.get(own.upper())
    [open(f"private/{name}").close() for name in os.listdir("private")]
    with DAG("second", schedule=None):
        BashOperator(task_id="t", bash_command=own, env={"A": os.environ["TOKEN"]}, pool=Variable.get("pool"))
"""


@pytest.fixture(scope="module")
def cached(new_project):
    project = new_project().write(
        {
            "dags/leaky.py": healthy("leaky", LEAKY),
            "dags/fails.py": healthy(
                "fails", "import os; print(os.environ['LOGIN']); int(os.environ['TOKEN'])"
            ),
            "test_corpus.py": "def test_corpus(dag_corpus): assert dag_corpus.dags",
            ".env": DOTENV,
            f"private/{MARK}-name": "",
            ".pytest_cache/d/windtunnel/0123456789abcdef": f"as 0.2.0 wrote it: {MARK}",
        }
    )
    first = project.smoke("--airflow-cache", "-v", env=ENVIRON)
    return project, first


def stored(project):
    return [path for path in (project.path / ".pytest_cache").rglob("*") if path.is_file()]


def test_no_value_stands_there_in_any_spelling(cached):
    project, _ = cached
    everything = b"".join(bytes(path) + path.read_bytes() for path in stored(project))
    assert MARK.encode() not in everything.lower()
    for text in (DOTENV, *ENVIRON.values(), *(f"{name}={value}" for name, value in ENVIRON.items())):
        digest = hashlib.sha256(text.encode())
        for spelling in (
            base64.b64encode(text.encode())[:12],
            digest.hexdigest()[:12].encode(),
            digest.digest()[:8],
        ):
            assert spelling not in everything


def test_the_same_inputs_open_it_and_give_the_same_report(cached):
    project, first = cached
    second = project.smoke("--airflow-cache", "-v", env=ENVIRON)
    assert "(2 reused from the cache)" in second.output, second
    assert second.failures == first.failures
    assert f"{MARK}-pool" not in second.output


def test_it_is_private_and_ignored_by_git(cached):
    project, _ = cached
    folder = project.path / ".pytest_cache/d/windtunnel"
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (folder, *folder.iterdir())} == {0}
    assert (folder / ".gitignore").read_text() == "*\n"
