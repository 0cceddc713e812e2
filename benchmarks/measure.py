"""Wall time, CPU time and peak memory of a command and all its descendants."""

import contextlib
import re
import resource
import signal
import subprocess
import tempfile
import threading
import time
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure(command, cwd, env, *, allowed=(0,), memory=False) -> Cost:
    """Sampling memory slows a short command, so such a run is not one to time."""
    peak, done = [0], threading.Event()
    before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, cwd=cwd, env=env, stdout=output, stderr=subprocess.STDOUT)
        if memory:
            threading.Thread(target=_watch, args=(process, peak, done), daemon=True).start()
        status = process.wait()
        wall = time.perf_counter() - started
        done.set()
        if status not in allowed:
            output.seek(0)
            raise SystemExit(
                f"{command} ended with {status}:\n{output.read().decode(errors='replace')[-3000:]}"
            )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return Cost(wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, peak[0] / 1e6)


def seconds_per_save(command, cwd, env, save, count) -> list[float]:
    """Of a watch: from each `save()` to the line that ends pytest's report."""
    with subprocess.Popen(command, cwd=cwd, env=env, stdout=subprocess.PIPE, text=True) as process:

        def read_until(pattern):
            if not any(re.search(pattern, line) for line in process.stdout):
                raise SystemExit(f"{command} ended with {process.wait()}")

        times = []
        for _ in range(count):
            read_until("^Watching for changes")
            time.sleep(0.5)
            started = time.perf_counter()
            save()
            read_until(r"(passed|failed).* in [\d.]+s")
            times.append(time.perf_counter() - started)
        process.send_signal(signal.SIGINT)
        process.communicate()
    return times


def _watch(process, peak, done):
    started = time.perf_counter()
    # Ever more rarely, so that a long run is hardly slowed.
    while not done.wait(min(1, 0.02 + (time.perf_counter() - started) / 20)):
        total = 0
        with contextlib.suppress(psutil.Error):
            for each in (process, *process.children(recursive=True)):
                with contextlib.suppress(psutil.Error):
                    # The proportional size counts a page that forks share once in all.
                    info = each.memory_full_info()
                    total += getattr(info, "pss", info.uss)
        peak[0] = max(peak[0], total)
