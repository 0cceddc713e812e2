from datetime import timedelta

import pytest
from running.kit import (
    BashOperator,
    Deferring,
    LatestOnlyOperator,
    PythonSensor,
    TriggerDagRunOperator,
    boom,
    new_dag,
    since,
    step,
    task,
    task_group,
    variable_or,
)

from pytest_windtunnel.matchers import failed, succeeded


def test_only_the_named_tasks_run_for_real(run_dag):
    with new_dag() as dag:
        total = task(task_id="total")(lambda rows, other: [sum(rows), other["any"]["key"] + 1])
        total(step("extract", boom), step("other", boom)) >> step("load", boom)

    result = run_dag(dag, only=["total"], stub={"extract": [1, 2]})

    assert result == {
        "extract": succeeded([1, 2]),
        "other": succeeded(),
        "total": succeeded([3, 2]),
        "load": succeeded(),
    }
    assert run_dag(dag, only=["load"], stub={"*": None})["load"] == failed(ValueError)
    assert run_dag(dag, only=["*"], stub={"[eol]*": [4]})["total"] == failed(TypeError)


def test_a_wrong_key_is_refused(run_dag):
    with new_dag() as dag:
        step("load")

    with pytest.raises(ValueError, match="only: 'lod' matches no task"):
        run_dag(dag, only=["lod"])
    with pytest.raises(TypeError, match="only takes a list"):
        run_dag(dag, only="load")


def test_a_dry_run_lets_everything_through_and_runs_no_code(run_dag):
    called = []
    hooks = dict.fromkeys(
        ("on_success_callback", "on_execute_callback", "pre_execute"), lambda context: called.append(1)
    )
    with new_dag(schedule="@daily") as dag:
        gates = [
            LatestOnlyOperator(task_id="latest"),
            task.branch(task_id="branch")(boom)(),
            task.short_circuit(task_id="circuit")(boom)(),
            PythonSensor(task_id="sensor", python_callable=boom, mode="reschedule"),
            Deferring(task_id="deferring"),
            TriggerDagRunOperator(task_id="trigger", trigger_dag_id="elsewhere", wait_for_completion=True),
        ]
        gates >> step("left", boom, pool="only_in_production", **hooks)
        gates >> step("right", boom, retries=3, retry_delay=timedelta(days=1))

    result = run_dag(dag, scheduled="2025-03-01", only=[])

    assert set(result.states.values()) == {"success"}
    assert len(result.order) == 8
    assert called == []


def test_a_stand_in_is_mapped_over_once(run_dag):
    def needs(table, rows, ds=None):
        raise AssertionError

    @task_group
    def each(name):
        task(task_id="inner")(lambda name: name)(name)

    with new_dag() as dag:
        files = step("files", boom)
        counted = task(task_id="count")(lambda name: 1 / 0).expand(name=files)
        again = task(task_id="again")(lambda name: 1 / 0).expand(name=counted)
        task(task_id="total")(lambda counts: len(list(counts)))(again)
        task(task_id="changed")(lambda x: x).expand(x=files.map(lambda file: file["name"].upper()))
        task(needs).expand_kwargs(step("arguments", boom))
        BashOperator.partial(task_id="command").expand_kwargs(step("commands", boom))
        each.expand_kwargs(step("groups", boom))

    result = run_dag(dag, only=["total"])

    assert result
    assert result["total"].xcom == 1
    mapped = ["again[0]", "changed[0]", "command[0]", "count[0]", "each.inner[0]", "needs[0]"]
    assert sorted(key for key in result if "[" in key) == mapped


def test_templates_read_into_stand_ins_and_lookups_get_placeholders(run_dag, airflow_variables):
    airflow_variables({"region": "eu"})
    templates = {
        "{{ ti.xcom_pull('find')['rows'][0].id }}": "placeholder__find_rows_0_id__",
        "{{ ti.xcom_pull(task_ids='find', key='count') | int + 1 }}": "2",
        "{{ [ti.xcom_pull('find').end - 1, ti.xcom_pull('find').start] | max }}": "placeholder__find_start__",
        "{% for key, value in ti.xcom_pull('find').items() %}x{% endfor %}": "x",
        "{{ macros.json.loads(ti.xcom_pull('find')).id }}": "placeholder__find_id__",
        "{{ var.value.region }} {{ var.value.get('zone', 'a') }}": "eu a",
        "{{ var.value.bucket }}": "placeholder__bucket__",
        "{{ var.json.limits.rows.most }}": "placeholder__limits_rows_most__",
        "{{ conn.db.port }} {{ conn.db.extra_dejson.role }}": "1 placeholder__role__",
    }
    with new_dag() as dag:
        found = step("find", boom, multiple_outputs=True)
        found >> BashOperator(task_id="use", bash_command="|".join(templates), env={"ID": found["id"]})

    result = run_dag(dag, only=[])

    assert result
    assert result["use"].rendered["bash_command"].split("|") == list(templates.values())
    assert result["use"].rendered["env"] == {"ID": "placeholder__find_id__"}


def test_a_dry_run_still_fails_a_broken_template_and_a_real_task_gets_no_placeholder(run_dag):
    with new_dag() as dag:
        BashOperator(task_id="typo", bash_command="{{ dss }}")
        BashOperator(task_id="real", bash_command="{{ var.value.bucket }}")
        step("reader", lambda: variable_or("bucket", "none"))

    result = run_dag(dag, only=["rea*"])

    assert result == {
        "typo": failed(match="dss"),
        "real": failed(match="bucket"),
        "reader": succeeded("none"),
    }


@since(3, 4)
def test_a_loop_of_stand_ins_ends_after_one_iteration(run_dag):
    @task_group
    def refine():
        step("improve", boom)

    with new_dag() as dag:
        refine.loop(until=lambda: False, max_iterations=5)

    result = run_dag(dag, only=[])

    assert result
    assert [key for key in result if "improve" in key] == ["refine.improve@1"]
