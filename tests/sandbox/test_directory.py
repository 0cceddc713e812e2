def test_retention_keeps_the_newest_failed_runs_and_names_them(project):
    project.ini(airflow_home_retention_policy="failed", airflow_home_retention_count=2)
    project.write({"test_a.py": "def test_fails(): assert False\ndef test_passes(): pass"})
    project.run("-k", "passes").expect(0)
    assert not list(project.temp.iterdir())
    outputs = [project.run().expect(1).output for _ in range(3)]
    kept = [str(path) for path in project.temp.iterdir()]
    assert [any(path in output for path in kept) for output in outputs] == [False, True, True]
