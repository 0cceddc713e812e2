import pytest
from checks.spellings import Spelling, Verdicts, each, fine

from support import healthy

FAILING = {
    "slots_from_default_args": Spelling(
        "needs 5 slots, but the pool 'warehouse' has 4",
        "task(lambda: 1, task_id='t')()",
        dag="schedule=None, default_args={'pool': 'warehouse', 'pool_slots': 5}",
    ),
    "slots_of_a_mapped_task": Spelling(
        "needs 9 slots",
        "BashOperator.partial(task_id='t', pool='warehouse', pool_slots=9).expand(bash_command=['ls'])",
    ),
    "slots_of_the_default_pool": Spelling(
        "the pool 'default_pool' has 200", "EmptyOperator(task_id='t', pool_slots=201)"
    ),
    "unknown_pool": Spelling("uses the unknown pool 'lake'", "EmptyOperator(task_id='t', pool='lake')"),
}
SILENT = {
    "the_whole_pool": fine("EmptyOperator(task_id='t', pool='warehouse', pool_slots=4)"),
    "a_larger_default_pool": fine("EmptyOperator(task_id='t', pool_slots=200)"),
    "a_pool_without_a_limit": fine("EmptyOperator(task_id='t', pool='open', pool_slots=999)"),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    project = new_project().ini(airflow_pools="warehouse = 4", airflow_pools_files="pools.json")
    return Verdicts(
        project,
        "test_pool_references_exist",
        FAILING,
        SILENT,
        files={"pools.json": '{"open": {"slots": -1, "description": ""}}'},
        env={"AIRFLOW__CORE__DEFAULT_POOL_TASK_SLOT_COUNT": "200"},
    )


@each(FAILING)
def test_a_task_that_can_never_get_its_slots_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(SILENT)
def test_a_task_that_fits_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_a_pool_that_a_test_has_stored_is_known(project):
    test = """
        def test_first():
            from airflow.models import Pool
            from airflow.utils.session import create_session
            with create_session() as session:
                session.add(Pool(pool="stored", slots=1, include_deferred=False))
    """
    project.write(
        {"test_a.py": test, "dags/a.py": healthy("a", "", "schedule=None, default_args={'pool': 'stored'}")}
    )
    assert project.smoke("-k", "first or pool").expect(0).outcomes["test_pool_references_exist"] == "passed"
