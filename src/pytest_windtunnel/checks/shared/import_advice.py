"""What to do about a file that does not import, and whether the file or the test environment is at fault."""

from __future__ import annotations

import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.lookups.placeholders import UNREACHABLE, keys_to_seed
from pytest_windtunnel.parsing.records import Failure, FileRecord
from pytest_windtunnel.settings import Settings

TOO_SLOW = "Move slow work into a task. Production parses the file again every few seconds."
# By the failure's kind.
_FIXES = {
    "timeout": TOO_SLOW,
    "crash": "Move the native code that crashes into a task, or pin a build of it that works.",
    "exit": 'Take the exit out, or put it under `if __name__ == "__main__":`.',
    "SystemExit": 'Take the exit out, or put it under `if __name__ == "__main__":`.',
    "EOFError": "Nobody answers a prompt in production. Take the value from a param or the environment.",
    "UnicodeDecodeError": "Save the file as UTF-8. Airflow reads it as that, whatever encoding it declares.",
    "AirflowDagCycleException": "Remove one of the dependencies that form the cycle.",
    "AirflowClusterPolicyViolation": "Change the Dag so that the cluster policy accepts it.",
    "AirflowTimetableInvalid": "Correct the Dag's schedule.",
    "WrapParseError": "Correct the hook in conftest.py. The Dag file itself was not checked.",
    "SyntaxError": "Correct the syntax.",
}
_USUAL_FIX = "Fix the error. Production shows it as an import error, and the file's Dags do not run."
_PATCH_OF_A_CONFTEST = (
    "The error comes from a patch that conftest.py makes as it loads. Production lacks that, so the file may be right. "
    "Move the patch into a fixture, where it reaches only your tests."
)
_SYSTEM_LIBRARY = re.compile(
    r"cannot open shared object|Library not loaded|image not found|\bdlopen\(|undefined symbol"
    r"|GLIBC\w*_[\d.]+' not found"
    r"|(failed to|could not|cannot|can't|unable to) (find|load|open|locate) (\S+ ){0,3}lib|no library called"
    r"|libpq library not found|No JVM shared library",
    re.IGNORECASE,
)
_CREDENTIALS = re.compile(
    r"Credential\w*Error|NoRegionError|ProfileNotFound|ClientAuthenticationError|Invalid kube-config"
    r"|(?i:(unable to locate|could not (automatically )?(find|determine)|no|missing) (\w+ )?credentials"
    r"|credentials (were )?not found)"
)
# The words of a failed connection, which a library or a program may pass on under an exception of its own.
_NO_ROUTE = re.compile(
    r"failure in name resolution|Name or service not known|nodename nor servname|Connection refused"
    r"|Network is unreachable|Could not (resolve host|connect to the endpoint)"
)
_PROVIDER = re.compile(r"OptionalProviderFeature|No filesystem registered for scheme|requires virtualenv")
_UNREACHED_PATH = re.compile(r"\[Errno (2|13|30)\] [\w -]+: '(?P<path>/[^']+)'")
# For each minor version of Python 3: what an older one says of its new syntax and names, or the line that it refuses.
_NEW_IN_PYTHON = {
    11: r"\bexcept\s*\*|No module named 'tomllib'"
    r"|'(UTC|StrEnum|Self|Never|LiteralString|Required|NotRequired|Unpack|assert_never|TaskGroup|chdir|file_digest)'",
    12: r"f-string(: unmatched|: expecting '}'| expression part cannot include)"
    r"|(?m:^(type \w+(\[.*\])? =|(async def|def|class) \w+\[))|'(batched|override|TypeAliasType)'",
    13: r"'(TypeIs|ReadOnly|deprecated|process_cpu_count)'",
    14: r"multiple exception types must be parenthesized|No module named '(annotationlib|compression)'|'uuid[678]'",
}
_STANDARD_MODULES = {*sys.stdlib_module_names, "tomllib", "annotationlib", "compression"}
_NAME_OF_A_MODULE = re.compile(r"(from|module|No module named) '(?P<package>\w+)")
_PATCH = "patch that client with pytest_airflow_wrap_parse"
_KEYS_NAMED = 8


def fix_for(failure: Failure, record: FileRecord, settings: Settings) -> str:
    """The fix for one of the record's failures."""
    python = _python_needed(failure)
    if python:
        return _gap(f"Python 3.{python} or later", "Run pytest on production's version of Python")
    if failure.missing_module and not holds_placeholder(failure.missing_module):
        return _for_missing_module(failure.missing_module, settings)
    gap = _for_gap_of_environment(failure) or _for_path_of_servers(failure, settings)
    if gap:
        return gap
    if _is_raised_in_conftest(failure):
        return _PATCH_OF_A_CONFTEST
    keys = listed(keys_to_seed(record, failure))
    if not keys:
        return _for_error(failure)
    seed = f"seed {keys} in an export file or the environment"
    if record.placeholders:
        return (
            f"It ran on placeholders, and may need a real value: {seed}. If it connects at import, {_PATCH}."
        )
    return f"{_for_error(failure)} It may only lack a real value: {seed}."


def listed(keys: Sequence[str]) -> str:
    """The first few of the keys, and the number of the others."""
    named = ", ".join(keys[:_KEYS_NAMED])
    if len(keys) > _KEYS_NAMED:
        return f"{named} and {len(keys) - _KEYS_NAMED:,} more"
    return named


def _is_raised_in_conftest(failure: Failure) -> bool:
    """Whether the last of the user's code that ran was a conftest's, which the Dag file had called."""
    if failure.kind in _FIXES or len(failure.frames) < 2:
        return False
    return Path(failure.frames[-1].path).name == "conftest.py"


def _for_gap_of_environment(failure: Failure) -> str | None:
    """The fix, if the test environment lacks something that no Variable or Connection could make up for."""
    if _SYSTEM_LIBRARY.search(failure.message):
        return _gap("a system library", "Install it here as production's image does")
    if _PROVIDER.search(failure.message):
        return _gap("a provider or one of its extras", "Install it here as production has it")
    if _CREDENTIALS.search(failure.message):
        return _gap("credentials", f"Make the client inside a task, {_PATCH}")
    name = _missing_environment_variable(failure)
    if name:
        return _gap(f"the environment variable {name}", "Set it for the run or in conftest.py")
    return None


def _python_needed(failure: Failure) -> int | None:
    """The minor version of a newer Python that has the syntax, or the standard library's name, that failed."""
    if failure.kind == "SyntaxError":
        text = "\n".join([failure.message, *(frame.source for frame in failure.frames[-1:])])
    else:
        module = _NAME_OF_A_MODULE.search(failure.message)
        if not module or module["package"] not in _STANDARD_MODULES:
            return None
        text = failure.message
    for minor, pattern in _NEW_IN_PYTHON.items():
        if sys.version_info < (3, minor) and re.search(pattern, text):
            return minor
    return None


def _for_path_of_servers(failure: Failure, settings: Settings) -> str | None:
    """The fix for an absolute path that lies neither in the project nor in the sandbox."""
    match = _UNREACHED_PATH.search(failure.message)
    if not match or holds_placeholder(match["path"]):
        return None
    path = Path(match["path"])
    ours = (settings.root, settings.dag_folder, Path(tempfile.gettempdir()))
    if any(folder and path.is_relative_to(folder) for folder in ours):
        return None
    remedy = "Provide it here"
    # Such as /opt/airflow/dags/config.yaml for dags/config.yaml.
    for start in range(1, len(path.parts)):
        own = Path(*path.parts[start:])
        if (settings.root / own).exists():
            remedy = f"If it is the project's {own}, make the path from __file__"
            break
    return _gap("a path of the servers", remedy)


def _for_error(failure: Failure) -> str:
    if UNREACHABLE.search(failure.kind) or _NO_ROUTE.search(failure.message):
        return _gap("a service that the import connects to", f"Connect inside a task, {_PATCH}")
    if "cannot import name" in failure.message:
        return "Import the name from where the installed version keeps it."
    return _FIXES.get(failure.kind, _USUAL_FIX)


def _gap(what: str, remedy: str) -> str:
    return (
        f"The test environment lacks {what}; where production does not, the file may be right. "
        f"{remedy}, or list the file in airflow_smoke_skip_files."
    )


def _missing_environment_variable(failure: Failure) -> str | None:
    match = re.fullmatch(r"KeyError: '(?P<name>\w+)'", failure.message)
    if match and failure.frames and "environ[" in failure.frames[-1].source:
        return match["name"]
    return None


def _for_missing_module(module: str, settings: Settings) -> str:
    package = module.partition(".")[0]
    if package == "airflow" and not module.startswith("airflow.providers."):
        return f"This version of Airflow has no {module!r}. Import the name from where it now keeps it."
    if package == "airflow" and _is_installed(module.rpartition(".")[0]):
        return (
            f"The installed version of that provider has no {module!r}. "
            "Install the version that production has, or import the name from where this one keeps it."
        )
    if package != "airflow" and any((settings.root / name).exists() for name in (package, f"{package}.py")):
        return (
            "Airflow puts only the Dag, plugins and config folders on sys.path. "
            "If production adds the project's root, say so with `pythonpath = .` in pytest's configuration."
        )
    return f"Install the package that provides {module!r}, here and in production, or correct the import."


def _is_installed(package: str) -> bool:
    """Whether it is a package with code of its own. `airflow.providers` only gathers the others."""
    return any(Path(folder, *package.split("."), "__init__.py").exists() for folder in sys.path)
