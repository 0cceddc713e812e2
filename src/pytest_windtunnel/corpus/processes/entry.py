"""Where a new interpreter starts."""

from __future__ import annotations

import os

from pytest_windtunnel.corpus.jobs import Job, Setup
from pytest_windtunnel.corpus.preload.stash import Stash
from pytest_windtunnel.corpus.processes import pristine, template
from pytest_windtunnel.corpus.usercode import UserCode


def main(setup: Setup, channels: list[int], job: Job | None) -> None:
    pristine.shed_pytest(setup)
    setup = pristine.load_conftests(setup)
    if job is None:
        template.serve(setup, *channels)
    else:
        user_code = UserCode(setup.folders)
        # What Airflow says as it starts is not the file's output.
        output, nowhere = os.dup(1), os.open(os.devnull, os.O_WRONLY)
        _redirect(nowhere)
        pristine.start_airflow(setup, user_code)
        from pytest_windtunnel.corpus.processes import child

        _redirect(output)
        child.run(job, setup, user_code, channels[0], Stash(user_code, setup.environ))
    os._exit(0)


def _redirect(fd: int) -> None:
    os.dup2(fd, 1)
    os.dup2(fd, 2)
