def test_a_report_without_the_catalog_is_refused(project):
    assert "add --airflow-smoke" in project.run("--airflow-smoke-report=r.sarif").expect(4).output
