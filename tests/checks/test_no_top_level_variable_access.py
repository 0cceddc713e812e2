import pytest
from analysis.import_kit import lines

from pytest_windtunnel.checks import no_top_level_variable_access


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import airflow.sdk as sdk; sdk.Connection.get('c')", [1]),
        ("from airflow.hooks.base import BaseHook as H; H.get_connection('c')", [1]),
        ("from airflow import models; models.Connection.get_connection_from_secrets('c')", [1]),
        ("from tkinter import Variable; Variable.get('k')", []),
    ],
)
def test_lookups_are_resolved_by_origin_and_not_by_spelling(code, expected):
    assert lines(no_top_level_variable_access, code) == expected
