"""What a secret becomes in text, and what stays whole."""

import json
import random
import string

import pytest

from pytest_windtunnel.parsing.masking import Masker
from pytest_windtunnel.parsing.secret_parts import parts_of
from support import healthy

HOOK = "https://hooks.example.com/services/T0/fake-hook-secret?key=fake-query-key"


def masked(text, value, kind="variable", source=""):
    return Masker(parts_of(kind, "k", value), lambda: source).text(text)


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        ("eu-west", "in eu-west, not eu-western", "in <Variable k>, not eu-western"),
        ("eu", "in eu", "in eu"),
        ('{"a": ["first", "second"]}', "second first", "<Variable k>[a][1] <Variable k>[a][0]"),
        (HOOK, "url: /services/T0/fake-hook-secret (Caused", "url: <Variable k> (Caused"),
        (HOOK, "host='hooks.example.com' fake-query-key", "host='<Variable k>' <Variable k>"),
        (HOOK, "see https://docs.example.com", "see https://docs.example.com"),
        ("pg://etl:p%40ssword@db/x", "login with p@ssword", "login with <Variable k>"),
        ("fake-long-token" + "x" * 300, "int(): 'fake-long-tokenxxx", "int(): '<Variable k>"),
        ("sales-exports", "sales-experiments", "sales-experiments"),
        ("line one of it\nline two of it", repr("line one of it\nline two of it"), "'<Variable k>'"),
    ],
)
def test_a_variable_shows_as_its_key(value, text, expected):
    assert masked(text, value) == expected


@pytest.mark.parametrize(
    "value",
    [
        "postgres://etl:fake-password@db.example.com/sales?key=fake-extra",
        json.dumps({"host": "db.example.com", "password": "fake-password", "extra": '{"a": "fake-extra"}'}),
    ],
)
def test_of_a_connection_only_the_secrets_are_masked(value):
    text = masked("db.example.com fake-password fake-extra", value, "connection")
    assert text == "db.example.com <Connection k> <Connection k>"


def test_what_the_source_spells_out_stays_whole():
    assert masked("No module named 'shop_helpers'", "shop", source="import shop_helpers").endswith(
        "'shop_helpers'"
    )
    assert masked("in shop", "shop", source="import workshop") == "in <Variable k>"


def test_no_secret_and_no_long_beginning_of_one_survives_in_any_spelling():
    dice = random.Random(5)
    for _ in range(300):
        secret = (
            "".join(dice.choices(string.ascii_letters + "'\"\\/%é\n ", k=dice.randint(8, 30))).strip()
            + "S3cret00"
        )
        spelling = dice.choice(
            [secret, repr(secret), json.dumps(secret), secret[: dice.randint(8, 30)] + "..."]
        )
        assert masked(f"got {spelling} here", secret).count("<Variable k>") >= 1, secret
        assert "S3cret00" not in masked(f"got {spelling} here", secret)


def test_our_own_sentences_and_names_stay_whole_around_a_masked_word():
    masker = Masker(parts_of("variable", "k", "test"), names=lambda: ["load_test"])
    ours = "Add rows in a fixture. The test environment lacks credentials; see test_keys_exist and load_test."
    assert (
        masker.message(f"{ours} It got 'test', a test.") == f"{ours} It got '<Variable k>', a <Variable k>."
    )


def test_a_common_word_is_masked_in_what_the_file_said_and_nowhere_else(project):
    fails = "raise RuntimeError('Your default credentials were not found: ' + Variable.get('stage'))"
    project.write({"dags/a.py": healthy("a", fails)})
    failure = project.smoke("-k", "integrity", env={"AIRFLOW_VAR_STAGE": "environment"}).failures
    assert "were not found: <Variable stage>" in failure["test_dag_bag_integrity"]
    assert "The test environment lacks credentials" in failure["test_dag_bag_integrity"]
