from pytest_windtunnel.checks.shared import dag_diff


def dag(*tasks, **fields):
    return {"tasks": [{"__var": task} for task in tasks], **fields}


def test_a_difference_is_told_in_words_and_a_shared_change_once():
    before = dag({"task_id": "a", "downstream_task_ids": ["b"]}, {"task_id": "b"}, {"task_id": "old"})
    after = dag(
        {"task_id": "a", "retry_delay": 60.0},
        {"task_id": "b", "partial_kwargs": {"retry_delay": {"__type": "timedelta", "__var": 60.0}}},
        {"task_id": "new", "downstream_task_ids": ["a"]},
        catchup=True,
    )
    assert dag_diff.diff(before, after).in_words() == [
        "task 'new' added",
        "task 'old' removed",
        "dependency new >> a added",
        "dependency a >> b removed",
        "Dag: catchup default to true",
        "tasks 'a', 'b': retry_delay default to 0:01:00",
    ]


def test_long_values_are_shown_where_they_differ():
    start = "spark-submit --master yarn --deploy-mode cluster --conf spark.executor.memory=8g"
    before = dag({"task_id": "a", "command": f"{start} --old", "sql": "SELECT 1\nFROM t\nWHERE a"})
    after = dag({"task_id": "a", "command": f"{start} --new", "sql": "SELECT 1\nFROM t\nWHERE b"})
    assert dag_diff.diff(before, after).in_words() == [
        "task 'a': command …nf spark.executor.memory=8g --old\" to …nf spark.executor.memory=8g --new\"",
        "task 'a': sql changed",
        "      SELECT 1",
        "      FROM t",
        "    - WHERE a",
        "    + WHERE b",
    ]


def test_a_new_param_is_one_change():
    after = dag(params=[["debug", {"default": False, "schema": {"type": "boolean"}}]])
    assert dag_diff.diff(dag(params=[]), after).in_words() == [
        "Dag: params.debug added",
        '    + {"default": false, "schema": {"type": "boolean"}}',
    ]


def test_a_param_whose_default_becomes_none_says_so():
    before = dag(params=[["day", {"default": "monday", "schema": {}}]])
    after = dag(params=[["day", {"default": None, "schema": {}}]])
    assert dag_diff.diff(before, after).in_words() == ['Dag: params.day.default "monday" to None']
