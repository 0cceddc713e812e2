"""Every check of the project. `nox -l` lists them."""

import runpy
import shutil
import tempfile
from pathlib import Path

import nox

nox.options.default_venv_backend = "uv|virtualenv"
nox.options.sessions = ["lint", "tests"]

ROOT = Path(__file__).parent
NEWEST = "apache-airflow==3.3.*"
PEER = "pytest-airflow-in-a-box==0.13.1"
# The Python for each Airflow. With the pins, these cover every Python and the oldest pytest that we support.
MATRIX = {
    "2.10": "3.10",
    "2.11": "3.11",
    "3.0": "3.12",
    "3.1": "3.13",
    "3.2": "3.12",
    "3.3": "3.14",
    "3.4": "3.11",
}
PINS = {
    "2.10": ("pytest==7.4.*", "pytest-xdist==3.5.*"),
    # Airflow's own API server, which the tests compare us with, does not start on newer ones.
    "3.0": ("fastapi<0.118", "cadwyn<6"),
    "3.2": ("fastapi<0.137", "cadwyn<7", "svcs<26"),
}
# The default extras of the official image, but for ldap and mysql, which build against system libraries.
IMAGE_EXTRAS = (
    "aiobotocore,amazon,async,celery,cncf-kubernetes,common-io,common-messaging,docker,elasticsearch,fab,ftp,git,"
    "google,google-auth,graphviz,grpc,hashicorp,http,microsoft-azure,odbc,openlineage,pandas,postgres,redis,"
    "sendgrid,sftp,slack,snowflake,ssh,statsd,uv"
)
# The tests whose outcome installed providers can change.
WITH_PROVIDERS = [
    "tests/analysis/test_template_fields.py",
    "tests/checks/test_keys_exist.py",
    "tests/checks/test_commands_can_start.py",
    "tests/checks/test_sql_parses.py",
    "tests/checks/test_templates_render.py",
    "tests/promises/test_cache_hits_in_ci.py",
    "tests/running/guard",
    "tests/running/test_attempts.py",
    "tests/manual/test_unit_testing_pages.py",
    "tests/promises/test_inertness.py",
]
# The tests that reach the most of `compat` for their time.
SUBSET = [
    "tests/compat",
    "tests/promises/test_parity.py",
    "tests/checks/test_dag_serialization_roundtrip.py",
    "tests/checks/test_templates_render.py",
    "tests/checks/test_callables_can_run.py",
    "tests/plan/test_planner.py",
    "tests/running/test_driver.py",
    "tests/running/test_run_dag.py",
    "tests/running/test_stand_in_tasks.py",
    "tests/running/test_alerts.py",
    "tests/running/test_components.py",
    "tests/running/test_dag_maker.py",
    "tests/running/test_run_task.py",
]


def install(session, *requirements):
    # Without bytecode, Airflow imports two and a half times slower.
    session.install(*requirements, env={"UV_COMPILE_BYTECODE": "1"})


def airflow_requirements(airflow):
    if airflow == "3.4":
        # Its core is released, and the package that bundles it with providers is still a beta.
        return ["--override", ".ci/airflow-3.4.txt", "apache-airflow==3.4.0b2"]
    return [f"apache-airflow=={airflow}.*", *PINS.get(airflow, ())]


def run_tests(session, airflow, paths=()):
    install(session, ".[test]", *airflow_requirements(airflow))
    session.run("pytest", "-n", "auto", "--dist", "loadfile", *(session.posargs or paths))


def new_environment(session, folder, *requirements):
    """The Python of an environment that has nothing of this session's."""
    python = Path(folder, "bin", "python")
    session.run("uv", "venv", "--quiet", "--clear", "--python", Path(session.bin, "python"), folder)
    session.run("uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *requirements)
    return python


@nox.session
def tests(session):
    """The whole suite, on Airflow 3.3."""
    run_tests(session, "3.3")


@nox.session
@nox.parametrize("airflow", ["2.11", "3.0", "3.4"])
def subset(session, airflow):
    """A telling part of the suite on another Airflow."""
    run_tests(session, airflow, paths=SUBSET)


@nox.session
def image(session):
    """The example and some tests among the providers of the official image, which would slow all others."""
    # Most of these packages are never imported, so Python compiles the few that are.
    session.env["PYTHONDONTWRITEBYTECODE"] = ""
    session.install(".[test]", "pytest-postgresql", NEWEST, f"apache-airflow[{IMAGE_EXTRAS}]")
    project = shutil.copytree(ROOT / "examples", Path(session.create_tmp(), "project"), dirs_exist_ok=True)
    with session.chdir(project):
        session.run("pytest", "-q")
    session.run("pytest", "-n", "auto", "--dist", "loadfile", *(session.posargs or WITH_PROVIDERS))


@nox.session
@nox.parametrize(
    ("python", "airflow"), [(python, airflow) for airflow, python in MATRIX.items()], ids=list(MATRIX)
)
def matrix(session, airflow):
    """The whole suite on each Airflow. With a Postgres URL set, that includes a comparison with a real scheduler."""
    session.env["WINDTUNNEL_TEST_SCHEDULER"] = "1"
    run_tests(session, airflow)


@nox.session
def lint(session):
    """ruff on all code, mypy on src, and the rules for imports."""
    install(session, "-e", ".[test]", NEWEST, "ruff", "mypy", "import-linter")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports", silent=True)


@nox.session
def installs(session):
    """A wheel and a git URL each install into a new environment outside the checkout, and run the example."""
    install(session, "uv")
    with tempfile.TemporaryDirectory() as scratch:
        session.run("uv", "build", "--quiet", "--wheel", "--out-dir", scratch)
        project = shutil.copytree(ROOT / "examples", Path(scratch, "project"))
        for source in (*Path(scratch).glob("*.whl"), f"pytest-windtunnel @ git+{ROOT.as_uri()}"):
            python = new_environment(session, Path(scratch, "environment"), source, NEWEST)
            with session.chdir(project):
                session.run(python, "-m", "pytest", "-q", external=True)


@nox.session
def docs(session):
    """Write the page of options, and build the manual as a site."""
    install(session, "mkdocs<2", "pytest")
    session.run("python", "docs/make_options.py", env={"PYTHONPATH": "src"})
    session.run("mkdocs", "build", "--strict")


@nox.session
def bench(session):
    """Time us against the peer. NAME=CLONE names a real repository, and any other argument a part of a row's name."""
    install(session, "uv", "psutil")
    folder = Path(session.create_tmp()).absolute()
    clones = dict(argument.split("=", 1) for argument in session.posargs if "=" in argument)
    chosen = [argument for argument in session.posargs if "=" not in argument]
    tools = {"ours": ("--reinstall-package=pytest-windtunnel", ROOT), "peer": (PEER,)}
    if not clones:
        libraries = (NEWEST, "pandas", "psycopg[binary]", "apache-airflow-providers-slack")
        pythons = [new_environment(session, folder / side, *tools[side], *libraries) for side in tools]
        session.run("python", "benchmarks/compare.py", *pythons, *chosen)
    for name, clone in clones.items():
        pythons = [repository_environment(session, folder / side, name, clone, tools[side]) for side in tools]
        session.run("python", "benchmarks/compare.py", *pythons, *chosen, "--repository", name, clone)


def repository_environment(session, folder, name, clone, tool):
    repositories = runpy.run_path(ROOT / "benchmarks" / "repositories.py")["REPOSITORIES"]
    if name not in repositories:
        session.error(f"{name} is none of {', '.join(repositories)}")
    python, pins = folder / "bin" / "python", folder / "pins.txt"
    session.run("uv", "venv", "--quiet", "--clear", "--python", repositories[name].python, folder)
    with session.chdir(clone):
        if Path("poetry.lock").exists():
            poetry = ("uv", "tool", "run", "--with=poetry-plugin-export", "poetry")
            session.run(*poetry, "export", "--all-groups", "--without-hashes", "--output", pins)
        installs = [
            install.format(poetry_export=pins, benchmarks=ROOT / "benchmarks").split()
            for install in repositories[name].installs
        ]
        for arguments in (*installs, tool):
            session.run(
                "uv", "pip", "install", "--quiet", "--compile-bytecode", "--python", python, *arguments
            )
    return python
