"""Each CI job has variables of its own. Whichever providers are installed, they do not empty the cache."""

import importlib.util
import os

from support import healthy

# A module that Dags commonly import, for each provider of the official image that has operators or hooks.
PROVIDER_MODULES = [
    "amazon.aws.operators.s3",
    "celery.sensors.celery_queue",
    "cncf.kubernetes.operators.pod",
    "common.io.operators.file_transfer",
    "common.sql.operators.sql",
    "docker.operators.docker",
    "elasticsearch.hooks.elasticsearch",
    "ftp.operators.ftp",
    "git.hooks.git",
    "google.cloud.operators.bigquery",
    "grpc.operators.grpc",
    "hashicorp.hooks.vault",
    "http.operators.http",
    "microsoft.azure.sensors.wasb",
    "openlineage.extractors",
    "opensearch.operators.opensearch",
    "postgres.hooks.postgres",
    "redis.sensors.redis_key",
    "sftp.operators.sftp",
    "slack.operators.slack",
    "smtp.operators.smtp",
    "snowflake.operators.snowflake",
    "ssh.operators.ssh",
]
WALKING_PLUGIN = """
    import os
    IS_ON = any(name.startswith("LINEAGE__") and value for name, value in os.environ.items())
"""


def is_installed(module):
    providers = importlib.util.find_spec("airflow").submodule_search_locations[0] + "/providers/"
    path = providers + module.replace(".", "/")
    return os.path.exists(path) or os.path.exists(path + ".py")


def test_every_file_is_reused_under_another_job_id(project):
    files = {"dags/plain.py": healthy("plain")}
    for module in filter(is_installed, PROVIDER_MODULES):
        name = module.replace(".", "_")
        files[f"dags/{name}.py"] = healthy(name, f"import airflow.providers.{module}")
    project.write(files | {"plugins/lineage.py": WALKING_PLUGIN})
    # A slow file is never reused, and a provider may be slow to import on a busy machine.
    project.ini(airflow_dag_parse_timeout=280)
    # The second run finds the bytecode of the conftest's helper, and so does not read its source.
    project.write({"conftest.py": "import testing", "testing.py": ""})
    project.smoke("--airflow-cache", env={"CI_JOB_ID": "1", "PYTHONDONTWRITEBYTECODE": ""})
    env = {"CI_JOB_ID": "2", "RUNNER_NAME": "other", "PYTHONDONTWRITEBYTECODE": ""}
    run = project.smoke("--airflow-cache", "-v", env=env)
    assert f"({len(files)} reused from the cache)" in run.output, run.output
