"""The tests share one run of pytest, and so one server."""

import socket
from urllib.parse import urlsplit

import pytest

from support import source

TESTS = """
    import json, urllib.error, urllib.request
    import pytest
    from pytest_windtunnel.compat.version import AIRFLOW

    API = "/api/v2" if AIRFLOW >= (3, 0) else "/api/v1"

    def configured():
        from airflow.configuration import conf
        return conf.get("api" if AIRFLOW >= (3, 0) else "webserver", "base_url", fallback=None)

    def test_late(session, request):
        assert request.getfixturevalue("api_client").get("dags").status == 200

    @pytest.mark.parametrize("name", ["first", "second"])
    def test_reads(api_client, dag_maker, name):
        with dag_maker("orders"):
            task(task_id=name)(lambda: 1)()
        run_id = dag_maker.run().run_id

        assert [dag["dag_id"] for dag in api_client.get(f"{API}/dags", params={"limit": 5}).body["dags"]] == ["orders"]
        assert [one["task_id"] for one in api_client.get("dags/orders/tasks").body["tasks"]] == [name]
        assert api_client.get(f"dags/orders/dagRuns/{run_id}").body["state"] == "success"

    @pytest.mark.parametrize("turn", [1, 2])
    def test_writes(api_client, turn):
        assert api_client.get("variables/a b").status == 404
        assert api_client.post("variables", json_body={"key": "a b", "value": "1"}).status in (200, 201)
        assert api_client.patch("variables/a b", json_body={"key": "a b", "value": "2"}).status == 200
        assert Variable.get("a b") == "2"
        api_client.request("post", "variables", json_body={"key": "other", "value": "1"})
        reply = api_client.delete("variables/other")
        assert (reply.status, reply.body) == (204, None)

    def test_authentication(api_server_url):
        open("url.txt", "w").write(api_server_url)
        with pytest.raises(urllib.error.HTTPError) as refused:
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{api_server_url}{API}/dags")
        assert refused.value.code in (401, 403)

    @pytest.mark.api_test
    def test_marker():
        assert configured().startswith("http://127.0.0.1:")

    def test_task(dag_maker, api_client, api_base_url):
        with dag_maker("caller"):
            @task
            def call():
                return type(api_client)(configured(), api_client.token).get("dags/caller").body["dag_id"]

            call()
        assert dag_maker.run()["call"].xcom == "caller"
        assert api_client.base_url == api_base_url

    def test_without():
        assert "127.0.0.1" not in str(configured())
"""


@pytest.fixture(scope="module")
def project(new_project):
    return new_project().write({"test_api.py": source(TESTS)})


@pytest.fixture(scope="module")
def run(project):
    return project.run("--strict-markers")


@pytest.mark.parametrize(
    "name",
    [
        "late",
        "reads[first]",
        "reads[second]",
        "writes[1]",
        "writes[2]",
        "authentication",
        "marker",
        "task",
        "without",
    ],
)
def test_the_api_serves_each_test_its_own_rows(run, name):
    assert run.outcomes[f"test_{name}"] == "passed", run.failures.get(f"test_{name}")


def test_the_server_ends_with_the_session(run, project):
    url = urlsplit(project.read("url.txt"))
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((url.hostname, url.port))
