import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

ITEM = "test_tasks_fit_together"
ALERTING = "schedule=None, on_failure_callback=print"
ONE_HOUR = "schedule=None, dagrun_timeout=timedelta(hours=1)"
UPLOAD = """
    class Upload(BaseOperator):
        def __init__(self, ftp_conn_id=None, project_id=None, **kwargs):
            super().__init__(**kwargs)
"""


def bash(name, more=""):
    return f"BashOperator(task_id={name!r}, bash_command='true', {more})"


def sensor(arguments):
    return f"task.sensor(lambda: True, task_id='wait', {arguments})()"


def defaults(text):
    return f"schedule=None, default_args={text}"


def last_task(body):
    return f"@task(trigger_rule='all_done')\ndef last(dag_run=None):\n    {body}\n{bash('work')} >> last()"


CLEANUP = bash("work") + " >> " + bash("stop", "trigger_rule='all_done'")
WARNING = {
    "cleanup_is_last": Spelling("task 'stop' of Dag 'cleanup_is_last' ends the run", CLEANUP, ALERTING),
    "cleanup_before_an_end_marker": Spelling(
        "'stop'", CLEANUP + " >> EmptyOperator(task_id='end')", ALERTING
    ),
    "function_is_last": Spelling("'last'", last_task("print('done')"), ALERTING),
    "retry_after_the_run": Spelling(
        "is never retried", bash("t", "retries=1, retry_delay=timedelta(hours=1)"), ONE_HOUR
    ),
    "retry_of_many_tasks": Spelling(
        "with 1 more of its tasks",
        bash("a") + "\nBashOperator.partial(task_id='b').expand(bash_command=['true'])",
        ONE_HOUR + ", default_args={'retries': 1, 'retry_delay': timedelta(hours=2)}",
    ),
    "task_outlasts_the_run": Spelling(
        "never reaches its execution_timeout of 2:00:00",
        bash("t", "execution_timeout=timedelta(hours=2)"),
        ONE_HOUR,
    ),
    "sensor_outlasts_the_run": Spelling("never reaches its timeout", sensor("timeout=7200"), ONE_HOUR),
    "rescheduled_sensor": Spelling(
        "waits for up to 7 days", sensor("mode='reschedule', execution_timeout=timedelta(hours=1)")
    ),
    "sensor_that_is_cut_short": Spelling(
        "ends each try", sensor("timeout=7200, execution_timeout=timedelta(minutes=5)")
    ),
    "swapped_letters": Spelling("Did you mean 'retries'?", bash("t"), defaults("{'retires': 3}")),
    "singular": Spelling("Did you mean 'retries'?", bash("t"), defaults("{'retry': 3}")),
    "short_word": Spelling("'on_failure_callback'?", bash("t"), defaults("{'on_fail_callback': print}")),
    "timeout_without_a_sensor": Spelling("'execution_timeout'?", bash("t"), defaults("{'timeout': 60}")),
    "argument_of_an_operator": Spelling(
        "'ftp_conn_id'?", "Upload(task_id='t')", defaults("{'ftp_con_id': 'a'}"), UPLOAD
    ),
    "default_of_a_group": Spelling(
        "'depends_on_past'?", "with TaskGroup('g', default_args={'depend_on_past': True}): " + bash("t")
    ),
    "empty_group": Spelling(
        "task 'b' of Dag 'empty_group' does not wait for 'a'",
        f"{bash('a')} >> TaskGroup('checks') >> {bash('b')}",
        applies=not ON_3,
    ),
    "empty_groups_between_groups": Spelling(
        "does not wait for 'first.a'",
        f"with TaskGroup('first') as first: {bash('a')}\nwith TaskGroup('last') as last: {bash('b')}\n"
        "first >> TaskGroup('one') >> TaskGroup('two') >> last",
        applies=not ON_3,
    ),
}
SILENT = {
    "cleanup_without_a_callback": fine(CLEANUP),
    "teardown": fine(f"{bash('work')} >> {bash('stop')}.as_teardown()", dag=ALERTING),
    "another_task_sees_the_failure": fine(
        f"""{bash("work")} >> [{bash("stop", "trigger_rule='all_done'")}, EmptyOperator(task_id='ok')]""",
        dag=ALERTING,
    ),
    "watcher": fine(
        f"""{bash("work")} >> [{bash("stop", "trigger_rule='all_done'")}, {bash("w", "trigger_rule='one_failed'")}]""",
        dag=ALERTING,
    ),
    "optional_first_step": fine(f"{CLEANUP} >> {bash('publish')}", dag=ALERTING),
    "last_task_raises": fine(last_task("if not sys.argv: raise ValueError"), dag=ALERTING),
    "last_task_reads_states": fine(last_task("print(dag_run.get_task_instances())"), dag=ALERTING),
    "retry_within_the_run": fine(bash("t", "retries=9, retry_delay=timedelta(minutes=30)"), dag=ONE_HOUR),
    "delay_without_retries": fine(bash("t", "retry_delay=timedelta(hours=2)"), dag=ONE_HOUR),
    "sensor_with_both_limits": fine(
        sensor("mode='reschedule', timeout=7200, execution_timeout=timedelta(minutes=5)")
    ),
    "sensor_that_is_retried": fine(sensor("timeout=7200, retries=3, execution_timeout=timedelta(hours=1)")),
    "sensor_with_the_default_limit": fine(sensor("poke_interval=5"), dag=ONE_HOUR),
    "keys_of_other_operators": fine(
        "Upload(task_id='t')",
        dag=defaults("{'http_conn_id': 'a', 'provide_context': True, 'email_on_success': True, 'team': 1}"),
        before=UPLOAD,
    ),
    "key_that_is_passed_by_hand": fine(
        "Upload(task_id='t', project_id='a')", dag=defaults("{'project': 'a'}"), before=UPLOAD
    ),
    "slip_that_only_repeats_the_default": fine(bash("t"), dag=defaults("{'depend_on_past': False}")),
    "key_of_a_function": fine("task(lambda retry: 1, task_id='t')()", dag=defaults("{'retry': 3}")),
    "empty_group_that_airflow_bridges": fine(
        f"{bash('a')} >> TaskGroup('checks') >> {bash('b')}", applies=ON_3
    ),
    "empty_group_beside_a_dependency": fine(
        f"a, b = {bash('a')}, {bash('b')}\na >> TaskGroup('checks') >> b\na >> b"
    ),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    return Verdicts(new_project(), ITEM, WARNING, SILENT)


@each(WARNING)
def test_a_setting_without_its_effect_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)
