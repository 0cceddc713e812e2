"""What changes no behaviour gives an empty plan."""

from plan.history import commit, git, run_plan

from support import source

BEFORE = """
import glob, os, pathlib, random, uuid
from common import text

HERE = os.path.dirname(__file__)
STAMP = datetime.now().isoformat()

class Own(BaseOperator):
    template_fields = ("sql",)
    template_fields_renderers = {"sql": "sql"}

    def __init__(self, sql, **kwargs):
        super().__init__(**kwargs)
        self.sql = sql

def notify(context):
    print("failed", STAMP)

def work(**context):
    return text.shout('a', HERE)

with DAG("noisy", schedule=timedelta(hours=1), start_date=datetime.now() - timedelta(days=2), catchup=True,
         default_args={"on_failure_callback": notify}, tags=["a", "b", "c"], on_failure_callback=notify):
    BashOperator(task_id="sets", bash_command="echo " + ",".join({"a", "b", "c", "d", "e", "f"}))
    BashOperator(task_id="chance", bash_command=f"echo {uuid.uuid4()} {random.random()} {{{{ macros.uuid.uuid4() }}}}")
    BashOperator(task_id="paths", bash_command=f"ls {HERE} {os.getcwd()} {os.environ['AIRFLOW_HOME']} LITERAL")
    BashOperator(task_id="listing", bash_command=f"cat {glob.glob(HERE + '/data/*')}")
    BashOperator(task_id="entries", bash_command=f"cat {[path.name for path in pathlib.Path(HERE).glob('data/*')]}")
    BashOperator(task_id="layout", bash_command="run  --day {{ds}}")
    BashOperator(task_id="environment", bash_command="env", env={**os.environ, "A": "1"})
    Own(task_id="query", sql="select a, b from t where c = '{{ ds }}'")
    PythonOperator(task_id="work", python_callable=work, op_kwargs={"thing": object(), "when": datetime.now()})

    @task(retries=2)
    def each(number):
        return number

    each.expand(number=[1, 2])
"""
REWORDINGS = {
    "from common import text": "from tools.words import shout\n\nUNUSED = datetime.now()\n",
    "text.shout('a', HERE)": 'shout(\n        "a",  # a comment\n        HERE,\n    )',
    "def work(**context):": 'def do_work(**context: object) -> str:\n    """A docstring."""',
    "python_callable=work": "python_callable=do_work, retries=0",
    'print("failed", STAMP)': '# Another comment.\n    print(f"failed", STAMP)',
    "run  --day {{ds}}": "# why\\nrun --day {{ ds }}\\n",
    "select a, b from t": "select a,\\n  b -- why\\nfrom t {# how #}",
    '["a", "b", "c"]': '["c", "b", "a"]',
    "def each(number):": 'def each(number):\n        """Documents the task."""',
}
SHOUT = "def shout(*words):\n    return str(words).upper()\n"


def test_comments_layout_moves_the_clock_and_the_checkouts_path_change_nothing(new_project):
    project = new_project()
    # As in a container, where the checkout lies at the path that production has.
    before = source(BEFORE).replace("LITERAL", f"{project.path}/dags")
    data = {f"dags/data/{name}": name for name in ("m", "z", "a", "q")}
    commit(project, {"dags/noisy.py": before, "dags/common/text.py": SHOUT, **data})
    after = before
    for old, new in REWORDINGS.items():
        assert old in after
        after = after.replace(old, new)
    git(project, "rm", "-q", "dags/noisy.py", "dags/common/text.py")
    project.write({"dags/moved.py": after, "dags/tools/words.py": SHOUT, "README.md": "Hello"})
    plan = run_plan(project).plan
    assert plan == "Plan: 0 added, 0 changed, 0 removed", plan
