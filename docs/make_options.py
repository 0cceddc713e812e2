"""Write options.md from the table in settings.py. `nox -s docs` runs this."""

from pathlib import Path

from pytest_windtunnel.settings import OPTIONS

HEAD = """\
<!-- Written by make_options.py from settings.py. -->

# Options

Ini keys go in `pytest.ini`, or under `[tool.pytest.ini_options]` in `pyproject.toml`; `-o key=value` sets one for a
single run. A flag beats its key. A bad value stops the run with an error that names the option.

A relative path starts at pytest's root for a key, and at the current directory for a flag. There are two exceptions:
`--collect-dag-folder` starts at the root, and `airflow_home` at the current directory.

| Key and flag | Kind | Default | Meaning |
|---|---|---|---|
"""
KINDS = {
    "bool": "switch",
    "string": "value",
    "lines": "one a line",
    "path": "path",
    "paths": "one path a line",
}


def page() -> str:
    rows = []
    for option in OPTIONS.values():
        names = "<br>".join(f"`{name}`" for name in (option.key, option.flag) if name)
        default = f"{option.default:g}" if isinstance(option.default, float) else str(option.default).lower()
        shown = "" if option.default in (None, ()) else f"`{default}`"
        rows.append(f"| {names} | {KINDS[option.kind]} | {shown} | {option.help} |\n")
    return HEAD + "".join(rows)


if __name__ == "__main__":
    Path(__file__).with_name("options.md").write_text(page(), encoding="utf-8")
