"""Changes that show in no Dag here. Each has `OLD` in it, and is named if its line says `# told`."""

import re

import pytest
from plan.history import commit, git, run_plan, section

from support import source

SETTINGS = """
import os

IS_PRODUCTION = "PRODUCTION" in os.environ
ANCHOR = "OLD"  # told
BUCKETS = {"here": "bucket", "production": "OLD"}  # told
PRODUCTION_ROLE = "OLD"  # told

def is_due():
    return ANCHOR

def page():
    print("OLD")  # told

def reordered():
    FIRST  # told
    SECOND

class Client:
    def used(self):
        return 1

    def unused(self):
        return "OLD"  # told
"""
STEADY = """
import textwrap
import settings
from settings import BUCKETS, Client, is_due

if settings.IS_PRODUCTION:
    from of_production import REGION
else:
    REGION = "here"

DOCS = textwrap.dedent("OLD words")

def make(name, command):
    return BashOperator(task_id=name, bash_command=command)

with DAG("steady", schedule=None, doc_md=DOCS, on_failure_callback=lambda context: 1) as dag:
    make("copy", f"cp {BUCKETS[os.getenv('STAGE', 'here')]} {REGION}").doc_md = "OLD"
    make("spaced", "run --all # OLD")
    PythonOperator(task_id="client", python_callable=lambda: Client().used())
    if settings.IS_PRODUCTION:
        PythonOperator(task_id="due", python_callable=is_due)
        make("hidden", "COMMAND")  # told
    make("first", "load first")
    make("second", "load second")

if __name__ == "__main__":
    print("OLD")
"""
DIFFERING = """
IS_PRODUCTION = "PRODUCTION" in os.environ
WORD = "OLD".lower()
LIMIT = "OLD"  # told

if "OLD":
    STEADY = 1 if IS_PRODUCTION else 2
    print(STEADY)

if IS_PRODUCTION:
    INSERTED  # told
    LATER = 1

def build():
    BashOperator(task_id="shown", bash_command=f"echo {WORD} OLD")
    if IS_PRODUCTION:
        BashOperator(task_id="hidden", bash_command=f"echo OLD {LIMIT}")  # told

with DAG("differing", schedule=None, description="OLD" if IS_PRODUCTION else None):  # told
    build()
"""
READER = """
import pathlib, yaml
here = pathlib.Path(__file__).parent
names = yaml.safe_load((here / "tables.yaml").read_text())["here"]
names += yaml.safe_load((here / "commented.yaml").read_text())
with DAG("reader", schedule=None, doc_md=(here / "reader.md").read_text()):
    for name in names:
        EmptyOperator(task_id=name)
    if "PRODUCTION" in os.environ:
        print("one")
        LOST
"""
FILES = {
    "dags/settings.py": SETTINGS.lstrip(),
    "dags/of_production.py": 'REGION = "OLD"  # told\n',
    "dags/steady.py": source(f"import os\n{STEADY}"),
    "dags/differing.py": source(f"import os\n{DIFFERING}"),
    "dags/reader.py": source(f"import os\n{READER}"),
    "dags/tables.yaml": "here: [a]\nproduction: [OLD]\n",
    "dags/commented.yaml": "- b  # OLD\n",
    "dags/reader.md": "OLD",
    "dags/__pycache__/reader.cpython-39.pyc": "OLD",
    "dags/unused/comment.sql": "SELECT 1 -- OLD",
    "dags/unused/docstring.py": '"""OLD"""\nA = 1\n',
    "dags/unused/changed.sql": "SELECT 'OLD'",
}
BEFORE = {
    "COMMAND": "load first",
    "FIRST": "open(1)",
    "SECOND": "close(1)",
    "LOST": "print('two')",
    "INSERTED": "pass",
}
AFTER = {
    "COMMAND": "load second",
    "OLD": "NEW",
    "FIRST": "close(1)",
    "SECOND": "open(1)",
    "LOST": "pass",
    "INSERTED": "import json; json.loads(str(STEADY))",
}
IDLE_FUNCTION = "def idle():\n    return 1\n"


def filled(words):
    return {name: re.sub("|".join(words), lambda word: words[word[0]], text) for name, text in FILES.items()}


@pytest.fixture(scope="module")
def not_compared(new_project):
    before = filled(BEFORE)
    before["dags/settings.py"] += IDLE_FUNCTION
    project = commit(new_project(), {**before, "dags/unused/deleted.sql": "SELECT 2"})
    after = filled(AFTER)
    after["dags/steady.py"] += IDLE_FUNCTION
    project.write(after)
    git(project, "rm", "-q", "dags/unused/deleted.sql")
    return section(run_plan(project, "-v").plan, "Not compared")


def test_the_lines_whose_effect_is_unknown_are_named_and_no_other(not_compared):
    expected = set()
    for name, text in FILES.items():
        for number, line in enumerate(text.splitlines(), start=1):
            if line.endswith("# told"):
                expected.add(f"{name}:{number}")
    assert set(re.findall(r"(dags/\S+:\d+)(?: \(.*\))?$", not_compared, re.MULTILINE)) == expected
    assert "dags/settings.py:4 (ANCHOR)" in not_compared


def test_a_line_that_went_is_named_by_its_place_at_the_base(not_compared):
    assert re.findall(r"(\S+):\d+ at the base", not_compared) == ["dags/reader.py"]


def test_data_is_named_unless_only_its_comments_changed(not_compared):
    assert re.findall(r"^ +(\S+\.(?:yaml|md))$", not_compared, re.MULTILINE) == ["dags/tables.yaml"]
    assert not_compared.endswith("is seen to use: 'dags/unused/changed.sql', 'dags/unused/deleted.sql'")
