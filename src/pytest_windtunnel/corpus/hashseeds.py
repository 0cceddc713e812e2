"""Choose hash seeds under which a file's sets are sure to come out in more than one order."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys

USUAL = (1, 2, 3)
_LAST = 16
_PROGRAM = "import json, sys; print(json.dumps([list(set(each)) for each in json.load(sys.stdin)]))"


def further_seeds(sets: set[tuple[str, ...]]) -> dict[tuple[str, ...], int]:
    """For each set that the usual seeds all order alike, the first seed that does not."""
    listed = sorted(sets)

    @functools.cache
    def orders(seed: int) -> list[list[str]]:
        # A bare interpreter starts in milliseconds, and one with Airflow in a second or more.
        command, environment = (
            [sys.executable, "-S", "-c", _PROGRAM],
            {**os.environ, "PYTHONHASHSEED": str(seed)},
        )
        return json.loads(
            subprocess.check_output(command, input=json.dumps(listed).encode(), env=environment)
        )

    firsts = {
        members: next((seed for seed in range(2, _LAST) if orders(seed)[index] != orders(1)[index]), 1)
        for index, members in enumerate(listed)
    }
    return {members: seed for members, seed in firsts.items() if seed not in USUAL}
