"""The export files' Variables, Connections and pools, as tasks and tests see them."""

import json

from support import IMPORTS

EXPORTS = {
    "variables": {"region": "sesame-opens", "of_shell": "seed", "of_fixture": "seed"},
    "connections": {"uri": "ftp://me:sesame-opens@one", "text": {"conn_type": "ftp", "host": "two"}},
    "pools": {"exported": {"slots": 1}},
}

TESTS = f"""
    {IMPORTS}
    import logging
    from airflow.hooks.base import BaseHook

    SECRET = "sesame" + "-opens"

    def look_up():
        logging.getLogger("team").warning("read %s", Variable.get("region"))
        first, second = map(BaseHook.get_connection, ("uri", "text"))
        found = [Variable.get("region"), first.password, first.host, second.host, Variable.get("of_shell")]
        assert found == [SECRET, SECRET, "one", "two", "shell"]
        return Variable.get("of_fixture")

    def test_with_no_fixture():
        logging.disable()
        assert look_up() == "seed"
        logging.disable(logging.NOTSET)

    def test_alone(run_task, render_task):
        assert run_task(task(look_up)()).xcom == "seed"
        assert render_task(BashOperator(task_id="b", bash_command="{{{{ var.value.region }}}}")).bash_command == SECRET

    def test_in_a_dag(dag_maker, airflow_variables):
        airflow_variables({{"of_fixture": "fixture"}})
        with dag_maker():
            task(pool="exported")(look_up)()
            BashOperator(task_id="b", bash_command="true {{{{ var.value.region }}}}")
        result = dag_maker.run()
        assert result.success
        assert result.xcoms["look_up"] == "fixture"
"""


def test_seeds_answer_last_and_are_written_nowhere(project):
    project.write({"test_seeds.py": TESTS} | {f"{kind}.json": json.dumps(v) for kind, v in EXPORTS.items()})
    project.ini(**{f"airflow_{kind}_files": f"{kind}.json" for kind in EXPORTS})
    run = project.run("-rA", "--airflow-home-retention=all", env={"AIRFLOW_VAR_OF_SHELL": "shell"}).expect(0)
    assert "read ***" in run.output
    assert "sesame-opens" not in run.output
    kept = [path for path in project.temp.rglob("*") if path.is_file()]
    assert "airflow.db" in [path.name for path in kept]
    assert [path for path in kept if b"sesame-opens" in path.read_bytes()] == []
