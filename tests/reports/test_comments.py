"""Exceptions in place."""

import pytest

from pytest_windtunnel.reports.comments import WHOLE_FILE, names_by_line
from support import healthy, source

C = "# windtunnel: ignore[test_x]"


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        (f"{C}\na()\nb()", {WHOLE_FILE}),
        (f'#!/bin/python\n"""Doc."""\n\n{C}\na()', {WHOLE_FILE}),
        (f"a()  {C} because\nb()", {1}),
        (f"a()\nb()  # noqa: E501  {C}\nc()", {2}),
        (f"a()\n{C}\n\n# More.\nb()\nc()", {5}),
        (f"a()\nwith DAG(\n  x,  {C}\n):\n  b()", {2, 3}),
        (f"with DAG():\n  a()\n  b()  {C}", {3}),
        (f"x = [\n  a(),\n  b(\n  ),  {C}\n]", {1, 3, 4}),
        (f"a()\n@dag(\n)\ndef f():  {C}\n  b()", {2, 4}),
        (f"a('{C}')", set()),
        (f'"""\n{C}\n"""\na()', set()),
        ("a()  # windtunnel: ignore", set()),
        ("a()  # windtunnel: ignore[y]", set()),
        ("a()  #windtunnel:ignore[ y, x ]", {1}),
    ],
)
def test_a_comment_covers_its_own_statement_or_the_file(text, lines):
    assert {line for line, names in names_by_line(text).items() if "x" in names} == lines


def test_comments_except_only_what_they_name_and_never_an_import_error(project):
    ignore = "# windtunnel: ignore[no_top_level_variable_access]"
    windows = f"{ignore} déjà vu\n" + healthy("top", "Variable.get('top', 1)")
    project.write(
        {
            "dags/line.py": healthy("line", f"Variable.get('a', 1)  {ignore}\nVariable.get('shown', 1)"),
            "dags/top.py": windows.replace("\n", "\r\n").encode("utf-8-sig"),
            "dags/other.py": healthy(
                "other", "Variable.get('also_shown', 1)  # windtunnel: ignore[no_top_level_io]"
            ),
            "dags/lib/helper.py": source(f"Variable.get('helped', 1)  {ignore}"),
            "dags/.airflowignore": "lib",
            "dags/helped.py": healthy("helped", "import lib.helper"),
            "dags/broken.py": "# windtunnel: ignore[dag_bag_integrity]\n" + source("1 / 0"),
        }
    )
    run = project.smoke().expect(1)
    lookups = run.failures["test_no_top_level_variable_access"]
    assert [line.split(": ")[0] for line in lookups.splitlines() if line[0] != " "] == [
        "dags/line.py:3",
        "dags/other.py:2",
    ]
    assert "ZeroDivisionError" in run.failures["test_dag_bag_integrity"]
    assert "3 findings excepted by comments" in run.output
