from pytest_windtunnel.checks.shared.text_diff import changed_lines


def test_a_change_of_the_spaces_at_the_end_of_a_line_is_visible():
    assert changed_lines("run \\\n--all", "run \\ \n--all") == ("- run \\", "+ run \\␣", "  --all")
