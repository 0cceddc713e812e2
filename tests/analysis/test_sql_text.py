import contextlib
import random

import pytest

from pytest_windtunnel.analysis import sql_text
from pytest_windtunnel.analysis.render_limits import GivenUp
from pytest_windtunnel.analysis.sql_grammars import grammar_of
from pytest_windtunnel.analysis.stand_ins import mark_of

# Each member is a piece that a template might well fill in.
QUERY = [
    "with recent as (select 1)",
    "select",
    "a,",
    "count(*) as n,",
    "case",
    "when a > 1 then 'x'",
    "else 'y' end",
    "from",
    "shop.orders o",
    "left join u",
    "on o.a = u.a",
    "where b in",
    "(1, 2)",
    "and c =",
    "'d'",
    "group by a",
    "order by a",
    "desc",
    "limit",
    "5",
    ";",
    "delete from t",
]


@pytest.mark.parametrize("dialect", ["postgres", "sqlite", "snowflake", "bigquery"])
def test_unknown_values_in_a_sound_query_cause_no_refusal(dialect):
    dice = random.Random(dialect)
    for _ in range(60):
        pieces = list(QUERY)
        for index in dice.sample(range(len(pieces)), dice.randint(1, 3)):
            pieces[index] = mark_of("var.value.a")
        text = " ".join(pieces)
        with contextlib.suppress(GivenUp):
            assert sql_text.refusal_of(text, grammar_of(dialect), has_parameters=False) is None, text


@pytest.mark.parametrize("dialect", ["postgres", "sqlite", "snowflake"])
def test_a_fault_behind_filled_holes_has_its_offset_in_the_query(dialect):
    text = f"select 'é' from {mark_of('a')}.t where b in %(ids)s and c = 1 and d = 2)"
    assert sql_text.refusal_of(text, grammar_of(dialect), has_parameters=True).offset == len(text) - 1
