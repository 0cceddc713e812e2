"""The checks that quote what a Dag says never show or store what a Variable said."""

from checks.spellings import Spelling

SECRET = "s3cr3t_value"
BODY = """
    secret = Variable.get('name')
    BashOperator(task_id='name', bash_command='{{ ' + secret + ' }}', env={secret: secret + '.sh'})
    BashOperator(task_id='filter', bash_command='{{ ds | ' + secret + ' }}')
    PythonOperator(task_id='pull', python_callable=lambda ti: ti.xcom_pull(secret, key=secret))
    PythonOperator(task_id='extra', python_callable=lambda table: 1, op_kwargs={secret: 1})
    BranchPythonOperator(task_id='branch', python_callable=lambda: secret)
    TriggerDagRunOperator(task_id='trigger', trigger_dag_id=secret)
    ExternalTaskSensor(task_id='wait', external_dag_id='orders', external_task_id=secret)
    EmptyOperator(task_id='varies', doc_md=secret + str(time.time()))
    logging.error('failed with %s', secret)
"""
FROM_ENVIRON = "logging.error('failed with %s', os.environ['AIRFLOW_VAR_NAME'])"


def test_no_finding_holds_a_variables_value(project):
    before = "import logging, os, time"
    waiting = "schedule=[Asset(Variable.get('name'))]"
    project.write(
        {
            "dags/orders.py": Spelling(None, BODY, dag=waiting, before=before).file("orders").encode(),
            "dags/direct.py": Spelling(None, FROM_ENVIRON, before=before).file("direct").encode(),
            "test_stored.py": f"""
                def test_stored(dag_corpus):
                    assert {SECRET[::-1]!r}[::-1] not in repr([file.findings for file in dag_corpus.folder.files])
            """,
        }
    )
    run = project.smoke("-v", env={"AIRFLOW_VAR_NAME": SECRET})
    assert run.outcomes["test_templates_render"] == run.outcomes["test_callables_can_run"] == "failed"
    assert run.outcomes["test_stored"] == "passed", run.output
    assert run.output.count("failed with <Variable name>") == 2
    assert "differs between parses" in run.output
    assert SECRET not in run.output
