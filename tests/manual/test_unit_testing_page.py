import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs" / "unit-testing.md"


@pytest.mark.requires_airflow3
def test_the_examples_of_the_manual_pass(project):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    project.write({block.partition("\n")[0].removeprefix("# "): block for block in blocks})
    run = project.run("--dag-folder=dags").expect(0)
    assert list(run.outcomes.values()) == ["passed"] * "".join(blocks).count("\ndef test_")
