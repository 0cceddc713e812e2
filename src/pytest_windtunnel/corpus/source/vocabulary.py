"""What well-known names do, once resolved through imports. `a.B().c` is a method of an instance of `a.B`."""

from __future__ import annotations

import ast
import re

IO_MODULES = (
    "MySQLdb",
    "boto3",
    "botocore",
    "ftplib",
    "google.cloud",
    "http.client",
    "httpx",
    "psycopg2",
    "pymongo",
    "pymysql",
    "redis",
    "requests",
    "smtplib",
    "snowflake.connector",
    "socket",
    "sqlalchemy.create_engine",
    "sqlalchemy.engine.create_engine",
    "urllib.request",
    "urllib3",
)
_CLOCKS = {
    *(f"datetime.datetime.{name}" for name in ("now", "today", "utcnow")),
    "datetime.date.today",
    *(f"time.{name}" for name in ("time", "time_ns", "monotonic", "perf_counter")),
    *(f"pendulum.{name}" for name in ("now", "today", "yesterday", "tomorrow")),
    *(f"pendulum.DateTime.{name}" for name in ("now", "today", "utcnow")),
    "pendulum.Date.today",
    "airflow.utils.timezone.utcnow",
    "airflow.sdk.timezone.utcnow",
    "airflow.utils.dates.days_ago",
}
# With more arguments than this, they convert a given time and read no clock.
_CLOCKS_BY_DEFAULT = {"time.localtime": 0, "time.gmtime": 0, "time.ctime": 0, "time.strftime": 1}
_CHANCE = {"uuid.uuid1", "uuid.uuid4", "uuid.uuid7", "os.urandom", "os.getpid"}
# A task imports the file again to get these, so the scheduler never sees them change.
NEVER_SERIALIZED = ("user_defined_macros", "user_defined_filters")
_CONVERTING_BUILTINS = {"str", "int", "float", "repr", "format", "round", "abs", "dict", "list", "tuple"}
_CONVERTING_MODULES = ("datetime.", "pendulum.", "json.dumps", "os.path.join", "textwrap.", "dateutil.")
# A file with none of these words has nothing for the source checks, and need not be analysed.
_WORDS = {name.partition(".")[0] for name in (*IO_MODULES, *_CHANCE, "time", "random", "secrets")} - {"os"}
_WORDS |= {name.rpartition(".")[2] for name in (*_CLOCKS, *_CHANCE)}
_WORDS |= {"Variable", "Connection", "get_connection", "get_connection_from_secrets"}


def may_matter(source: bytes) -> bool:
    return not _WORDS.isdisjoint(re.findall(r"\w+", source.decode("latin-1"), re.ASCII))


def varies(name: str, call: ast.Call, *, seeded: bool) -> bool:
    if name.startswith("random.") and name.count(".") == 1:
        return not seeded and name not in ("random.seed", "random.Random", "random.SystemRandom")
    if name in _CLOCKS_BY_DEFAULT:
        return len(call.args) <= _CLOCKS_BY_DEFAULT[name]
    return name in _CLOCKS or name in _CHANCE or name.startswith(("secrets.token_", "random.SystemRandom()."))


def passes_variation_on(name: str | None, callee: ast.expr) -> bool:
    """Whether the result is sure to vary when an argument does. Of a user's helper nothing is known."""
    if name:
        return name.startswith(_CONVERTING_MODULES) or _in_airflow(name, "Param")
    if isinstance(callee, ast.Attribute):
        return callee.attr in ("format", "join", "replace")
    return isinstance(callee, ast.Name) and callee.id in _CONVERTING_BUILTINS


def _in_airflow(name: str | None, *last: str) -> bool:
    return (
        name is not None
        and name.startswith("airflow.")
        and name.removesuffix("()").endswith(tuple(f".{part}" for part in last))
    )


def makes_dag(name: str | None) -> bool:
    return _in_airflow(name, "DAG", "dag") and not (name or "").endswith("()")


def decorator_kind(name: str | None) -> str:
    """What calling the decorated function does: "dag" and "group" run its body, "plain" too, "task" does not."""
    if _in_airflow(name, "dag"):
        return "dag"
    if _in_airflow(name, "task_group"):
        return "group"
    if name and name.startswith("functools."):
        return "plain"
    return "task" if name and name.startswith("airflow.") else "unknown"


def is_named_like_task(callee: ast.expr) -> bool:
    last = callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")
    return last.endswith(("Operator", "task", "Sensor"))
