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


def write_folder(folder: Path, files: int, extra_import: str = "") -> None:
    chance = random.Random(files)
    folder.mkdir(parents=True)
    (folder / "shared.py").write_text(HELPER)
    for number in range(files):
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
