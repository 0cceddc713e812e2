"""The catalog: every check, in the order in which they run."""

from __future__ import annotations

from collections.abc import Iterable

import pytest

from pytest_windtunnel.checks import (
    callables,
    catchup,
    crossdag,
    dag_ids,
    expand,
    integrity,
    io_calls,
    lookups,
    lost,
    network,
    owner,
    pools,
    references,
    roundtrip,
    schedule,
    snapshot,
    stability,
    tags,
    templates,
    varying,
)
from pytest_windtunnel.checks.finding import Check
from pytest_windtunnel.corpus.jobs import PAYLOAD, SERIALIZE
from pytest_windtunnel.settings import Settings

INTEGRITY = "test_dag_bag_integrity"
ROUNDTRIP = "test_dag_serialization_roundtrip"
SNAPSHOT = "test_dag_serialization_snapshot"

CATALOG = (
    Check(INTEGRITY, integrity.find, ("twins",), db_test=True),
    Check(ROUNDTRIP, roundtrip.find, (SERIALIZE,)),
    Check("test_schedule_sanity", schedule.find, (SERIALIZE, "schedule")),
    Check("test_pool_references_exist", pools.find, ("pools",), db_test=True),
    Check("test_no_top_level_variable_access", lookups.find, ("source",), lambda s: s.forbid_variable_access),
    Check("test_no_top_level_io", io_calls.find, ("source",), lambda s: s.forbid_io),
    Check("test_no_runtime_varying_dag_args", varying.find, ("source",), lambda s: s.forbid_varying_args),
    Check("test_templates_render", templates.find, ("templates",)),
    Check("test_task_references_exist", references.find, ("references",)),
    Check("test_cross_dag_references", crossdag.find, ("crossdag", "references")),
    Check("test_callables_can_run", callables.find, ("callables",)),
    Check("test_dag_version_is_stable", stability.find, ("variance", "stability", "network")),
    Check("test_no_lost_dags", lost.find, ("lost", "network")),
    Check("test_no_top_level_network", network.find, ("network",)),
    Check("test_forbid_catchup", catchup.find, (), lambda s: s.forbid_catchup),
    Check("test_no_unbounded_expand", expand.find, (), lambda s: s.forbid_unbounded_expand),
    Check("test_dag_id_pattern", dag_ids.find, (), lambda s: s.dag_id_pattern),
    Check("test_required_dag_tags", tags.find, (), lambda s: s.required_tags),
    Check("test_forbid_default_owner", owner.find, (), lambda s: s.forbid_default_owner),
    Check(SNAPSHOT, snapshot.find, (SERIALIZE, PAYLOAD), lambda s: s.snapshot_dir),
)


def choose_checks(settings: Settings, rules: Iterable[Check]) -> list[Check]:
    checks = {check.name: check for check in CATALOG}
    for check in rules:
        if checks.setdefault(check.name, check) is not check:
            raise pytest.UsageError(f"pytest_airflow_rules: two checks are named {check.name}; rename yours")
    if unknown := [name for name in settings.disabled if name not in checks]:
        raise pytest.UsageError(
            f"airflow_smoke_disable: there is no item {', '.join(unknown)}. The items are {', '.join(checks)}."
        )
    chosen = [
        check for check in checks.values() if check.enabled(settings) and check.name not in settings.disabled
    ]
    if settings.update_snapshots and settings.sample_size and checks[SNAPSHOT] in chosen:
        raise pytest.UsageError(
            "--airflow-smoke-update would rewrite only a sample of the snapshots. "
            "Add -o airflow_serialization_sample_size=0."
        )
    return chosen
