from parsing.cache.cache_kit import LOGGED, parsed

from support import healthy

OWN_OPTIONS = """
    import platform

    def pytest_addoption(parser):
        parser.addoption("--stage", default="dev")
        parser.addini("region", "Where the Dags run", default="north")

    def pytest_configure(config):
        name = f"{config.option.stage}-{config.getini('region')}"
        platform.node = lambda: name
"""


def test_a_change_to_what_all_files_share_empties_the_cache(project):
    project.write(
        {"dags/a.py": healthy("a", LOGGED), "plugins/p.py": "", "site-packages/x-1.dist-info/RECORD": ""}
    )
    project.write({"conftest.py": "import os\nos.environ.get('PATCH')"})
    env = {"PYTHONPATH": "site-packages"}
    parsed(project, **env)
    for files, variables in [
        ({"plugins/p.py": "x = 1"}, {}),
        ({"site-packages/x-2.dist-info/RECORD": ""}, {}),
        ({"conftest.py": "import os\nos.environ.get('PATCH')\n\n"}, {}),
        ({}, {"PATCH": "yes"}),
        ({"airflow.cfg": "[core]\ndefault_task_retries = 2"}, {}),
    ]:
        env |= variables
        assert parsed(project.write(files), **env)[0] == {"a"}, (files, variables)
    assert not parsed(project, **env)[0]


def test_a_conftests_own_options_count_and_its_patches_stay(project):
    check = "import platform; assert platform.node() == 'dev-north'"
    project.write({"dags/a.py": healthy("a", LOGGED + check), "conftest.py": OWN_OPTIONS})
    parsed(project)[1].expect(0)
    assert not parsed(project, "-x")[0]
    parsed(project, "--stage=prod")[1].expect(1)
    parsed(project)[1].expect(0)
    run = parsed(project, "-oregion=south")[1].expect(1)
    assert "Not reused: a setting, a seed, a conftest or its input changed (1)" in run.output


def test_what_a_plugin_read_before_the_trace_began_counts(project):
    plugin = "import builtins, os\nbuiltins.STAGE = os.environ.get('STAGE', '') + open('stage.txt').read()"
    project.write({"dags/a.py": healthy("a", LOGGED + "assert STAGE == 'a'"), "early.py": plugin})
    parsed(project.write({"stage.txt": "a"}), "-pearly")[1].expect(0)
    parsed(project.write({"stage.txt": ""}), "-pearly")[1].expect(1)
    parsed(project, "-pearly", STAGE="a")[1].expect(0)
