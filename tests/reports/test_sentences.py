from pathlib import Path

import pytest

from pytest_windtunnel import Finding, Location
from pytest_windtunnel.reports import acceptance, baseline
from pytest_windtunnel.settings import Settings

LOOKUPS, NETWORK, POOLS = (
    "test_no_top_level_variable_access",
    "test_no_top_level_network",
    "test_pool_references_exist",
)
ROOT = Settings(root=Path("/r"))


@pytest.mark.parametrize(
    ("check", "stored", "message", "subject", "matches"),
    [
        (POOLS, "task 't' of Dag 'd' uses the pool 'p'", "reworded", ("d", "t", "p"), True),
        (POOLS, "task 't' of Dag 'd' uses the pool 'p_2'", "reworded", ("d", "t", "p"), False),
        (POOLS, "task 'g.t' of Dag 'd' uses the pool 'p'", "reworded", ("d", "t", "p"), False),
        (POOLS, "task 't' of Dag 'd' uses the pool '***'", "reworded", ("d", "t", "<Variable pool>"), True),
        (POOLS, "has no subject", "has none", (), False),
        (
            NETWORK,
            "connects to api.example.com",
            "connects to a host from a Variable or Connection",
            ("***",),
            True,
        ),
        (NETWORK, "connects to a host from a Variable or Connection", "connects to db", ("db",), True),
        (NETWORK, "connects to api.example.com", "connects to example.com", ("example.com",), False),
    ],
)
def test_an_entry_of_version_1_matches_by_its_sentence_or_by_the_subjects_names(
    check, stored, message, subject, matches
):
    entries = baseline.parse(f"version: 1\na.py: {check}: {stored}").entries
    finding = Finding(Location("/r/a.py", 1), message, check=check, subject=subject)
    assert acceptance.match([finding], entries, ROOT).new == ([] if matches else [finding])


def test_a_new_finding_cannot_take_the_entry_of_one_whose_sentence_is_unchanged():
    new, old = (
        Finding(Location("/r/a.py", 1), text, check=POOLS, subject="t") for text in ("t is new", "t is old")
    )
    entries = baseline.parse(f"version: 1\na.py: {POOLS}: t is old").entries
    assert [finding.message for finding in acceptance.match([new, old], entries, ROOT).new] == ["t is new"]
