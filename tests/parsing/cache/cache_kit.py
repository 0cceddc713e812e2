"""Dag files that say when they are parsed, and a cached run that tells which were."""

LOGGED = "import os; print(os.path.basename(__file__)[:-3], file=open('../parses', 'a'))\n"


def parsed(project, *args, **env):
    """The files that a cached run had to parse, and the run."""
    log = project.path.parent / "parses"
    log.write_text("")
    run = project.smoke("--airflow-cache", "-k", "integrity or roundtrip", *args, env=env)
    assert run.status in (0, 1), run
    return set(log.read_text().split()), run
