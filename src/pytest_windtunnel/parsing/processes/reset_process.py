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
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

from pytest_windtunnel.compat import processor
from pytest_windtunnel.compat.encryption import load_encryption_key
from pytest_windtunnel.compat.onimport import ImportWatch
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.jobs import StartState
from pytest_windtunnel.parsing.spies.input_log import untraced
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode, forget_module, module_variables
from pytest_windtunnel.sandbox.linked_files import has_links, links_protected

# They are at work in this process, but what they have imported is no reason to keep it.
_RUNNERS = {"pytest", "_pytest", "pluggy", "coverage"}
# The patches that last as long as the process.
lasting_patches = ExitStack()
# The user's modules that a conftest has imported, by name.
_conftest_copies: dict[str, ModuleType] = {}
_conftests: list[str] = []
_prefers_fresh_helpers = False
_replaced_streams: list[object] = []


def shed_pytest(state: StartState) -> None:
    """Undoes what pytest has done to the process: its paths, import hook, streams, handlers and filters."""
    os.chdir(state.cwd)
    os.environ.clear()
    os.environ.update(state.environ)
    sys.path[:] = state.path
    sys.argv[:] = ["airflow", "dag-processor"]
    sys.meta_path[:] = [finder for finder in sys.meta_path if not _is_for_tests(finder)]
    _open_plain_streams()
    sys.breakpointhook = sys.__breakpointhook__
    faulthandler.enable(2)
    logging.root.handlers = [handler for handler in logging.root.handlers if not _is_for_tests(handler)]
    # pytest's `filterwarnings = error` must not turn a deprecation into an import error.
    warnings.resetwarnings()
    for category in (DeprecationWarning, PendingDeprecationWarning, ImportWarning, ResourceWarning):
        warnings.simplefilter("ignore", category)


def _is_for_tests(hook: object) -> bool:
    """Whether this import hook or log handler is pytest's, or is the sandbox's watch for Airflow's import."""
    if isinstance(hook, ImportWatch):
        return hook.name == "airflow"
    return type(hook).__module__.startswith("_pytest.")


def _open_plain_streams() -> None:
    # The old streams stay referenced: closing them would flush pytest's buffers a second time.
    _replaced_streams.extend([sys.stdin, sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__])
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    for name, fd in (("stdout", 1), ("stderr", 2)):
        stream = open(fd, "w", 1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def redirect_output(fd: int) -> None:
    os.dup2(fd, 1)
    os.dup2(fd, 2)


def discard_output() -> None:
    redirect_output(os.open(os.devnull, os.O_WRONLY))


def forget_pytests_packages(pytest_modules: frozenset[str], user_code: UserCode) -> None:
    """Unloads the packages that only pytest has imported.

    After a bare `import xml`, production has no `xml.etree`. A package stays if a conftest, a patch or this plugin
    holds on to it, or if it cannot be imported twice.
    """
    modules_by_package: dict[str, list[object]] = {}
    for name, module in list(sys.modules.items()):
        modules_by_package.setdefault(_package_of(name), []).append(module)
    from_conftests = set(map(_package_of, sys.modules.keys() - pytest_modules))
    packages = {name for name in modules_by_package if "__path__" in module_variables(sys.modules.get(name))}

    unneeded = set()
    for name in packages - from_conftests - _RUNNERS - {"encodings", _package_of(__name__)}:
        has_native_half = f"_{name}" in sys.modules
        if not has_native_half and all(
            _is_as_installed(module, user_code) for module in modules_by_package[name]
        ):
            unneeded.add(name)

    holders = list((packages | from_conftests) - unneeded - _RUNNERS)
    while holders:
        for holder in modules_by_package[holders.pop()]:
            held = unneeded.intersection(_packages_held_by(holder))
            unneeded -= held
            holders += held
    for name in list(sys.modules):
        if _package_of(name) in unneeded:
            del sys.modules[name]


def _package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_as_installed(module: object, user_code: UserCode) -> bool:
    """Whether importing it again would give the same: it is a library's, in Python, and nobody has patched it."""
    if type(module) is not ModuleType or isinstance(module.__loader__, ExtensionFileLoader):
        return False
    if (vars(module).get("__file__") or "") in user_code:
        return False
    classes = [member for member in vars(module).values() if type(member) is type]
    members = [member for owner in (module, *classes) for member in vars(owner).values()]
    return not any(_is_patch(member, user_code) for member in members)


def _is_patch(member: object, files: UserCode | list[str]) -> bool:
    """Whether it is a mock, or a function from one of these files."""
    if type(member) is FunctionType:
        return member.__code__.co_filename in files
    return type(member).__module__ == "unittest.mock"


def _packages_held_by(module: object) -> Iterator[str]:
    for member in list(module_variables(module).values()):
        # Not isinstance, which would wake a lazy proxy.
        kind = type(member)
        if issubclass(kind, ModuleType):
            yield _package_of(module_variables(member).get("__name__"))
        elif issubclass(kind, type | FunctionType):
            yield _package_of(member.__module__)
        else:
            yield _package_of(kind.__module__)


@functools.cache
def compiled(source: bytes, path: str) -> CodeType:
    """Children inherit what the fork server has compiled. Code holds no state, so nothing else is shared."""
    return compile(source, path, "exec", dont_inherit=True)


def start_airflow(state: StartState, user_code: UserCode) -> dict[str, str]:
    """Imports Airflow and loads its plugins, as the Dag processor does. Returns the errors of plugins."""
    from pytest_windtunnel.parsing.lookups.answers import Lookups
    from pytest_windtunnel.parsing.masking import Masker

    def get_code(
        real: Callable[..., CodeType | None], loader: SourceFileLoader, fullname: str
    ) -> CodeType | None:
        __tracebackhide__ = True
        # The user's folders are not ours to write to, and a stale .pyc must not decide a verdict.
        if loader.path in user_code:
            return compiled(loader.get_data(loader.path), loader.path)
        return real(loader, fullname)

    # Collecting while Airflow's objects pile up finds nothing, and slows the import by a third.
    gc.disable()
    home = Path(state.environ["AIRFLOW_HOME"])
    # A watch may add links later.
    if has_links(home) or state.settings.watch:
        lasting_patches.enter_context(links_protected(home))
    forget_pytests_packages(state.pytest_modules, user_code)
    lasting_patches.enter_context(wrapped(SourceFileLoader, "get_code", get_code))
    from_conftests = user_code.modules(sys.modules.keys() - state.pytest_modules)
    importlib.import_module("airflow")
    processor.use_private_database(_fill_database)
    load_encryption_key()
    lookups = Lookups(Locator("<plugins>", user_code), state.seeds)
    before_plugins = set(sys.modules)
    with lookups.answering(), lookups.without_database():
        errors = processor.load_plugins()
    # A Dag file that imports one of these must run it again, or its lookups would go unseen.
    from_plugins = user_code.modules(sys.modules.keys() - before_plugins)
    forget_helpers([name for name in from_plugins if not name.startswith("airflow.")])
    _conftests.extend(state.conftests)
    for name, path in from_conftests.items():
        if path not in state.conftests and not name.startswith("airflow") and name in sys.modules:
            _conftest_copies[name] = sys.modules[name]
    forget_helpers(_conftest_copies)
    processor.become_parser()
    return {source: Masker(lookups.secrets).text(str(error)) for source, error in errors.items()}


def forget_helpers(names: Iterable[str]) -> None:
    """Has the next import of each of these modules of the user's run it again."""
    for name in sorted(names, reverse=True):
        if name in sys.modules:
            forget_module(name)
        if name in _conftest_copies:
            ImportWatch(name, after=functools.partial(_hand_over, name))


def prefer_fresh_helpers() -> None:
    """From now on a file gets its own run of a helper, with only the mocks and functions that a conftest put there."""
    global _prefers_fresh_helpers
    _prefers_fresh_helpers = True


def _hand_over(name: str) -> None:
    """After a helper has run again, gives the file the conftest's copy, with whatever the conftest has patched."""
    if not _prefers_fresh_helpers:
        sys.modules[name] = _conftest_copies[name]
        return
    for key, member in vars(_conftest_copies[name]).items():
        if _is_patch(member, _conftests):
            setattr(sys.modules[name], key, member)


def _fill_database(path: Path) -> None:
    with Stopwatch.excusing(), untraced():
        from pytest_windtunnel.sandbox.sqlite import Sqlite

        with closing(Sqlite(path, path.parent)) as database:
            database.create()


def save_coverage() -> None:
    """Saves coverage.py's data, since `os._exit` skips the handler with which it would do so."""
    if "coverage" in sys.modules:
        measurement = sys.modules["coverage"].Coverage.current()
        if measurement:
            measurement.save()
