"""The interpreter on plain Python, which is also the judge of what it says. No Airflow is imported."""

import random
import runpy
import textwrap

import pytest

from pytest_windtunnel.analysis.interpreter import Interpreter
from pytest_windtunnel.analysis.program import Program
from pytest_windtunnel.analysis.values import UNKNOWN, Arguments, Doubt, Vague
from pytest_windtunnel.parsing.user_code import UserCode


class Recorder(Interpreter):
    def call(self, callee, arguments):
        if callee is print:
            self.printed = arguments.positional[0], self.doubt, [line for _, line in self.places]
        return super().call(callee, arguments)


@pytest.fixture
def read(tmp_path):
    """Gives the live function `f` of the code, the interpreter after it has walked `f`, and what `f` may return."""

    def read(code, **helpers):
        path = tmp_path / "module.py"
        path.write_text(textwrap.dedent(code).lstrip("\n"))
        for name, text in helpers.items():
            (tmp_path / f"{name}.py").write_text(text)
        function = runpy.run_path(str(path))["f"]
        walker = Recorder(Program(UserCode(()), [str(tmp_path)], load=lambda name: None))
        return function, walker, walker.call(function, Arguments([UNKNOWN]))

    return read


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("def f(x): return 'a' + 'b'", {"ab"}),
        ("def f(x): return f'{1}_%s' % ('a' if x else 'b')", {"1_a", "1_b"}),
        ("NAME = 'n'\ndef g(a, b='-'): return a + b + NAME\ndef f(x): return g('m')", {"m-n"}),
        ("def f(x):\n    if x:\n        return 1", {1, None}),
        ("def f(x):\n    if x and False:\n        return 1\n    return 2", {2}),
        ("def f(x):\n    d = {'k': 1}\n    d['k'] = 2\n    return d['k']", {2}),
        ("def f(x):\n    match 'b':\n        case 'a': return 1\n        case _: return 2", {2}),
        (
            "class A:\n    def __init__(s, n): s.n = n\n    def m(s): return s.n\ndef f(x): return A(3).m()",
            {3},
        ),
        ("def f(x):\n    from late import NAME\n    return NAME", {"late"}),
        ("def f(x): return x or 'a'", {Vague.ANYTHING, "a"}),
        ("def f(x): return f(x)", {Vague.ANYTHING}),
        ("def f(x): return " + " + ".join(["'c'"] * 900), {"c" * 900}),
    ],
    # A set prints in another order in each process, and xdist needs the same ids in all.
    ids=lambda value: value[:40] if isinstance(value, str) else "",
)
def test_what_a_function_may_return(read, code, expected):
    assert set(read(code, late="NAME = 'late'\nraise SystemExit")[2]) == expected


@pytest.mark.parametrize(
    ("body", "doubt"),
    [
        ("print(1)", Doubt()),
        ("for _ in x:\n    print(1)", Doubt(conditional=True)),
        ("if x:\n    return\nprint(1)", Doubt(conditional=True, branched=True)),
        ("if x.has_rows:\n    print(1)", Doubt(conditional=True, branched=True)),
        ("x or print(1)", Doubt(conditional=True, caught=True, optional=True)),
        ("try:\n    print(1)\nexcept ERRORS:\n    pass", Doubt(caught=True, swallowed=(KeyError, OSError))),
        ("try:\n    print(1)\nexcept OSError:\n    pass", Doubt(swallowed=(OSError,))),
        ("try:\n    print(1)\nexcept Exception:\n    raise", Doubt()),
    ],
)
def test_how_sure_a_call_is_to_run_and_to_raise(read, body, doubt):
    code = "ERRORS = (KeyError, OSError)\ndef f(x):\n" + textwrap.indent(body, "    ")
    assert read(code)[1].printed[1] == doubt


def test_a_place_names_every_call_on_the_way(read):
    assert read("def g():\n    print('a')\ndef f(x):\n    g()")[1].printed == (("a",), Doubt(), [2, 4])


def test_no_property_and_no_function_of_the_users_is_run(read):
    code = """
        class A:
            @property
            def p(self): raise SystemExit
            def __getattr__(self, name): raise SystemExit
        a = A()
        def f(x): return a.p, a.q, exit()
    """
    assert read(code)[1].calls == 1


def test_whatever_python_returns_is_among_the_choices(read):
    dice = random.Random(13)
    statements = (
        "{0} = {1} + 'x'",
        "{0} = helper({1})",
        "{0} = {1} if x == 1 else 'y'",
        "if x == 2:\n    {0} = 'z'\nelse:\n    {0} = {1}.upper()",
        "if {1} == 'a':\n    return {0}",
        "if x == 0 or {1} != 'b':\n    {0} = f'<{{{1}}}>'",
        "for item in ('p', 'q'):\n    {0} = item",
        "try:\n    {0} = {{'a': 'A'}}[{1}]\nexcept KeyError:\n    {0} = 'k'",
    )
    known = 0
    for _ in range(150):
        body = "\n".join(dice.choice(statements).format(*dice.choices("ab", k=2)) for _ in range(3))
        body = textwrap.indent(f"a, b = 'a', 'b'\n{body}\nreturn a", "    ")
        code = f"def helper(s): return s + '!'\ndef f(x):\n{body}"
        function, _, choices = read(code)
        if not any(type(choice) is Vague for choice in choices):
            known += 1
            assert {function(x) for x in range(3)} <= set(choices), code
    assert known > 50
