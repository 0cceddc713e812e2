"""Airflow 3.4's loops, and its row for each try."""

from datetime import timedelta

from running.kit import boom, new_dag, since, step, task, task_group

pytestmark = since(3, 4)


def counting(until=None, max_iterations=3):
    """A loop that counts up by ten, and a task after it that reads all its values."""

    @task_group
    def count():
        @task
        def add(*, loop):
            return (loop.previous or 0) + 10

        add()

    with new_dag() as dag:
        loop = count.loop(max_iterations=max_iterations, until=until)
        loop >> step("after", lambda ti=None: list(ti.xcom_pull(task_ids="count.add")))
    return dag


def enough(*, loop):
    return loop.result >= 20


def test_each_iteration_of_a_loop_has_a_result_of_its_own(run_dag):
    result = run_dag(counting(enough))
    assert result
    assert result.order == ["count.add@1", "count.enough@1", "count.add@2", "count.enough@2", "after"]
    assert result.xcoms == {"count.add": [10, 20], "after": [10, 20]}
    second = result["count.add@2"]
    assert (second.iteration, second.map_index, second.xcom) == (2, -1, 20)


def test_a_loop_that_never_meets_its_condition_fails(run_dag):
    result = run_dag(counting(enough, max_iterations=1))
    assert not result
    assert "max_iterations=1" in str(result["count.enough@1"].error)


def test_a_stub_answers_for_one_iteration_or_for_the_condition(run_dag):
    result = run_dag(counting(enough), stub={"count.add@2": 1, "count.enough": False, "count.enough@3": True})
    assert result.xcoms["after"] == [10, 1, 11]


def test_a_mapped_task_in_a_loop_has_an_iteration_and_an_index(run_dag):
    @task_group
    def batch():
        @task
        def scale(value, *, loop, ti):
            return [ti.map_index, value * loop.index]

        scale.expand(value=[1, 2])

    with new_dag() as dag:
        batch.loop(max_iterations=2)
    result = run_dag(dag)
    assert result["batch.scale@2[1]"].xcom == [1, 4]
    assert result.xcoms["batch.scale"] == [[0, 1], [1, 2], [0, 2], [1, 4]]


def test_a_task_of_a_loop_runs_alone_in_the_iteration_given(run_task):
    add = counting().get_task("count.add")
    assert run_task(add).xcom == 10
    assert run_task(add, iteration=3, xcoms={("count.add", "return_value"): 20}).xcom == 30


def test_run_ti_takes_a_loops_latest_iteration(dag_maker):
    @task_group
    def count():
        step("add", lambda *, loop: loop.index)

    with dag_maker():
        count.loop(max_iterations=2)
    run = dag_maker.create_dagrun()
    for task_id in ("count.add", "count.__loop_gate"):
        dag_maker.run_ti(task_id, run)
    assert dag_maker.run_ti("count.add", run).region_index == 2


def test_a_result_has_the_xcoms_of_the_last_try_only(run_dag):
    def flaky(ti=None):
        ti.xcom_push(f"try {ti.try_number}", True)
        if ti.try_number == 1:
            boom()

    with new_dag() as dag:
        step("flaky", flaky, retries=1, retry_delay=timedelta(hours=1))
    flaked = run_dag(dag)["flaky"]
    assert (flaked.xcoms, flaked.tries) == ({"try 2": True}, 2)
