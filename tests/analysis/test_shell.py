import random
import subprocess

from pytest_windtunnel.analysis import shell

PIECES = [
    *" \n;|&'\"$(){}#\\=*",
    " ",
    " ",
    " ",
    "&&",
    "a",
    "a",
    "b=c",
    "$a",
    "${a}",
    "'a b'",
    "if",
    "in",
    "done",
]


def test_bash_takes_every_script_that_is_passed_without_asking_it():
    dice = random.Random(1)
    scripts = {"".join(dice.choices(PIECES, k=dice.randint(1, 8))) for _ in range(20_000)}
    plain = sorted(filter(shell.is_plain, scripts))
    assert len(plain) > 500
    answer = subprocess.run(["bash", "-n"], input="\n".join(plain), capture_output=True, text=True)
    assert (answer.returncode, answer.stderr) == (0, "")
