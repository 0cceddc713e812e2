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
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from pytest_windtunnel.compat import processor
from pytest_windtunnel.compat.onimport import ImportWatch
from pytest_windtunnel.compat.patching import wrapped
from pytest_windtunnel.parsing.jobs import StartState
from pytest_windtunnel.parsing.spies.input_log import untraced
from pytest_windtunnel.parsing.stopwatch import Stopwatch
from pytest_windtunnel.parsing.user_code import Locator, UserCode, forget_module
from pytest_windtunnel.sandbox.linked_files import has_links, links_protected

WRAP_HOOK = "pytest_airflow_wrap_parse"
# They are at work in this process, but what they have imported is no reason to keep it.
_RUNNERS = {"pytest", "_pytest", "pluggy", "coverage"}
# The patches that last as long as the process.
lasting_patches = ExitStack()
# The user's modules that a conftest has imported, by name.
_conftest_copies: dict[str, ModuleType] = {}
_prefers_fresh_helpers = False


def shed_pytest(state: StartState) -> None:
    os.chdir(state.cwd)
    os.environ.clear()
    os.environ.update(state.environ)
    sys.path[:] = state.path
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


def forget_pytests_packages(pytest_modules: frozenset[str], user_code: UserCode) -> None:
    """After a bare `import xml`, production has no `xml.etree`, although pytest has imported it.

    A package stays if a conftest, a patch or this plugin holds on to it, or if it cannot be imported twice.
    """
    members: dict[str, list[Any]] = {}
    for name, module in list(sys.modules.items()):
        members.setdefault(name.partition(".")[0], []).append(module)
    late = {name.partition(".")[0] for name in sys.modules.keys() - pytest_modules}
    packages = {name for name in members if "__path__" in getattr(sys.modules.get(name), "__dict__", ())}
    idle = {
        name
        for name in packages - {*late, *_RUNNERS, "encodings", __name__.partition(".")[0]}
        if f"_{name}" not in sys.modules
        and all(_is_as_installed(module, user_code) for module in members[name])
    }
    holders = list((packages | late) - idle - _RUNNERS)
    for holder in holders:
        held = idle.intersection(name for module in members[holder] for name in _packages_held_by(module))
        idle -= held
        holders += held
    for name in [name for name in sys.modules if name.partition(".")[0] in idle]:
        del sys.modules[name]


def _is_as_installed(module: Any, user_code: UserCode) -> bool:
    if type(module) is not ModuleType or isinstance(module.__loader__, ExtensionFileLoader):
        return False
    classes = [member for member in vars(module).values() if type(member) is type]
    return (vars(module).get("__file__") or "") not in user_code and not any(
        type(member).__module__ == "unittest.mock"
        or (type(member) is FunctionType and member.__code__.co_filename in user_code)
        for owner in (module, *classes)
        for member in vars(owner).values()
    )


def _packages_held_by(module: Any) -> Iterator[str]:
    for member in list(getattr(module, "__dict__", {}).values()):
        # `type(...)`, because isinstance would wake a lazy proxy.
        if issubclass(type(member), ModuleType):
            yield str(ModuleType.__getattribute__(member, "__dict__").get("__name__")).partition(".")[0]
        else:
            defined = member if issubclass(type(member), type | FunctionType) else type(member)
            yield str(defined.__module__).partition(".")[0]


@functools.cache
def compiled(source: bytes, path: str) -> CodeType:
    """Children inherit what the fork server has compiled. Code holds no state, so nothing else is shared."""
    return compile(source, path, "exec", dont_inherit=True)


def start_airflow(state: StartState, user_code: UserCode) -> dict[str, str]:
    """Returns the errors of plugins."""
    from pytest_windtunnel.parsing.lookups.answers import Lookups
    from pytest_windtunnel.parsing.masking import Masker

    def get_code(real: Callable[..., Any], loader: SourceFileLoader, fullname: str) -> CodeType | None:
        __tracebackhide__ = True
        # The user's folders are not ours to write to, and a stale .pyc must not decide a verdict.
        is_own = loader.path in user_code
        return compiled(loader.get_data(loader.path), loader.path) if is_own else real(loader, fullname)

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
    processor.mend_encryption()
    lookups, before = Lookups(Locator("<plugins>", user_code), state.seeds), set(sys.modules)
    with lookups.answering(), lookups.without_database():
        errors = processor.load_plugins()
    # A Dag file that imports one of these must run it again, or its lookups would go unseen.
    for name in sorted(user_code.modules(sys.modules.keys() - before), reverse=True):
        if not name.startswith("airflow."):
            forget_module(name)
    for name in sorted(from_conftests, reverse=True):
        if (
            from_conftests[name] not in state.conftests
            and not name.startswith("airflow")
            and name in sys.modules
        ):
            # After that run the file gets the conftest's copy, with whatever the conftest has patched in it.
            _conftest_copies[name] = forget_module(name)
            ImportWatch(name, after=functools.partial(_hand_over, name, state.conftests))
    processor.become_parser()
    return {source: Masker(lookups.secrets).text(str(error)) for source, error in errors.items()}


def prefer_fresh_helpers() -> None:
    """From now on a file gets its own run of a helper, with only the mocks and functions that a conftest put there."""
    global _prefers_fresh_helpers
    _prefers_fresh_helpers = True


def _hand_over(name: str, conftests: tuple[str, ...]) -> None:
    if not _prefers_fresh_helpers:
        sys.modules[name] = _conftest_copies[name]
        return
    for key, member in vars(_conftest_copies[name]).items():
        is_conftests = type(member) is FunctionType and member.__code__.co_filename in conftests
        if is_conftests or type(member).__module__ == "unittest.mock":
            setattr(sys.modules[name], key, member)


def _fill_database(path: Path) -> None:
    with Stopwatch.excusing(), untraced():
        from pytest_windtunnel.sandbox.sqlite import Sqlite

        with closing(Sqlite(path, path.parent)) as database:
            database.create()


def save_coverage() -> None:
    """`os._exit` skips the handler with which coverage.py would do this."""
    if "coverage" in sys.modules and (measurement := sys.modules["coverage"].Coverage.current()):
        measurement.save()
