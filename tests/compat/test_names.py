def test_every_name_is_where_the_table_says_on_the_installed_airflow(project):
    test = """
        import pytest
        from pytest_windtunnel.compat import names

        @pytest.mark.parametrize("name", names.PLACES)
        def test_name(name, airflow_home):
            assert (getattr(names, name) is None) == (names.place_of(name) is None)
    """
    run = project.write({"test_names.py": test}).run().expect(0)
    assert run.outcomes["test_name[DAG]"] == "passed"
