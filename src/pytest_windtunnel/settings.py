"""Every flag and ini key, in one table, validated into a frozen `Settings`."""

from __future__ import annotations

import argparse
import math
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pytest

Kind = Literal["bool", "string", "lines", "path", "paths"]
_EMPTY: dict[Kind, Any] = {"bool": False, "string": None, "lines": (), "path": None, "paths": ()}
_SQL_DIALECTS = (
    "athena",
    "bigquery",
    "clickhouse",
    "databricks",
    "duckdb",
    "hive",
    "mysql",
    "oracle",
    "postgres",
    "presto",
    "redshift",
    "snowflake",
    "spark",
    "sqlite",
    "trino",
    "tsql",
    "none",
)


class Option(NamedTuple):
    """One row of the table: an ini key, a flag or both, and how its text becomes a value."""

    key: str | None
    flag: str | None
    kind: Kind
    default: Any
    parse: Callable[[Any], Any] | None
    help: str
    # Which of "flag" and "key" take a relative path from the invocation directory, not the root.
    from_cwd: tuple[str, ...]


def _option(
    names: str,
    kind: Kind,
    help: str,
    *,
    default: Any = None,
    parse: Callable[[Any], Any] | None = None,
    from_cwd: tuple[str, ...] = ("flag",),
) -> Any:
    """A field of `Settings`. `names` holds its ini key, its flag, or both with a space between."""
    key = None
    flag = None
    for name in names.split():
        if name.startswith("--"):
            flag = name
        else:
            key = name
    if default is None:
        default = _EMPTY[kind]
    option = Option(key=key, flag=flag, kind=kind, default=default, parse=parse, help=help, from_cwd=from_cwd)
    value = default
    if parse and kind == "lines":
        value = parse(default)
    return field(default_factory=lambda: value, metadata={"option": option})


def _number(convert: type, wanted: str, accept: Callable[[float], bool]) -> Callable[[str], float]:
    """A parser of numbers, which says that a value must be `wanted` if it is not one that `accept` takes."""

    def parse(text: str) -> float:
        with suppress(ValueError):
            number = convert(text)
            if math.isfinite(number) and accept(number):
                return number
        raise ValueError(f"must be {wanted}, not {text!r}")

    return parse


_seconds = _number(float, "a number of seconds above 0", lambda number: number > 0)
_ratio = _number(float, "a number above 0 and at most 1", lambda number: 0 < number <= 1)
_count = _number(int, "a whole number, 0 or more", lambda number: number >= 0)
_positive = _number(int, "a whole number above 0", lambda number: number > 0)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"must be one of {', '.join(choices)}, not {text!r}")
        return text

    return parse


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise ValueError(f"is not a regular expression: {error}") from None


def _directory(path: Path) -> Path:
    if not path.is_dir():
        raise ValueError(f"must be an existing directory, and {path} is not")
    return path


def _module(name: str) -> str:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ValueError(f"must be a dotted module name, not {name!r}")
    return name


def _pairs(lines: tuple[str, ...], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        name, equals, value = (part.strip() for part in line.partition("="))
        # The line is not quoted, since it may hold a secret.
        if not (name and equals):
            raise ValueError(f"takes lines of the form `{form}`, and line {number} is not")
        if name in pairs:
            raise ValueError(f"sets {name!r} twice")
        pairs[name] = value
    return pairs


def _pools(lines: tuple[str, ...]) -> dict[str, float]:
    pools = {}
    for name, slots in _pairs(lines, "name = slots").items():
        try:
            pools[name] = _positive(slots)
        except ValueError as error:
            raise ValueError(f"slots of {name!r} {error}") from None
    return pools


def _sql_dialects(lines: tuple[str, ...]) -> dict[str, str]:
    dialects = _pairs(lines, "conn_id = dialect")
    for conn_id, dialect in dialects.items():
        if dialect not in _SQL_DIALECTS:
            raise ValueError(f"of {conn_id!r} must be one of {', '.join(_SQL_DIALECTS)}, not {dialect!r}")
    return dialects


def _reasons(lines: tuple[str, ...]) -> dict[str, str]:
    reasons = {}
    for line in lines:
        parts = re.fullmatch(r"(?P<path>.+?)\s*:\s+(?P<reason>.+)", line.strip())
        if parts is None:
            raise ValueError(f"takes lines of the form `path: reason`, and {line!r} is not")
        reasons[parts["path"]] = parts["reason"]
    return reasons


def _airflow_options(lines: tuple[str, ...]) -> dict[tuple[str, str], str]:
    options = {}
    for name, value in _pairs(lines, "section.key = value").items():
        section, _, key = name.lower().rpartition(".")
        if not (section and key):
            raise ValueError(f"takes lines of the form `section.key = value`, and {name!r} has no section")
        if (section, key) in options:
            raise ValueError(f"sets {name!r} twice")
        options[section, key] = value
    return options


# fmt: off
@dataclass(frozen=True, eq=False, repr=False)
class Settings:
    """The value of every option in one run. Each field below the first few is made from its row."""

    root: Path = field(default_factory=Path.cwd)
    # The fields that the user set. With none, the plugin waits until something uses Airflow.
    given: frozenset[str] = frozenset()
    verbose: bool = False
    # The Dag folder of the configuration file, of which `--dag-folder` may name a part.
    configured_dag_folder: Path | None = None

    smoke: bool = _option(
        "airflow_smoke --airflow-smoke", "bool", "Add the smoke catalog to the run.")
    dag_folder: Path | None = _option(
        "airflow_dags_folder --dag-folder", "path",
        "The Dag folder, or one Dag file, for the catalog and the fixtures.")
    collect_folder: Path | None = _option(
        "airflow_collect_dags_folder --collect-dag-folder", "path",
        "Give each Dag file below this folder an item of its own.", parse=_directory, from_cwd=())
    disabled: tuple[str, ...] = _option(
        "airflow_smoke_disable", "lines", "Names of catalog items to leave out.")
    strict: bool = _option(
        "airflow_smoke_strict", "bool", "Fail on every warning that the baseline lacks, slow parses aside.")
    skip_files: Mapping[str, str] = _option(
        "airflow_smoke_skip_files", "lines",
        "Dag files that cannot import here, as `path: reason`. Every run names them as not checked.",
        parse=_reasons)
    parse_timeout: float = _option(
        "airflow_dag_parse_timeout", "string",
        "Seconds that one file may take to import. Unset, your core.dagbag_import_timeout applies.",
        default=30.0, parse=_seconds)
    slowpoke_ratio: float = _option(
        "airflow_dag_parse_slowpoke_ratio", "string",
        "Warn of a file that takes more than this share of the timeout.", default=0.75, parse=_ratio)

    forbid_variable_access: bool = _option(
        "airflow_forbid_top_level_variable_access", "bool",
        "Fail on a Variable or Connection lookup at import.", default=True)
    forbid_io: bool = _option(
        "airflow_forbid_top_level_io", "bool", "Fail on a call into an I/O module at import.", default=True)
    io_modules: tuple[str, ...] = _option(
        "airflow_top_level_io_modules", "lines", "Modules that count as I/O, in place of the built-in list.")
    forbid_varying_args: bool = _option(
        "airflow_forbid_runtime_varying_dag_args", "bool",
        "Fail on a Dag or task argument that comes from the clock or from chance.", default=True)
    forbid_catchup: bool = _option(
        "airflow_forbid_catchup", "bool", "Fail on a scheduled Dag that enables catchup.")
    forbid_unbounded_expand: bool = _option(
        "airflow_forbid_unbounded_expand", "bool",
        "Fail on a task mapped over runtime data without max_active_tis_per_dag.")
    forbid_default_owner: bool = _option(
        "airflow_forbid_default_owner", "bool", "Fail on a task whose owner is `airflow`.")
    dag_id_pattern: re.Pattern[str] | None = _option(
        "airflow_dag_id_pattern", "string",
        "A regular expression to find in every dag_id. It is not anchored.", parse=_regex)
    required_tags: tuple[str, ...] = _option(
        "airflow_required_dag_tags", "lines", "Tags that every Dag must carry.")
    pools: Mapping[str, int] = _option(
        "airflow_pools", "lines", "Pools that production has, as `name = slots`.", parse=_pools)
    external_dags: tuple[str, ...] = _option(
        "airflow_external_dags", "lines",
        "Ids, or glob patterns, of Dags that live in other repositories. Once set, any other unknown id fails.")
    external_assets: tuple[str, ...] = _option(
        "airflow_external_assets", "lines",
        "Names, URIs or glob patterns of assets produced elsewhere. Once set, any other without a producer fails.")
    sql_dialects: Mapping[str, str] = _option(
        "airflow_sql_dialects", "lines",
        "The dialect of each Connection's SQL, as `conn_id = dialect`. An id may be a glob pattern.",
        parse=_sql_dialects)

    snapshot_dir: Path | None = _option(
        "airflow_dag_snapshot_dir", "path", "Compare each Dag with its JSON snapshot in this folder.")
    update_snapshots: bool = _option(
        "--airflow-smoke-update", "bool", "Rewrite the snapshots instead of comparing them.")
    sample_size: int = _option(
        "airflow_serialization_sample_size", "string",
        "Serialize only this many Dags in a smoke-only run; 0 means all.", default=0, parse=_count)
    sample_seed: str = _option(
        "airflow_serialization_sample_seed", "string", "Decides which Dags the sample holds.", default="0")
    baseline: Path | None = _option(
        "airflow_smoke_baseline", "path",
        "The file of accepted findings, in place of airflow-baseline.txt in the root.")
    accept: bool = _option(
        "--airflow-smoke-accept", "bool",
        "Record today's findings in the baseline, and drop its entries that no longer match.")
    report: Path | None = _option(
        "--airflow-smoke-report", "path",
        "Write the findings to this file: as Markdown if its name ends in .md, and else as SARIF.")
    plan: str | None = _option(
        "--airflow-plan", "string",
        "Run the smoke catalog, and show what the working tree changes since its merge base with this git ref.")
    render_folder: Path | None = _option(
        "--airflow-render", "path",
        "Run the smoke catalog, and write each task's rendered queries, commands and pod into this folder.")

    cache: bool = _option(
        "airflow_cache --airflow-cache", "bool", "Reuse the parse of each file whose inputs have not changed.")
    watch: bool = _option(
        "--airflow-watch", "bool", "Run the smoke catalog, and again on each save, until Ctrl-C.")
    fanout: bool = _option(
        "airflow_dag_bag_fanout --airflow-dag-bag-fanout", "bool",
        "Parse more than four files at once.")
    fanout_workers: int = _option(
        "airflow_dag_bag_fanout_workers", "string",
        "Files parsed at once under fan-out; 0 means one for each core.", default=0, parse=_count)
    fanout_min_files: int = _option(
        "airflow_dag_bag_fanout_min_files", "string",
        "Fan out only from this many files.", default=200, parse=_count)
    fanout_timeout: float = _option(
        "airflow_dag_bag_fanout_timeout", "string",
        "Seconds for the whole fan-out, after which the rest is parsed one file at a time.",
        default=600.0, parse=_seconds)

    plugins_folder: Path | None = _option(
        "airflow_plugins_folder", "path",
        "The plugins folder, in place of `plugins` beside the Dag folder.", parse=_directory)
    local_settings: str | None = _option(
        "airflow_local_settings", "string",
        "A dotted module that acts as airflow_local_settings.", parse=_module)
    airflow_config: Mapping[tuple[str, str], str] = _option(
        "airflow_config", "lines", "Airflow options, as `section.key = value`.", parse=_airflow_options)
    executor: str | None = _option(
        "airflow_executor", "string", "Sets core.executor, which a task's `executor` is checked against.")
    xcom_backend: str | None = _option(
        "airflow_xcom_backend", "string", "An XCom backend for the sandbox. Your real one is never used.")
    secrets_backend: str | None = _option(
        "airflow_secrets_backend", "string", "A secrets backend for the sandbox. Your real one is never used.")
    secrets_backend_kwargs: str | None = _option(
        "airflow_secrets_backend_kwargs", "string", "JSON arguments for airflow_secrets_backend.")
    variables_files: tuple[Path, ...] = _option(
        "airflow_variables_files", "paths", "Files of Variables, as Airflow exports them: JSON, YAML or .env.")
    connections_files: tuple[Path, ...] = _option(
        "airflow_connections_files", "paths", "Files of Connections, as Airflow exports them: JSON, YAML or .env.")
    pools_files: tuple[Path, ...] = _option(
        "airflow_pools_files", "paths", "Files of pools, as Airflow exports them.")
    astro_files: tuple[Path, ...] = _option(
        "airflow_astro_files", "paths", "Astro's airflow_settings.yaml, with Variables, Connections and pools.")
    parse_secrets: str = _option(
        "airflow_parse_secrets --airflow-parse-secrets", "string",
        "`metastore` answers lookups during a parse from seeds and placeholders; `off` leaves them to Airflow.",
        default="metastore", parse=_one_of("metastore", "off"))
    db_url: str | None = _option(
        "airflow_db_url --airflow-db-url", "string",
        "A Postgres server on which to create the test databases, in place of SQLite.")
    allowed_hosts: tuple[str, ...] = _option(
        "airflow_allowed_hosts", "lines",
        "Globs of `host:port` that a unit test's tasks may connect to, beyond localhost.")
    allowed_programs: tuple[str, ...] = _option(
        "airflow_allowed_programs", "lines",
        "Globs of the programs that tasks of your Dags may start in a unit test, such as `bash`.")
    allowed_writes: tuple[str, ...] = _option(
        "airflow_allowed_writes", "lines",
        "Globs of the project's files that a unit test's tasks may create, change or delete.")
    executor_timeout: float = _option(
        "airflow_executor_timeout --airflow-executor-timeout", "string",
        "Seconds that one attempt may take under `run_dag(executor=...)`.", default=300.0, parse=_seconds)
    environments: Mapping[str, str] = _option(
        "airflow_environments", "lines", "Paths for the `environment` marker, as `name = path`.",
        parse=lambda lines: _pairs(lines, "name = path"))

    home_parent: Path | None = _option(
        "airflow_home --airflow-home", "path",
        "Where the run's throwaway directory is made, in place of the system's temporary folder.",
        parse=_directory, from_cwd=("flag", "key"))
    allow_network_home: bool = _option(
        "allow_network_airflow_home --allow-network-airflow-home", "bool",
        "Accept an airflow_home on a network file system, where locks may not hold.")
    retention: str = _option(
        "airflow_home_retention_policy --airflow-home-retention", "string",
        "Which runs keep their directory: `none`, `failed` or `all`.",
        default="none", parse=_one_of("none", "failed", "all"))
    retention_count: int = _option(
        "airflow_home_retention_count --airflow-home-retention-count", "string",
        "How many kept directories remain; older ones are deleted.", default=3, parse=_positive)
# fmt: on

    def reason_to_skip(self, path: str | Path) -> str | None:
        """The reason that `airflow_smoke_skip_files` gives for this file, or None if it is not listed."""
        for name, reason in self.skip_files.items():
            if os.path.realpath(self.root / name) == os.path.realpath(path):
                return reason
        return None


OPTIONS: dict[str, Option] = {row.name: row.metadata["option"] for row in fields(Settings) if row.metadata}


def add_options(parser: pytest.Parser) -> None:
    """Declare every ini key and flag to pytest."""
    group = parser.getgroup("windtunnel", "Airflow checks and fixtures")
    for name, option in OPTIONS.items():
        if option.key:
            _add_key(parser, option.key, option)
        if option.flag:
            group.addoption(option.flag, dest=f"windtunnel_{name}", default=None, help=option.help, **_shape(option))


def _add_key(parser: pytest.Parser, key: str, option: Option) -> None:
    # Each default is empty, so that a key which the user has set can be told from one that is not.
    if option.kind == "bool":
        parser.addini(key, option.help, type="bool", default=None)
    elif option.kind in ("lines", "paths"):
        parser.addini(key, option.help, type="linelist", default=[])
    else:
        parser.addini(key, option.help, default="")


def _shape(option: Option) -> dict[str, Any]:
    """What argparse is told about the flag's value."""
    if option.kind == "bool":
        return {"action": "store_true"}
    if option.kind == "path":
        return {"metavar": "PATH"}
    return {"metavar": "VALUE"}


def read_settings(config: pytest.Config, flags: argparse.Namespace) -> Settings:
    """The run's settings. A flag wins over its ini key, and a wrong value is a usage error that names it."""
    values = {}
    for name, option in OPTIONS.items():
        value = _read_option(config, option, getattr(flags, f"windtunnel_{name}", None))
        if value is not None:
            values[name] = value
    _check_together(values, config.rootpath)
    given = frozenset(values)
    if "plan" in values or "render_folder" in values:
        values["smoke"] = True
    if values.get("watch"):
        values["smoke"] = True
        # A watch holds its records in memory. One that began on cached records would have no library loaded.
        values["cache"] = False
    configured = config.getini("airflow_dags_folder")
    if configured:
        values["configured_dag_folder"] = _absolute(configured, config.rootpath)
    verbose = getattr(flags, "verbose", 0) > 0
    return Settings(root=config.rootpath, given=given, verbose=verbose, **values)


def _read_option(config: pytest.Config, option: Option, flagged: object) -> Any:
    """The option's value from its flag, or else from its ini key. None if neither is set."""
    source = "flag"
    raw = flagged
    try:
        if flagged is None and option.key:
            source = "key"
            raw = _read_key(config, option.key, option)
        if raw in (None, "", []):
            return None
        base = config.rootpath
        if source in option.from_cwd:
            base = config.invocation_params.dir
        return _convert(option, raw, base)
    except (ValueError, TypeError, pytest.UsageError) as error:
        raise pytest.UsageError(f"{getattr(option, source)}: {error}") from None


def _read_key(config: pytest.Config, key: str, option: Option) -> Any:
    """The key's value in the configuration file, where pytest's own TOML table may give a number for a text."""
    try:
        return config.getini(key)
    except (TypeError, pytest.UsageError):
        if option.kind != "string":
            raise
    # Only pytest 9.2 and later can declare a key that takes either.
    config._parser.addini(key, option.help, type="float", default="")
    return config.getini(key)


def _convert(option: Option, raw: Any, base: Path) -> Any:
    """The value that the raw text or lines stand for. A relative path starts at `base`."""
    value: object
    if option.kind == "bool":
        value = bool(raw)
    elif option.kind == "string":
        value = str(raw)
    elif option.kind == "lines":
        value = tuple(raw)
    elif option.kind == "path":
        value = _absolute(raw, base)
    else:
        value = tuple(_absolute(line, base) for line in raw)
    if option.parse:
        return option.parse(value)
    return value


def _absolute(path: str, base: Path) -> Path:
    return Path(os.path.abspath(base / os.path.expanduser(path)))


def _check_together(values: Mapping[str, Any], root: Path) -> None:
    """Refuse what is wrong only in the light of another option, or of pytest's root."""
    if "secrets_backend_kwargs" in values and "secrets_backend" not in values:
        raise pytest.UsageError("airflow_secrets_backend_kwargs: needs airflow_secrets_backend too")
    for name in ("plan", "render_folder"):
        if name in values and values.get("watch"):
            raise pytest.UsageError(f"{OPTIONS[name].flag} is for one run: leave out --airflow-watch")
    for name in values.get("skip_files", ()):
        if not os.path.isfile(root / name):
            raise pytest.UsageError(
                f"airflow_smoke_skip_files: {name} is not a file. A path starts at pytest's root, {root}."
            )
