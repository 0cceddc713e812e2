import pytest

from pytest_windtunnel.analysis.dag_files import is_whole_folder, makes_dag, may_make_dag
from pytest_windtunnel.settings import Settings


@pytest.mark.parametrize(
    ("source", "makes", "may_make"),
    [
        (b"with DAG('a'): pass", True, True),
        (b"@dag(schedule=None)\ndef f(): pass", True, True),
        (b"DbtDag(dag_id='a')", True, True),
        (b"load_yaml_dags(globals_dict=globals())", True, True),
        (b"# airflow DAG\nbuild()", False, True),
        (b"DAGS = 1\n@dagger\ndef f(dag): pass", False, False),
    ],
)
def test_which_words_show_a_dag(source, makes, may_make):
    assert (makes_dag(source), may_make_dag(source)) == (makes, may_make)


def test_a_subfolder_is_the_whole_only_if_no_file_beside_it_may_make_a_dag(tmp_path):
    settings = Settings(root=tmp_path)
    checked = tmp_path / "airflow" / "dags"
    checked.mkdir(parents=True)
    (checked / "own.py").write_text("DAG('own')")
    (checked.parent / "helper.py").write_text("LIMIT = 1")
    assert is_whole_folder(checked, settings)
    (checked.parent / "other.py").write_text("DbtDag(dag_id='other')")
    assert not is_whole_folder(checked, settings)
    assert is_whole_folder(checked.parent, settings)
