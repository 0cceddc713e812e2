"""A project with a git history, and the plan that a run of it prints."""

import re
import subprocess


def git(project, *arguments, cwd="."):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    done = subprocess.run(
        ["git", *identity, *arguments],
        cwd=project.path / cwd,
        env=project.environment(),
        check=True,
        capture_output=True,
        text=True,
    )
    return done.stdout


def commit(project, files, cwd="."):
    """Makes the files the first commit of the branch `main`, and starts the branch `change` from it."""
    project.write(files)
    git(project, "init", "-q", "-b", "main", cwd=cwd)
    git(project, "add", "-A", cwd=cwd)
    git(project, "commit", "-q", "-m", "base", cwd=cwd)
    git(project, "checkout", "-q", "-b", "change", cwd=cwd)
    return project


def edit(project, name, old, new):
    text = project.read(name)
    assert old in text
    (project.path / name).write_text(text.replace(old, new))


def run_plan(project, *arguments, **options):
    """The run, with the plan's text as `plan`. One quick check is selected."""
    run = project.run("--airflow-plan=main", "--dag-folder=dags", "-k", "pool_ref", *arguments, **options)
    found = re.search(
        r"= What changes since .*?\n(.*?^(No p|P)lan: .*?)$", run.output, re.DOTALL | re.MULTILINE
    )
    assert found, run.output
    run.plan = found[1]
    return run


def section(plan, start):
    """The section whose title starts so. It is empty if there is none."""
    return next((part for part in plan.split("\n\n") if part.startswith(start)), "")
