import zipfile

import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

from support import healthy

ITEM = "test_dag_version_is_stable"
EMPTY = "EmptyOperator(task_id='t')"
HELPERS = {
    "dags/shared/clock.py": """
        import uuid
        from datetime import date, datetime, timedelta, timezone
        from time import time

        def hours_back(hours):
            return datetime.now(timezone.utc) - timedelta(hours=hours)

        def first_of_month():
            return datetime.combine(date.today().replace(day=1), datetime.min.time())

        def stamp():
            return int(time()) // 86400

        def token():
            return uuid.uuid4().hex
    """,
    "dags/shared/tables.py": """
        def unique(names):
            return list(set(names))
    """,
}
UNSTABLE = {
    "now_through_a_helper": Spelling(
        "start_date of Dag",
        EMPTY,
        dag="schedule='@daily', start_date=hours_back(48)",
        before="from shared.clock import hours_back",
    ),
    "month_in_default_args": Spelling(
        "start_date of",
        "EmptyOperator(task_id='t', start_date=first_of_month())",
        before="from shared.clock import first_of_month",
    ),
    "today_in_a_param": Spelling(
        "params.as_of of Dag",
        EMPTY,
        dag="schedule=None, params={'as_of': Param(pendulum.today().to_date_string())}",
        before="import pendulum",
    ),
    "day_in_a_nested_field": Spelling(
        "env of task 't'",
        "BashOperator(task_id='t', bash_command='true', env={'DAY': str(clock.stamp())})",
        before="from shared import clock",
    ),
    "year_in_the_description": Spelling(
        "description of Dag",
        EMPTY,
        dag="schedule=None, description=time.strftime('%Y')",
        before="import time",
    ),
    "uuid_in_a_taskflow_argument": Spelling(
        "op_args of task",
        "task(lambda name: name, task_id='t')(token())",
        before="from shared.clock import token",
    ),
    "name_of_a_temporary_file": Spelling(
        "doc_md of task", "EmptyOperator(task_id='t', doc_md=tempfile.mktemp())", before="import tempfile"
    ),
    "random_choice_of_queue": Spelling(
        "queue of task", "EmptyOperator(task_id='t', queue=random.choice('abc'))", before="import random"
    ),
    "random_task_id": Spelling(
        "the set of task ids", "EmptyOperator(task_id=token())", before="from shared.clock import token"
    ),
    "set_joined_in_a_command": Spelling(
        "bash_command of task",
        "BashOperator(task_id='t', bash_command=' '.join(TABLES))",
        before="TABLES = {'orders', 'refunds', 'carts', 'stock', 'vendors'}",
    ),
    "set_from_a_helper_chained": Spelling(
        "downstream_task_ids of task",
        """
        last = EmptyOperator(task_id='start')
        for name in unique('abcdef'):
            last = last >> EmptyOperator(task_id=name)
        """,
        before="from shared.tables import unique",
    ),
    **{
        name: Spelling("doc_md of task", f"EmptyOperator(task_id='t', doc_md=str({value}))", before=before)
        for name, (value, before) in {
            "pair_of_names": ("PAIR", "PAIR = {'a', 'b'}"),
            "member_popped": ("set('ab').pop()", ""),
            "keys_subtracted": ("[*({'a': 1, 'b': 2}.keys() - {}.keys())]", ""),
            "set_filled_in_a_loop": ("list(SEEN)", "SEEN = set()\nfor name in 'ab': SEEN.add(name)"),
            "sets_joined_by_a_library": (
                "[name for name in functools.reduce(operator.or_, [{'a'}, {'b'}])]",
                "import functools, operator",
            ),
            "set_of_dates": ("frozenset({datetime(2024, 1, 1), datetime(2024, 1, 2)})", ""),
            "first_digits_of_a_hash": ("str(abs(hash('orders')))[:4]", ""),
            "id_of_an_object": ("id(datetime)", ""),
        }.items()
    },
    "hash_of_a_name": Spelling(
        "priority_weight of task", "EmptyOperator(task_id='t', priority_weight=hash('orders') % 1000)"
    ),
    "function_in_a_dataclass": Spelling(
        "op_kwargs of task",
        "PythonOperator(task_id='t', python_callable=print, op_kwargs={'rank': Rank(lambda: 1)})",
        before="from dataclasses import make_dataclass; Rank = make_dataclass('Rank', ['score'])",
    ),
    "object_in_an_f_string": Spelling(
        "doc_md of task", "EmptyOperator(task_id='t', doc_md=f'Uses {Client()}')", before="class Client: ..."
    ),
}
# Each has an innocent reading, draw and set on line 2, and the guilty one on line 3.
INNOCENT = "import random, uuid; datetime.now(), uuid.uuid4(), list({'x', 'y', 'north'})\n"
BLAMED = {
    name: Spelling(
        words, "EmptyOperator(task_id='t', doc_md=str(value))", before=f"{INNOCENT}value = {guilty}"
    )
    for name, (words, guilty) in {
        "one_of_two_clocks": ("reads the clock at dags/one_of_two_clocks.py:3", "(lambda: datetime.now())()"),
        "one_of_two_draws": (
            "draws a random value at dags/one_of_two_draws.py:3",
            "str(uuid.uuid4()).upper()",
        ),
        "the_modules_dice": ("draws a random value", "(lambda: random.random())()"),
        "one_of_two_sets": (
            "depends on the hash seed at dags/one_of_two_sets.py:3",
            "'-'.join({'north', 'south', 'east', 'west'})",
        ),
    }.items()
}
STABLE = {
    "clock_only_logged": fine(EMPTY, before="import logging; logging.info('%s', datetime.now())"),
    "seeded_random": fine(
        "EmptyOperator(task_id='t', retries=random.Random('t').randint(1, 9))", before="import random"
    ),
    "sets_that_airflow_sorts": fine(
        "for name in NAMES: EmptyOperator(task_id=name)",
        dag="schedule=None, tags=list(NAMES)",
        before="NAMES = {'north', 'south', 'east', 'west'}",
    ),
    "set_of_numbers": fine("EmptyOperator(task_id='t', doc_md=str([list({1, 2, 3}), hash(7)]))"),
    "set_as_a_set": fine(
        "EmptyOperator(task_id='t', doc_md=str([max(x for x in NAMES), isinstance(NAMES, set), NAMES == {*'ab'}]))",
        before="NAMES = {'a', 'b'}",
    ),
    "text_like_an_address": fine("BashOperator(task_id='t', bash_command='echo at 0x7f00deadbeef')"),
    "tap_kept_in_a_class": fine(
        "EmptyOperator(task_id='t', doc=str(Clock().convert(0).tm_year))",
        before="import time\nclass Clock:\n    convert = time.gmtime",
    ),
}
COUNT = "open(__file__ + '.count', 'a').write('.')\n"
NO_SUSPECTS = {
    "clock_and_set_in_a_task": fine(
        """
        @task
        def work():
            return hours_back(1), ','.join({'a', 'b'})
        work()
        """,
        before=COUNT + "from shared.clock import hours_back",
    ),
    "set_only_searched_or_sorted": fine(
        "EmptyOperator(task_id='t', doc=str(sorted(NAMES)), retries=int('a' in NAMES))",
        before=COUNT + "NAMES = {'a', 'b', 'c'}",
    ),
    "only_logging": fine(EMPTY, before=COUNT + "import logging; logging.getLogger('x').warning('parsed')"),
}
NEW_ID = {
    "dated_dag_id": Spelling(
        "the ids of this file's Dags differ",
        f"with DAG(f'd{{datetime.now():%Y%m%d}}', schedule=None): {EMPTY}",
        dag=None,
    )
}


@pytest.fixture(scope="module")
def folder(new_project):
    return new_project()


@pytest.fixture(scope="module")
def verdicts(folder):
    return Verdicts(folder, ITEM, UNSTABLE, STABLE, NO_SUSPECTS, NEW_ID, BLAMED, files=HELPERS)


@each(UNSTABLE)
def test_a_field_that_varies_fails_where_airflow_has_versions_and_warns_before(verdicts, name):
    (verdicts.assert_fails if ON_3 else verdicts.assert_warns)(name)


def test_a_dag_id_that_varies_fails_on_every_airflow(verdicts):
    verdicts.assert_fails("dated_dag_id")


def test_the_finding_shows_both_values_and_the_line_that_reads_the_clock(verdicts):
    text = verdicts.failed("now_through_a_helper") + verdicts.warned("now_through_a_helper")
    assert "one parse: '20" in text
    assert "another:   '20" in text
    assert "reads the clock at dags/shared/clock.py:6" in text
    assert text.count("differs between parses") == 1


@each(BLAMED)
def test_only_the_place_that_made_the_difference_is_blamed(verdicts, name):
    lines = (verdicts.failed(name) + verdicts.warned(name)).splitlines()
    assert [line.strip() for line in lines if "The import" in line] == [f"The import {BLAMED[name].says}"]


@each(STABLE)
def test_a_suspect_whose_dag_stays_the_same_passes(verdicts, name):
    verdicts.assert_silent(name)


@each(NO_SUSPECTS)
def test_a_file_that_cannot_vary_is_parsed_once(verdicts, folder, name):
    assert folder.read(f"dags/{name}.py.count") == "."


def test_a_helper_that_a_conftest_has_imported_varies_all_the_same(project):
    helper = (
        "import datetime\nNAMES = list({'a', 'b'})\nNOW = str(datetime.datetime.now())\ndef fetch(): 1 / 0"
    )
    conftest = "import sys; sys.path.append('dags'); import shared; shared.fetch = lambda: 'text'"
    dag = "schedule=None, description=shared.NOW + shared.fetch(), doc_md=shared.NAMES[0]"
    project.write(
        {"conftest.py": conftest, "dags/shared.py": helper, "dags/a.py": healthy("a", "import shared", dag)}
    )
    output = project.smoke(f"::smoke::{ITEM}").output
    assert "depends on the hash seed at dags/shared.py:2" in output


def test_a_harmless_reading_costs_no_further_process_and_a_remembered_one_is_still_found(project):
    log = "import os; print(os.getpgrp(), file=open(__file__ + '.parses', 'a'))\n"
    project.write(
        {
            "site-packages/memo.py": "import datetime as d, functools\nnow = functools.cache(lambda: d.datetime.now())",
            "dags/harmless.py": healthy(
                "harmless",
                log
                + "def day(when=datetime.now()): ...\nlist({'a', 'b'})\nimport multiprocessing; multiprocessing.Lock()",
            ),
            "dags/remembers.py": healthy(
                "remembers", "import memo", "schedule=None, description=str(memo.now())"
            ),
            "dags/stashes.py": healthy(
                "stashes",
                "import os; os.environ.setdefault('BEGUN', str(datetime.now()))",
                "schedule=None, description=os.environ['BEGUN']",
            ),
            "site-packages/keeper.py": "KEPT = {}\ndef first(value): return KEPT.setdefault('value', value)",
            **{
                f"dags/{name}.py": healthy(name, "import keeper, uuid", f"schedule=None, {argument}")
                for name, argument in {
                    "kept_text": "description=keeper.first(str(datetime.now()))",
                    "kept_date": "start_date=keeper.first(datetime.now())",
                    "kept_id": "description=keeper.first(uuid.uuid4().hex)",
                }.items()
            },
            "site-packages/counter.py": "import itertools; numbers = itertools.count()",
            "dags/counts.py": healthy(
                "counts",
                "import counter; datetime.now()",
                "schedule=None, description=str(next(counter.numbers))",
            ),
            "dags/first_time.py": healthy(
                "first_time",
                "import counter; now = datetime.now(); text = 'later' if next(counter.numbers) else now.strftime('%A')",
                "schedule=None, description=text",
            ),
            "dags/only_once.py": healthy(
                "only_once", "import os; datetime.now(); hasattr(os, 'seen') and os._exit(1); os.seen = True"
            ),
        }
    )
    run = project.smoke("-k", "version or integrity", env={"PYTHONPATH": "site-packages"})
    assert len(set(project.read("dags/harmless.py.parses").split())) == 1
    assert "description of Dag 'remembers' differs" in run.output
    assert "description of Dag 'stashes' differs" in run.output
    assert "description of Dag 'kept_text' differs" in run.output
    assert "start_date of Dag 'kept_date' differs" in run.output
    assert "description of Dag 'kept_id' differs" in run.output
    assert "description of Dag 'first_time' differs" in run.output
    # Each further import in one process counts on, but production has a new process for each parse.
    assert "counts" not in run.output
    assert "only_once" not in run.output
    assert "harmless.py" not in run.output


def test_the_search_for_a_line_ends_once_one_explains_the_difference(project):
    before = "import os; print(os.getpgrp(), file=open('parses', 'a'))\n" + "datetime.now()\n" * 5
    dag = "schedule=None, description=str((lambda: datetime.now())())"
    run = project.write({"dags/a.py": healthy("a", before, dag)}).smoke(f"::smoke::{ITEM}")
    assert run.output.count("reads the clock at") == 1
    # The first parse, all sources moved, the control, the last source alone, and the control again.
    processes = project.read("parses").split()
    assert len(processes) == 5
    assert len(set(processes)) == 1


def test_a_set_in_a_zipped_dag_is_found(project):
    with zipfile.ZipFile(project.write({"dags/.keep": ""}).path / "dags" / "all.zip", "w") as archive:
        archive.writestr("a.py", healthy("a", "", "schedule=None, description=' '.join({'x', 'y'})"))
    assert "description of Dag 'a' differs" in project.smoke(f"::smoke::{ITEM}").output


def test_a_file_with_two_kinds_of_cause_has_both_reported(project):
    dag = "schedule=None, description=' '.join({'x', 'y'}), doc_md=str(datetime.now().microsecond)"
    output = project.write({"dags/a.py": healthy("a", "", dag)}).smoke(f"::smoke::{ITEM}").output
    assert "description of Dag 'a' differs" in output
    assert "doc_md of Dag 'a' differs" in output


def test_a_process_id_counts_only_if_it_reaches_the_dag(project):
    logs = healthy("logs", "import os; print(os.getpid(), file=open('parses', 'a'))")
    holds = healthy("holds", "import os", "schedule=None, description=str(os.getpid())")
    run = project.write({"dags/logs.py": logs, "dags/holds.py": holds}).smoke(f"::smoke::{ITEM}")
    assert "description of Dag 'holds' differs" in run.output
    assert len(project.read("parses").split()) == 1
