"""What to do about a file that does not import, and whether the file or the test environment is at fault."""

from __future__ import annotations

import re
from collections.abc import Sequence

from pytest_windtunnel.parsing.lookups.placeholder_values import holds_placeholder
from pytest_windtunnel.parsing.lookups.placeholders import UNREACHABLE, keys_to_seed
from pytest_windtunnel.parsing.records import Failure, FileRecord
from pytest_windtunnel.settings import Settings

TOO_SLOW = "Move slow work into a task. Production parses the file again every few seconds."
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
# As a library or a program that the file runs passes it on, under an exception of its own.
_NO_ROUTE = re.compile(
    r"failure in name resolution|Name or service not known|nodename nor servname|Connection refused"
    r"|Network is unreachable|Could not (resolve host|connect to the endpoint)"
)
_PROVIDER = re.compile(r"OptionalProviderFeature|No filesystem registered for scheme")
_PATCH = "patch that client with pytest_airflow_wrap_parse"
_KEYS_NAMED = 8


def fix_for(failure: Failure, record: FileRecord, settings: Settings) -> str:
    if failure.missing_module and not holds_placeholder(failure.missing_module):
        return _missing_module(failure.missing_module, settings)
    if _SYSTEM_LIBRARY.search(failure.message):
        return _gap("a system library", "Install it here as production's image does")
    if _PROVIDER.search(failure.message):
        return _gap("a provider or one of its extras", "Install it here as production has it")
    if _CREDENTIALS.search(failure.message):
        return _gap("credentials", f"Make the client inside a task, {_PATCH}")
    if name := _environment_variable(failure):
        return _gap(f"the environment variable {name}", "Set it for the run or in conftest.py")
    keys = listed(keys_to_seed(record, failure))
    if keys and record.placeholders:
        return (
            f"It ran on placeholders, and may need a real value: seed {keys} in an export file or "
            f"the environment. If it connects at import, {_PATCH}."
        )
    if UNREACHABLE.search(failure.kind) or _NO_ROUTE.search(failure.message):
        fix = _gap("a service that the import connects to", f"Connect inside a task, {_PATCH}")
    elif "cannot import name" in failure.message:
        fix = "Import the name from where the installed version keeps it."
    else:
        fix = _FIXES.get(failure.kind, _USUAL_FIX)
    return (
        f"{fix} It may only lack a real value: seed {keys} in an export file or the environment."
        if keys
        else fix
    )


def listed(keys: Sequence[str]) -> str:
    more = f" and {len(keys) - _KEYS_NAMED:,} more" if len(keys) > _KEYS_NAMED else ""
    return ", ".join(keys[:_KEYS_NAMED]) + more


def _gap(what: str, remedy: str) -> str:
    return (
        f"The test environment lacks {what}; where production does not, the file may be right. "
        f"{remedy}, or list the file in airflow_smoke_skip_files."
    )


def _environment_variable(failure: Failure) -> str | None:
    key = re.fullmatch(r"KeyError: '(\w+)'", failure.message)
    return key[1] if key and failure.frames and "environ[" in failure.frames[-1].source else None


def _missing_module(module: str, settings: Settings) -> str:
    top = module.partition(".")[0]
    if top == "airflow" and not module.startswith("airflow.providers."):
        return f"This version of Airflow has no {module!r}. Import the name from where it now keeps it."
    if top != "airflow" and any((settings.root / name).exists() for name in (top, f"{top}.py")):
        return (
            "Airflow puts only the Dag, plugins and config folders on sys.path. "
            "If production adds the project's root, say so with `pythonpath = .` in pytest's configuration."
        )
    return f"Install the package that provides {module!r}, here and in production, or correct the import."
