import pytest

from support import healthy


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("airflow_smoke", "perhaps"),
        ("airflow_dag_parse_timeout", "0"),
        ("airflow_dag_parse_timeout", "nan"),
        ("airflow_dag_parse_slowpoke_ratio", "1.5"),
        ("airflow_dag_id_pattern", "("),
        ("airflow_pools", "etl"),
        ("airflow_pools", "etl = 0"),
        ("airflow_pools", "etl = 1\netl = 2"),
        ("airflow_serialization_sample_size", "-1"),
        ("airflow_dag_bag_fanout_workers", "two"),
        ("airflow_collect_dags_folder", "nowhere"),
        ("airflow_home_retention_policy", "some"),
        ("airflow_local_settings", "config/policies.py"),
        ("airflow_secrets_backend_kwargs", "{}"),
        ("airflow_config", "parallelism = 1"),
        ("airflow_config", "database.sql_alchemy_conn = sqlite:///real.db"),
        ("airflow_smoke_disable", "test_no_such_item"),
    ],
)
def test_a_bad_value_is_a_usage_error_that_names_the_key(project, key, value):
    flags = [] if key == "airflow_smoke" else ["--airflow-smoke"]
    run = project.run(*flags, "--collect-only", "-o", f"{key}={value}").expect(4)
    assert key in run.output
    assert "Traceback" not in run.output


def test_a_disabled_check_still_has_its_configuration_validated(project):
    project.ini(airflow_smoke_disable="test_dag_id_pattern", airflow_dag_id_pattern="(")
    assert "airflow_dag_id_pattern" in project.smoke().expect(4).output


def test_an_unknown_disabled_name_is_refused_even_when_a_file_leaves_the_catalog_out(project):
    project.ini(airflow_smoke_disable="test_typo").write({"test_a.py": "def test_a(): pass"})
    assert "test_typo" in project.smoke("test_a.py").expect(4).output


def test_a_malformed_airflow_option_is_not_quoted(project):
    run = project.run("-o", "airflow_config=hunter2hunter2").expect(4)
    assert "hunter2" not in run.output


def test_the_flag_starts_at_the_invocation_directory_and_beats_the_key_which_starts_at_the_root(project):
    project.ini(airflow_smoke="true", airflow_dags_folder="dags")
    project.write({"dags/a.py": healthy("a"), "sub/dags/b.py": healthy("b")})
    assert "Dags: dags\n" in project.run("--collect-only", cwd="sub").expect(0).output
    assert "Dags: sub/dags\n" in project.run("--collect-only", "--dag-folder=dags", cwd="sub").output


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9")
@pytest.mark.parametrize("seconds", ["60", "60.0", '"60"'])
def test_pytests_own_toml_table_may_give_a_number_or_its_text(project, seconds):
    table = f"[tool.pytest]\nairflow_dag_parse_timeout = {seconds}\nairflow_home_retention_count = 2\n"
    test = "import os\ndef test_own(): assert os.environ['AIRFLOW__CORE__DAGBAG_IMPORT_TIMEOUT'] == '60.0'"
    project.write({"pyproject.toml": table, "test_own.py": test}).run("-c", "pyproject.toml").expect(0)


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="needs pytest 9")
@pytest.mark.parametrize("value", ["2.5", "true", "[2]"])
def test_a_wrong_value_in_pytests_own_toml_table_names_the_key(project, value):
    project.write({"pyproject.toml": f"[tool.pytest]\nairflow_home_retention_count = {value}\n"})
    assert "airflow_home_retention_count: " in project.run("-c", "pyproject.toml").expect(4).output
