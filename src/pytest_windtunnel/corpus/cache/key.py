"""Everything that all parses of a run share. A change to any of it starts the cache afresh."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from pytest_windtunnel.corpus.fingerprints import Fingerprints, digest
from pytest_windtunnel.corpus.jobs import Setup
from pytest_windtunnel.corpus.usercode import UserCode
from pytest_windtunnel.settings import Settings

# Read by C code or by the interpreter itself, where no tracing reaches.
_UNTRACED = ("TZ", "LANG", "LC_", "PYTHON", "LD_", "AIRFLOW__", "_AIRFLOW")


def run_key(setup: Setup, settings: Settings, conftest_inputs: Mapping[str, str]) -> str:
    prints = Fingerprints(setup.environ)
    loaded = UserCode(setup.folders).modules(list(sys.modules))
    seeds = setup.seeds
    parts = (
        (sys.version, sys.executable, setup.cwd),
        [path.replace(prints.home, "<home>") for path in setup.path],
        [_distributions(path) for path in setup.path],
        sorted((name, value) for name, value in prints.environ.items() if name.startswith(_UNTRACED)),
        Path(prints.home, "airflow.cfg").read_bytes(),
        (settings.parse_secrets, settings.local_settings, setup.own_timeout),
        (sorted(seeds.variables.items()), sorted(seeds.connections.items())),
        # conftest files, local pytest plugins, and whatever they have imported and read.
        sorted((file, prints.of(f"file:{file}")) for file in {*loaded.values(), *setup.conftests}),
        sorted(conftest_inputs.items()),
    )
    return digest(repr(parts))


def _distributions(folder: str) -> list[tuple[str, str]]:
    if not os.path.isdir(folder):
        return []
    found = sorted(name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info", ".pth")))
    return [(name, _record_digest(Path(folder, name))) for name in found]


def _record_digest(path: Path) -> str:
    # RECORD holds the hash of every installed file, so a new build of the same version counts too.
    record = path / "RECORD" if path.is_dir() else path
    return digest(record.read_bytes()) if record.is_file() else ""
