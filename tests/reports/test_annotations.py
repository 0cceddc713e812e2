from pytest_windtunnel.reports import annotations
from pytest_windtunnel.reports.rows import Row, Tally


def test_one_cause_is_one_annotation_and_no_habit_pushes_a_break_out():
    rows = [Row("error", "a.py", n, "test_habit", "costs", is_habit=True) for n in range(12)]
    rows += [Row("error", "b.py", n, "test_pools", "unknown pool", cause="pool") for n in range(1, 13)]
    rows += [
        Row("error", "c.py", 1, "test_dag_bag_integrity", "boom"),
        Row("warning", "d.py", 1, "test_x", "odd"),
    ]
    tally = Tally()
    tally.add([], rows)
    messages = [command.rpartition("::")[2] for command in annotations.github_commands(tally.rows)]
    assert messages[:-1] == ["boom", "unknown pool (12 times in 1 file)", "odd", *["costs"] * 8]
