"""Write healthy Dag folders of any size. The same arguments give the same bytes."""

import random
from pathlib import Path

HELPER = """\
from datetime import timedelta


def arguments(owner):
    return {"owner": owner, "retries": 3, "retry_delay": timedelta(minutes=10)}


def copy(table, ds=None):
    return f"{table}/{ds}"
"""
FILE = """\
from datetime import datetime
{extra_import}
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, chain, task, task_group
from shared import arguments, copy

with DAG(
    "feed_{number}",
    schedule={schedule!r},
    start_date=datetime(2025, 1, 1),
    catchup=False,
    default_args=arguments("{owner}"),
    params={{"target": "staging"}},
    tags=["{owner}"],
):
    TASKS = {tasks}
{body}
"""
CHAIN = """\
    command = "load {{ params.target }} {{ ds }}"
    chain(*[BashOperator(task_id=f"load_{n}", bash_command=command) for n in range(TASKS)])"""
FAN = """\
    copies = [PythonOperator(task_id=f"copy_{n}", python_callable=copy, op_args=[n]) for n in range(TASKS)]
    EmptyOperator(task_id="begin") >> copies"""
MAPPED = """\
    @task
    def find():
        return ["a", "b"]

    @task
    def handle(name):
        return name.upper()

    for _ in range(TASKS // 2):
        handle.expand(name=find())"""
GROUPS = """\
    @task_group
    def stage():
        pull = BashOperator(task_id="pull", bash_command="pull {{ run_id }}")
        pull >> PythonOperator(task_id="copy", python_callable=copy, op_kwargs={"table": "events"})

    chain(*[stage() for _ in range(TASKS // 2)])"""


def write_folder(folder: Path, imports: list[str]) -> None:
    """Writes one Dag file for each member of `imports`, which holds its further import statements."""
    chance = random.Random(len(imports))
    folder.mkdir(parents=True)
    (folder / "shared.py").write_text(HELPER)
    for number, extra_import in enumerate(imports):
        owner = f"unit_{number % 8}"
        (folder / owner).mkdir(exist_ok=True)
        source = FILE.format(
            extra_import=extra_import,
            number=number,
            schedule=chance.choice([None, "@daily", "@weekly", "0 */2 * * *", "30 6 * * 1"]),
            owner=owner,
            tasks=chance.randint(4, 24),
            body=(CHAIN, FAN, MAPPED, GROUPS)[number % 4],
        )
        (folder / owner / f"feed_{number}.py").write_text(source)


LIBRARY_IMPORTS = (
    "import pandas as pd",
    "import psycopg",
    "from airflow.providers.slack.hooks.slack_webhook import SlackWebhookHook",
    "from helpers.frames import clean",
    "from helpers.alerts import notify",
)
LIBRARY_HELPERS = {
    "__init__.py": "",
    "dates.py": (
        "from datetime import datetime\n\n\ndef day(moment=datetime.now()):\n    return moment.date()\n"
    ),
    "frames.py": "import pandas as pd\n\n\ndef clean(frame: pd.DataFrame):\n    return frame.dropna()\n",
    "alerts.py": (
        "from airflow.providers.slack.hooks.slack_webhook import SlackWebhookHook\n\n\n"
        "def notify(text):\n    SlackWebhookHook(slack_webhook_conn_id='slack').send(text=text)\n"
    ),
}
FACTORY = """\
from datetime import datetime
from pathlib import Path

import yaml
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG
from shared import arguments, copy

for path in sorted(Path(__file__).with_name("sources").glob("*.yaml")):
    source = yaml.safe_load(path.read_text())
    with DAG(
        path.stem,
        schedule="@daily",
        start_date=datetime(2025, 1, 1),
        default_args=arguments(source["owner"]),
        tags=list({"generated", source["owner"]}),
    ):
        for table in set(source["tables"]):
            names = {table, source["owner"]} - {"scratch"}
            PythonOperator(task_id=table, python_callable=copy, op_kwargs={"table": ".".join(names)})
"""


def write_library_folder(folder: Path) -> None:
    """30 files that share pandas, psycopg and Slack in varying subsets. A helper's unused default reads the clock."""
    chance = random.Random(0)
    imports = []
    for _ in range(30):
        lines = chance.sample(LIBRARY_IMPORTS, chance.randint(0, 4))
        imports.append("\n".join([*lines, "from helpers.dates import day"]))
    write_folder(folder, imports)
    (folder / "helpers").mkdir()
    for name, source in LIBRARY_HELPERS.items():
        (folder / "helpers" / name).write_text(source)


def write_factory_folder(folder: Path) -> None:
    """8 files, one of which makes 20 Dags from YAML, with sets in their arguments."""
    write_folder(folder, [""] * 7)
    (folder / "factory.py").write_text(FACTORY)
    (folder / "sources").mkdir()
    for number in range(20):
        tables = ", ".join(f"table_{table}" for table in range(8))
        (folder / "sources" / f"source_{number}.yaml").write_text(
            f"owner: unit_{number}\ntables: [{tables}]\n"
        )
