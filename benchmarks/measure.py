"""Wall time, CPU time and peak memory of a command and all its descendants."""

import contextlib
import re
import resource
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil


class Command(NamedTuple):
    arguments: list
    cwd: Path
    environment: dict[str, str]
    # The command must say that it has loaded so many Dags.
    least_dags: int = 0


class Cost(NamedTuple):
    wall: float
    cpu: float
    megabytes: float


def measure(command: Command, *, memory: bool = False) -> Cost:
    """Runs the command once. Sampling memory slows a short command, so such a run is not one to time."""
    cpu_before = _cpu_of_children()
    started = time.perf_counter()
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(
            command.arguments, cwd=command.cwd, env=command.environment, stdout=output, stderr=output
        )
        sampler = _MemorySampler(process)
        if memory:
            sampler.start()
        status = process.wait()
        wall = time.perf_counter() - started
        sampler.done.set()
        output.seek(0)
        text = output.read().decode(errors="replace")
    # Status 1 means findings, which real repositories have.
    if status not in (0, 1) or (status == 1 and "--airflow-smoke" not in command.arguments):
        raise SystemExit(f"{command.arguments} ended with {status}:\n{text[-3000:]}")
    _refuse_unless_loaded(command, text)
    return Cost(wall, _cpu_of_children() - cpu_before, sampler.peak / 1e6)


def seconds_per_save(command: Command, save: Callable[[], None], count: int) -> tuple[float, list[float]]:
    """Times a watch: its first round, and then from each `save()` to the line that ends pytest's report."""
    started = time.perf_counter()
    with subprocess.Popen(
        command.arguments, cwd=command.cwd, env=command.environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            first_round = _finish_round(process, command) - started
            rounds = []
            for _ in range(count):
                time.sleep(0.5)
                started = time.perf_counter()
                save()
                rounds.append(_finish_round(process, command) - started)
        finally:
            process.send_signal(signal.SIGINT)
            process.communicate()
    return first_round, rounds


def _finish_round(process: subprocess.Popen, command: Command) -> float:
    """Reads until the watch waits again, and returns the moment at which its report ended."""
    report = _read_until(process, r"(passed|failed).* in [\d.]+s")
    ended = time.perf_counter()
    _refuse_unless_loaded(command, report)
    _read_until(process, "^Watching for changes")
    return ended


def _read_until(process: subprocess.Popen, pattern: str) -> str:
    text = ""
    for line in process.stdout:
        text += line
        if re.search(pattern, line):
            return text
    raise SystemExit(f"{process.args} ended with {process.wait()}:\n{text[-3000:]}")


def _refuse_unless_loaded(command: Command, output: str) -> None:
    counts = re.findall(r"(?:^|files, )(\d[\d,]*) Dags", output, re.MULTILINE)
    loaded = max((int(count.replace(",", "")) for count in counts), default=0)
    if loaded < command.least_dags:
        raise SystemExit(
            f"{command.arguments} loaded {loaded} of {command.least_dags} Dags:\n{output[-3000:]}"
        )


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


class _MemorySampler(threading.Thread):
    def __init__(self, process: psutil.Process) -> None:
        super().__init__(daemon=True)
        self.process = process
        self.done = threading.Event()
        self.peak = 0

    def run(self) -> None:
        started = time.perf_counter()
        # Ever more rarely, so that a long run is hardly slowed.
        while not self.done.wait(min(1, 0.02 + (time.perf_counter() - started) / 20)):
            with contextlib.suppress(psutil.Error):
                tree = [self.process, *self.process.children(recursive=True)]
                self.peak = max(self.peak, sum(map(_proportional_size, tree)))


def _proportional_size(process: psutil.Process) -> int:
    """It counts a page that forks share once in all."""
    try:
        info = process.memory_full_info()
    except psutil.Error:
        return 0
    return getattr(info, "pss", info.uss)
