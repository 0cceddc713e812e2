"""Each case keeps a service of the team's under a name that the move does not know, as a newer Airflow might."""

import pytest

from pytest_windtunnel.compat.version import AIRFLOW

XCOM = "airflow.sdk.bases.xcom" if AIRFLOW >= (3, 0) else "airflow.models.xcom"
CONFTEST = f"""
    import logging
    import airflow.settings as settings
    from airflow.secrets.base_secrets import BaseSecretsBackend
    from airflow.utils.log.file_task_handler import FileTaskHandler
    from sqlalchemy import create_engine
    from {XCOM} import BaseXCom

    class Vault(BaseSecretsBackend): pass
    class Store(BaseXCom): pass
    class Bucket:
        def upload(self, path, ti): pass
        def read(self, path, ti): pass

    settings.read_replica = create_engine("sqlite:///replica.db")
    settings.more_backends = [Vault()]
    settings.ChosenXCom = Store
    settings.log_store = Bucket()
    logging.getLogger("more_tasks").addHandler(FileTaskHandler("team-logs"))
"""
TEST = """
    def test_run(dag_maker):
        open("ran.txt", "w").close()
"""


@pytest.fixture(scope="module")
def stopped(new_project):
    project = new_project().write({"conftest.py": CONFTEST, "test_own.py": TEST})
    run = project.run()
    assert not (project.path / "ran.txt").exists()
    return run


@pytest.mark.parametrize(
    "leftover",
    [
        "database (airflow.settings.read_replica)",
        "secrets backend (airflow.settings.more_backends)",
        "XCom backend (airflow.settings.ChosenXCom)",
        "remote log store (airflow.settings.log_store)",
        "task logs (FileTaskHandler of the logger more_tasks)",
    ],
)
def test_a_service_that_is_still_the_teams_stops_the_run_with_a_usage_error(stopped, leftover):
    assert leftover in stopped.expect(pytest.ExitCode.USAGE_ERROR).output
