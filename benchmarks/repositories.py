"""The public Dag repositories that the benchmark knows: how each is installed, laid out and run."""

from dataclasses import dataclass, field

_LIBSYS_HOOK = """
from unittest import mock


def pytest_airflow_wrap_parse(path):
    if "circ_rule_tester" in path.name:
        return mock.patch("folioclient.FolioClient")
    if path.stem in ("sal3_items", "full_dump_retrieval"):
        return mock.patch("psycopg2.pool.SimpleConnectionPool")
"""
_ROCKFLOW_VARIABLES = """
    APOLLO_HOST APOLLO_PORT BUCKET_NAME BUCKET_NAME_AVATAR CONTAINER_REPO DW_CONNECTOR_VERSION DW_RAW_VERSION
    DW_USERRISK_VERSION MQ_CONNECTOR_VERSION OPTION_ALGO_VERSION PROXY_PORT PROXY_URL REGION SPIDER_VERSION
"""


@dataclass
class Repository:
    python: str
    # Arguments of `uv pip install`, run in the clone one after the other.
    installs: tuple[str, ...]
    dags: str
    # A run in which fewer Dags load measures something else, and is refused. The peer has no placeholders.
    least_dags: int
    # The Dag file that the watch sees saved.
    saved: str
    # Where the clone goes in the project, and the folders that production imports from.
    place: str = "."
    path: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=dict)
    # A JSON file whose members become AIRFLOW_VAR_* variables, which both tools read.
    variables: str = ""
    # A file that most Dags read, for a second row of the watch.
    shared: str = ""
    options: tuple[str, ...] = ()
    # For the cached row: a file that uses the network is never cached.
    conftest: str = ""


REPOSITORIES = {
    # sul-dlss/libsys-airflow at 1432b3e0
    "libsys": Repository(
        "3.12",
        ("--no-deps -r {poetry_export}",),
        "libsys_airflow/dags",
        25,
        "data_exports/gobi_selections.py",
        path=(".",),
        conftest=_LIBSYS_HOOK,
    ),
    # astronomer/dag-factory at 317e716a
    "dag-factory": Repository(
        "3.11",
        (
            (
                ". apache-airflow==3.3.2 pandas httpx apache-airflow-providers-slack "
                "apache-airflow-providers-http apache-airflow-providers-cncf-kubernetes"
            ),
        ),
        "dev/dags",
        15,
        "example_dag_factory.py",
        environment={"CONFIG_ROOT_DIR": "{dags}"},
    ),
    # mozilla/telemetry-airflow at a5be2ecb
    "mozilla": Repository(
        "3.11",
        ("--no-deps -r requirements.txt", "--no-deps -r requirements-override.txt"),
        "dags",
        55,
        "copy_deduplicate.py",
        path=(".", "plugins"),
        options=(
            "-oairflow_variables_files=resources/dev_variables.json",
            "-oairflow_connections_files=resources/dev_connections.json",
        ),
    ),
    # datagouv/datagouvfr_data_pipelines at 3ed5f52a, with the requirements.txt of datagouv/data-engineering-stack
    # copied into the clone
    "datagouv": Repository(
        "3.12",
        (
            (
                "-r requirements.txt apache-airflow==3.1.7 aiohttp apache-airflow-client "
                "apache-airflow-providers-postgres apache-airflow-providers-sftp apache-airflow-providers-ssh"
            ),
        ),
        "dags",
        50,
        "datagouvfr_data_pipelines/dgv/impact/dag.py",
        place="dags/datagouvfr_data_pipelines",
        environment={"AIRFLOW_VAR_AIRFLOW_DAG_HOME": "{dags}/"},
        shared="datagouvfr_data_pipelines/config.py",
    ),
    # stellar/stellar-etl-airflow at c23b34e1
    "stellar": Repository(
        "3.11",
        ("--no-deps -r {benchmarks}/stellar-requirements.txt",),
        "dags",
        20,
        "history_tables_dag.py",
        environment={
            "AIRFLOW_VAR_SENTRY_DSN": "http://key@127.0.0.1:9/1",
            "AIRFLOW_VAR_SCHEMA_FILEPATH": "schemas/",
            "NO_GCE_CHECK": "true",
        },
        variables="airflow_variables_dev.json",
        shared="stellar_etl_airflow/default.py",
    ),
    # The peer cannot make its database on Airflow 2 with a newer cryptography than these four are given.
    # cityofaustin/atd-airflow at 16c7a08
    "austin": Repository(
        "3.11",
        ("apache-airflow==2.10.5 apache-airflow-providers-docker<4 cryptography<45 -r requirements.txt",),
        "dags",
        70,
        "atd_knack_signals.py",
    ),
    # Ferlab-Ste-Justine/unic-dag at 445edb34
    "unic": Repository(
        "3.12",
        ("apache-airflow==2.11.2 cryptography<45 -r requirements.txt",),
        "dags",
        30,
        "curated_philips.py",
        path=("plugins",),
        environment={"AIRFLOW_VAR_DAGS_PATH": "{dags}"},
        variables="variables.json",
    ),
    # Ferlab-Ste-Justine/clin-pipelines-dags at fee8a79
    "clin": Repository(
        "3.12",
        (
            (
                "apache-airflow==2.10.5 apache-airflow-providers-amazon==8.25.0 cryptography<45 "
                "apache-airflow-providers-cncf-kubernetes==8.3.3 pandas~=2.1.4 deltalake==0.24.0 "
                "phenopackets==2.0.2.post4 virtualenv"
            ),
        ),
        "dags",
        40,
        "etl.py",
        variables="variables.json",
    ),
    # RockFlow-AI/airflow-dags at 3242e74
    "rockflow": Repository(
        "3.11",
        (
            (
                "apache-airflow==2.10.5 cryptography<45 apache-airflow-providers-http<5 "
                "apache-airflow-providers-alibaba<3 apache-airflow-providers-cncf-kubernetes<9 "
                "apache-airflow-providers-elasticsearch<6 apache-airflow-providers-ssh<4 "
                "apache-airflow-providers-mysql<6 pandas<2.2 beautifulsoup4 pangres pypinyin stringcase "
                "paramiko<4 python-dotenv"
            ),
        ),
        "dags",
        50,
        "rockflow/dags/symbol.py",
        environment={f"AIRFLOW_VAR_{key}": "1" for key in _ROCKFLOW_VARIABLES.split()},
    ),
}
