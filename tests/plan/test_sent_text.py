import pytest

from pytest_windtunnel.plan.sent_text import as_plain_sql, essence_of_template


@pytest.mark.parametrize(
    ("kind", "before", "after", "is_same"),
    [
        ("sql", "SELECT a,b FROM t", "SELECT a,\n  b /* why */\nFROM t -- how", True),
        ("sql", "SELECT 'a  b'", "SELECT 'a b'", False),
        ("sql", "SELECT '-- a'", "SELECT '-- b'", False),
        ("sql", "SELECT /*+ index(a) */ 1", "SELECT /*+ index(b) */ 1", False),
        ("sql", "SELECT 1 -- a\n, 2", "SELECT 1 -- a , 2", False),
        ("sql", "WHERE a < = 1", "WHERE a <= 1", False),
        ("sql", "SELECT {{ params['a'] }}", 'SELECT {{params["a"]}} {# why #}', True),
        ("command", "run --a --b", "\n  run --a \\\n    --b  # why\n", True),
        ("command", "run --a --b", "run --a\n--b", False),
        ("command", "run --a \\\n --b", "run --a \\ \n --b", False),
        ("command", "echo 'a'b", "echo 'a' b", False),
        ("command", "echo a#1", "echo a#2", False),
        ("command", "cat <<END\n# a\nEND", "cat <<END\n# b\nEND", False),
        ("other", "a  b", "a b", False),
    ],
)
def test_only_comments_and_layout_are_passed_over(kind, before, after, is_same):
    assert (essence_of_template(before, kind) == essence_of_template(after, kind)) is is_same


def test_a_linter_gets_names_in_place_of_marks_outside_quotes():
    query = "SELECT '«ti.xcom_pull('a')»' -- it's\nFROM «var.value.schema».t_<Variable suffix>"
    assert (
        as_plain_sql(query) == "SELECT '«ti.xcom_pull('a')»' -- it's\nFROM var_value_schema.t_Variable_suffix"
    )
