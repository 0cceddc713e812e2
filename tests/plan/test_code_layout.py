import ast

from pytest_windtunnel.checks.shared.text_diff import changed_lines
from pytest_windtunnel.plan.code_layout import laid_out, without_spacing

CALL = "rows = hook.run(table=f'{name}, (x)', columns=['a', 'b'], timeout=%s, note='" + "n" * 60 + "').all()"
QUERY = 'run("""\n    SELECT id, name, address, country\n    FROM customers\n    WHERE %s\n""")'


def signed_lines(template, before, after):
    texts = [laid_out(ast.unparse(ast.parse(template % value))) for value in (before, after)]
    return [" ".join(line.split()) for line in changed_lines(*texts) if line[0] in "+-"]


def test_one_argument_of_a_long_call_is_one_line_and_the_code_means_the_same():
    assert signed_lines(CALL, 10, 20) == ["- timeout=10,", "+ timeout=20,"]
    assert ast.unparse(ast.parse(laid_out(CALL % 10))) == CALL % 10


def test_a_query_is_compared_by_its_own_lines_whatever_quotes_it_holds():
    assert signed_lines(QUERY, "a = 1", "a = 'b'") == ["- WHERE a = 1", "+ WHERE a = 'b'"]


def test_spacing_within_a_string_is_told_from_any_other_change():
    assert without_spacing(r"run('\n  SELECT a\n\tFROM t\n')") == without_spacing("run('SELECT a FROM t')")
    assert without_spacing(r"run('a\\nb')") != without_spacing("run('a b')")
