"""Where a new interpreter starts."""

from __future__ import annotations

import os

from pytest_windtunnel.corpus.jobs import Job, Setup
from pytest_windtunnel.corpus.processes import pristine, template
from pytest_windtunnel.corpus.usercode import UserCode


def main(setup: Setup, channel: int, job: Job | None) -> None:
    pristine.shed_pytest(setup)
    setup = pristine.load_conftests(setup)
    if job is None:
        template.serve(setup, channel)
    else:
        user_code = UserCode(setup.folders)
        pristine.start_airflow(setup, user_code)
        from pytest_windtunnel.corpus.processes import child

        child.run(job, setup, user_code, channel)
    os._exit(0)
