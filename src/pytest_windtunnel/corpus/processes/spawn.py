"""Become a new interpreter that serves as a template, or parses one file."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from dataclasses import replace
from typing import NoReturn

from pytest_windtunnel.corpus.jobs import Job, Setup

_ENTRY = """\
import pickle, sys
with open(int(sys.argv[1]), "rb") as orders:
    sys.path[:] = pickle.load(orders)
    from pytest_windtunnel.corpus.processes.entry import main
    arguments = pickle.load(orders)
main(*arguments)
"""


def execute(setup: Setup, channels: list[int], job: Job | None = None) -> NoReturn:
    # A file without a name, since the setup holds secrets.
    with tempfile.TemporaryFile() as orders:
        pickle.dump([*setup.path, os.path.dirname(sys.modules["pytest_windtunnel"].__path__[0])], orders)
        pickle.dump((replace(setup, wrappers=()), channels, job), orders)
        orders.seek(0)
        for fd in (orders.fileno(), *channels):
            os.set_inheritable(fd, True)
        os.execve(sys.executable, [sys.executable, "-c", _ENTRY, str(orders.fileno())], setup.environ)
