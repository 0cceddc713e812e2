import pytest

from support import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def new_project(tmp_path_factory):
    """For a run that several tests of one module read, since each run costs an Airflow import."""
    return lambda: Project(tmp_path_factory.mktemp("shared"))
