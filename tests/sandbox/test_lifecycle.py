def test_airflow_imported_before_the_plugin_is_refused_only_when_an_option_is_set(project):
    test = "def test_a(session): assert 'windtunnel-' in str(session.bind.url)"
    project.write({"early.py": "import airflow", "test_a.py": test})
    env = {"AIRFLOW_HOME": str(project.path / "home")}
    project.run("-p", "early", env=env).expect(0)
    assert "imported before" in project.smoke("-p", "early", env=env).expect(4).output


def test_an_airflow_older_than_2_10_is_refused_only_when_a_feature_is_used(project):
    metadata = "Metadata-Version: 2.1\nName: apache-airflow\nVersion: 2.9.3\n"
    project.write(
        {"old/apache_airflow-2.9.3.dist-info/METADATA": metadata, "test_a.py": "def test_a(): pass"}
    )
    env = {"PYTHONPATH": "old"}
    project.run(env=env).expect(0)
    output = project.smoke(env=env).expect(4).output
    assert "needs Airflow 2.10 or later, and 2.9.3 is installed" in output
    assert "Traceback" not in output
