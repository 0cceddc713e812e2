"""Do once, in the template, what every child would otherwise do for itself."""

from __future__ import annotations

import abc
import contextlib
import faulthandler
import gc
import importlib.util
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pytest_windtunnel.compat import patching
from pytest_windtunnel.compat.parsing import loading, lookups, processor, shortcuts
from pytest_windtunnel.corpus import codec
from pytest_windtunnel.corpus.inspection import Inspection
from pytest_windtunnel.corpus.jobs import Job, Setup
from pytest_windtunnel.corpus.placeholders import Placeholders
from pytest_windtunnel.corpus.preload.stash import Stash
from pytest_windtunnel.corpus.processes import pristine
from pytest_windtunnel.corpus.secrets import Lookups
from pytest_windtunnel.corpus.usercode import Locator, UserCode

_MADV_COLLAPSE = 25
# Stopping the children for a preload takes about as long as importing this many modules.
_WORTH_PRELOADING = 25
_HUGE_PAGE = 2 << 20


class Warmer:
    def __init__(self, setup: Setup, user_code: UserCode, before_preloading: Callable[[], None]) -> None:
        self._setup, self._user_code = setup, user_code
        self._before_preloading = before_preloading
        self._rehearsed: set[frozenset[str]] = set()
        self._imported: Counter[str] = Counter()
        self.stash = Stash(user_code, setup.environ)
        # Libraries to import as soon as no child is running.
        self.due: list[str] = []
        patching.keep_installed()
        shortcuts.install()

    def is_ready_for(self, job: Job) -> bool:
        return job.wants in self._rehearsed and not self.due

    def prepare(self, job: Job) -> None:
        wants = job.wants
        if wants not in self._rehearsed:
            self._rehearsed.add(wants)
            self._rehearse(wants)
        token = abc.get_cache_token()
        if self.due:
            # A library may look for a module of the user's, and must find what it would find in a child.
            path, sys.path = sys.path, [*sys.path, job.root]
            self._preload()
            sys.path = path
        # Registering with any ABC empties the caches of all, and each child would walk every class to refill them.
        if token != abc.get_cache_token():
            self._rehearse(wants)

    def _rehearse(self, wants: frozenset[str]) -> None:
        spec = importlib.util.find_spec("pytest_windtunnel.compat.parsing.sample")
        sample = Path((spec and spec.origin) or "")
        job = Job(str(sample), str(sample.parent), wants, arguments={"params": {}})
        # The user's settings may reject the sample, which costs only speed.
        with contextlib.suppress(Exception), shortcuts.without_policies():
            inspection = Inspection(
                job, replace(self._setup, wrappers=()), UserCode([str(sample)]), lambda secrets: None
            )
            with lookups.without_database(inspection.lookups):
                inspection.load(loading.empty_bag(sample, sample.parent))
                codec.dumps(inspection.record())
        for name in [
            name for name in sys.modules if name.startswith("unusual_prefix_") and name.endswith("_sample")
        ]:
            del sys.modules[name]
        self.stash.forget_baseline()
        # A collection in a child would otherwise copy every page that holds an object.
        gc.freeze()

    def expect(self, libraries: list[str], helpers: list[str]) -> None:
        self.due += libraries
        for path in helpers:
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                pristine.compiled(Path(path).read_bytes(), path)

    def hear(self, imported: list[str]) -> None:
        """A child had to import these libraries. Once that has cost enough, the template takes them over."""
        self.due += [
            name for name in imported if self._imported[name] >= _WORTH_PRELOADING and self.stash.is_new(name)
        ]
        self._imported.update(dict.fromkeys(imported, len(imported)))

    def _preload(self) -> None:
        asked: list[object] = []
        listener = _Counting(Locator("<template>", self._user_code), asked, self._setup)
        for name in self.due:
            if self.stash.is_new(name):
                self._before_preloading()
                # If a library hangs, the spare template takes over, and the files that import it time out.
                faulthandler.dump_traceback_later(max(processor.import_timeout(name), 1), exit=True, file=2)
                with lookups.listen(listener), lookups.without_database(listener):
                    self.stash.load(name, asked)
        faulthandler.cancel_dump_traceback_later()
        self.due = []
        gc.freeze()


class _Counting(Lookups):
    def __init__(self, locator: Locator, asked: list[object], setup: Setup) -> None:
        super().__init__(locator, "", setup.seeds, Placeholders(), lambda secrets: None)
        self._asked = asked

    def answer(self, kind: str, key: str, found: str | None, *, optional: bool) -> str | None:
        self._asked.append(key)
        return found


def gather_pages() -> None:
    """Move the heap onto huge pages, which Linux 6.1 and later forks and frees in half the time."""
    if sys.platform != "linux":
        return
    import ctypes

    madvise = ctypes.CDLL(None).madvise
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, mode, _, _, _, *name = line.split()
        start, end = (int(address, 16) for address in span.split("-"))
        start, end = -(-start // _HUGE_PAGE) * _HUGE_PAGE, end // _HUGE_PAGE * _HUGE_PAGE
        if mode == "rw-p" and name in ([], ["[heap]"]) and start < end:
            madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _MADV_COLLAPSE)
