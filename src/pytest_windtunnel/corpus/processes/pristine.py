"""Make a copy of pytest, or a new interpreter, look like the Dag processor to the code that it runs."""

from __future__ import annotations

import faulthandler
import functools
import gc
import importlib.util
import logging
import os
import sys
import warnings
from contextlib import closing
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

from pytest_windtunnel.compat.onimport import ImportWatch
from pytest_windtunnel.corpus.jobs import Setup
from pytest_windtunnel.corpus.usercode import UserCode

WRAP_HOOK = "pytest_airflow_wrap_parse"


def shed_pytest(setup: Setup) -> None:
    os.chdir(setup.cwd)
    os.environ.clear()
    os.environ.update(setup.environ)
    sys.path[:] = setup.path
    sys.argv[:] = ["airflow", "dag-processor"]
    sys.meta_path[:] = [
        finder
        for finder in sys.meta_path
        if not _is_pytests(finder) and not (isinstance(finder, ImportWatch) and finder.name == "airflow")
    ]
    # The old streams stay referenced: closing them would flush pytest's buffers a second time.
    sys.__dict__["_replaced_streams"] = sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    for name, fd in (("stdout", 1), ("stderr", 2)):
        stream = open(fd, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        sys.__dict__.update({name: stream, f"__{name}__": stream})
    sys.breakpointhook = sys.__breakpointhook__
    faulthandler.enable(2)
    logging.root.handlers = [handler for handler in logging.root.handlers if not _is_pytests(handler)]
    # pytest's `filterwarnings = error` must not turn a deprecation into an import error.
    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
        warnings.simplefilter("ignore", category)


def _is_pytests(thing: object) -> bool:
    return type(thing).__module__.startswith("_pytest.")


def load_conftests(setup: Setup) -> Setup:
    """Repeat, in a new interpreter, the patches and hooks that a fork would have inherited."""
    wrappers = []
    for number, path in enumerate(setup.conftests):
        folder, name = os.path.split(path.removesuffix(".py"))
        while os.path.exists(os.path.join(folder, "__init__.py")):
            folder, package = os.path.split(folder)
            name = f"{package}.{name}"
        spec = importlib.util.spec_from_file_location(name if "." in name else f"{name}_{number}", path)
        assert spec
        assert spec.loader
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        sys.path.insert(0, folder)
        spec.loader.exec_module(module)
        sys.path[:] = setup.path
        os.environ.update(setup.environ)
        wrappers += [getattr(module, WRAP_HOOK)] if hasattr(module, WRAP_HOOK) else []
    return replace(setup, wrappers=tuple(reversed(wrappers)))


@functools.cache
def compiled(source: bytes, path: str) -> CodeType:
    """Children inherit what the template has compiled. Code holds no state, so nothing else is shared."""
    return compile(source, path, "exec", dont_inherit=True)


def leave_no_bytecode(user_code: UserCode) -> None:
    """The user's folders are not ours to write to, and a stale .pyc must not decide a verdict."""
    cached = SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if self.path in user_code:
            return compiled(self.get_data(self.path), self.path)
        return cached(self, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]


def start_airflow(setup: Setup, user_code: UserCode) -> dict[str, str]:
    """Returns the errors of plugins."""
    # Collecting while Airflow's objects pile up finds nothing, and slows the import by a third.
    gc.disable()
    leave_no_bytecode(user_code)
    from pytest_windtunnel.compat.parsing import lookups, processor, serialization
    from pytest_windtunnel.corpus.masking import Masker
    from pytest_windtunnel.corpus.placeholders import Placeholders
    from pytest_windtunnel.corpus.secrets import Lookups
    from pytest_windtunnel.corpus.usercode import Locator

    processor.use_private_database(_fill_database)
    processor.mend_encryption()
    secrets: set[str] = set()
    answers = Lookups(Locator("<plugins>", user_code), "", setup.seeds, Placeholders(), secrets.update)
    before = set(sys.modules)
    with lookups.listen(answers), lookups.without_database(answers):
        errors = processor.load_plugins()
    # A Dag file that imports one of these must run it again, or its lookups would go unseen.
    for name in user_code.modules(sys.modules.keys() - before):
        if not name.startswith("airflow."):
            _forget(name)
    processor.become_parser()
    serialization.skip_operator_links()
    return {source: Masker(secrets).text(str(error)) for source, error in errors.items()}


def _fill_database(path: Path) -> None:
    from pytest_windtunnel.sandbox.sqlite import Sqlite

    with closing(Sqlite(path, path.parent)) as database:
        database.create()


def _forget(name: str) -> None:
    module = sys.modules.pop(name)
    parent, _, child = name.rpartition(".")
    if getattr(sys.modules.get(parent), "__dict__", {}).get(child) is module:
        delattr(sys.modules[parent], child)
