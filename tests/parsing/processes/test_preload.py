"""A library that several files use is imported once, and only for those files."""

from collections import Counter

import pytest

from support import IMPORT_DAG, healthy, zipped

LOG = "print(__name__, file=open('imports', 'a'))\n"
LIBRARIES = {
    "heavy/__init__.py": LOG + "from heavy import part\nimport below, time\ntime.sleep(0.1)",
    "heavy/part.py": "",
    "heavy/extra.py": LOG,
    "below.py": LOG,
    "meddler.py": LOG
    + f"import builtins, json, os, sys, time\ntime.sleep(0.1)\n{IMPORT_DAG}\n"
    + "os.environ['MEDDLED'] = builtins.meddled = 'yes'\nDAG.meddled = json.meddled = len\nsys.path.append('/meddled')",
    "configured.py": LOG + "import os, time\ntime.sleep(0.1)\nMODE = os.environ.get('MODE')",
    "asking.py": LOG + "from airflow.models import Variable\nVariable.get('from_library', 'x')",
    "broken.py": "1 / 0",
    "monitor/__init__.py": """
        import importlib.util, sys
        spec = importlib.util.find_spec("sleeper")
        spec.loader = importlib.util.LazyLoader(spec.loader)
        sys.modules["sleeper"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["sleeper"])
        HOOKS = {}

        def hook(name):
            return HOOKS[name]

        def init():
            for name in ("integration", "monitor.absent"):
                try:
                    importlib.import_module(name)
                except ImportError:
                    pass
    """,
    "monitor/absent/__init__.py": "from . import part; import not_installed",
    "monitor/absent/part.py": "",
    "sleeper.py": LOG,
    "integration.py": LOG + "import monitor, time\ntime.sleep(0.1)\nmonitor.HOOKS['web'] = 1",
}
USES = "import heavy.extra, os\nimport meddler\nimport configured\n"
USES += "heavy.part, heavy.below, meddled, DAG.meddled, os.environ['MEDDLED']"
FILES = {
    **{f"user_{n}.py": healthy(f"user_{n}", USES) for n in range(8)},
    "unaware.py": healthy(
        "unaware",
        """
        import builtins, json, os, sys
        assert not {"heavy", "below", "meddler"} & sys.modules.keys()
        assert "MEDDLED" not in os.environ and "/meddled" not in sys.path
        assert not any(hasattr(owner, "meddled") for owner in (builtins, json, DAG))
        """,
    ),
    "only_the_package.py": healthy(
        "package", "import heavy\nassert heavy.part and not hasattr(heavy, 'extra')"
    ),
    "sets_mode.py": healthy(
        "mode", "import os; os.environ['MODE'] = 'x'\nimport configured\nassert configured.MODE"
    ),
    "too_early.py": healthy("early", "import builtins, heavy\nheavy.extra\nimport heavy.extra"),
    "monitoring.py": "from monitor import init\ndef start(): init()",
    **{f"calls_{n}.py": healthy(f"calls_{n}", "import monitoring; monitoring.start()") for n in range(4)},
    "own_copy.zip": zipped({"own.py": healthy("own", "import below; below.OWN"), "below.py": "OWN = 1"}),
    **{f"asks_{n}.py": healthy(f"asks_{n}", "import asking") for n in range(2)},
    **{f"fails_{n}.py": healthy(f"fails_{n}", "import broken") for n in range(2)},
}


def with_libraries(project, libraries):
    project.write({f"site-packages/{name}": text for name, text in libraries.items()})
    return {"PYTHONPATH": str(project.path / "site-packages")}


@pytest.fixture(scope="module")
def preloaded(new_project):
    project = new_project().write({f"dags/{name}": content for name, content in FILES.items()})
    run = project.smoke("-v", "-k", "integrity or variable", env=with_libraries(project, LIBRARIES))
    return run, Counter(project.read("imports").split())


def test_a_shared_library_is_not_imported_for_each_file(preloaded):
    # The scout, the branch, and two files that are not like the eight.
    assert all(preloaded[1][name] <= 4 for name in ("heavy", "heavy.extra", "below", "meddler")), preloaded[1]


def test_a_library_that_a_call_imports_is_loaded_by_the_scout_and_by_one_branch(preloaded):
    assert preloaded[1]["integration"] == 2


def test_a_lazy_module_stays_unloaded(preloaded):
    assert preloaded[1]["sleeper"] == 0


def test_only_the_files_that_would_fail_alone_do(preloaded):
    failure = preloaded[0].failures["test_dag_bag_integrity"]
    assert {line.partition(":")[0] for line in failure.splitlines() if line.startswith("dags/")} == {
        "dags/fails_0.py",
        "dags/fails_1.py",
        "dags/too_early.py",
    }


def test_a_lookup_in_a_library_counts_against_each_file_that_imports_it(preloaded):
    failure = preloaded[0].failures["test_no_top_level_variable_access"]
    assert all(f'dags/asks_{n}.py:2: Variable.get("from_library")' in failure for n in range(2))


@pytest.mark.parametrize(
    ("code", "message"),
    [("import signal\nwhile True: signal.pause()", "timed out"), ("import os; os._exit(1)", "ended")],
)
def test_a_library_that_hangs_or_exits_fails_only_the_files_that_import_it(project, code, message):
    project.write({f"dags/{name}.py": healthy(name, "import hostile" * (name != "c")) for name in "abcde"})
    project.ini(airflow_dag_parse_timeout=2)
    run = project.smoke("-v", "-k", "integrity", env=with_libraries(project, {"hostile.py": code})).expect(1)
    failure = run.failures["test_dag_bag_integrity"]
    assert all(f"dags/{name}.py:2: {message}" in failure for name in "abde")
    assert "c.py" not in failure


def test_a_file_that_is_parsed_many_times_imports_its_own_library_twice(project):
    # A process id can be varied only by further processes.
    varying = healthy("a", "import heavy, os", "schedule=None, description=str(os.getpid())")
    project.write({"site-packages/heavy.py": LOG + "import time; time.sleep(0.3)", "dags/a.py": varying})
    assert (
        "differs between parses" in project.smoke("-k", "version", env={"PYTHONPATH": "site-packages"}).output
    )
    assert project.read("imports").split() == ["heavy"] * 2


def test_the_time_of_a_preloaded_library_still_counts_against_each_file(project):
    project.write({f"dags/{name}.py": healthy(name, "import slow") for name in "abcde"})
    project.ini(airflow_dag_parse_timeout=50, airflow_dag_parse_slowpoke_ratio=0.01)
    run = project.smoke(
        "-v", "-k", "integrity", env=with_libraries(project, {"slow.py": "import time; time.sleep(0.6)"})
    )
    assert "SlowDagParseWarning" in run.output
    assert all(f"dags/{name}.py" in run.output for name in "abcde")


def test_a_file_that_needs_a_library_before_it_asks_for_it_fails_among_files_that_share_it(project):
    early = {
        "by_call": "import monitor\nmonitor.hook('web')\nmonitor.init()",
        "by_name": "from monitor import HOOKS as known\nknown['web']\nimport integration",
        "by_function": "import monitor\ndef web(): monitor.HOOKS['web']\nweb()\nimport integration",
        "by_helper": "import reader\nimport integration",
    }
    project.write({f"dags/{name}.py": healthy(name, code) for name, code in early.items()})
    project.write({f"dags/ok_{n}.py": healthy(f"ok_{n}", "import monitor, integration") for n in range(9)})
    project.write({"dags/reader.py": "import monitor\nWEB = monitor.HOOKS['web']"})
    # The largest come first, and are so alike that the scout takes the others to be the same.
    project.write({f"dags/ok_{n}.py": project.read(f"dags/ok_{n}.py") + "#" * 999 for n in range(9)})
    run = project.smoke("-v", "-k", "integrity", env=with_libraries(project, LIBRARIES)).expect(1)
    assert all(f"dags/{name}.py:" in run.failures["test_dag_bag_integrity"] for name in early)
    assert "9 Dags" in run.output


def test_files_share_the_heavy_part_of_different_libraries_unless_it_would_load_differently(project):
    libraries = {f"operator_{n}.py": "import client" for n in range(6)}
    libraries["client.py"] = LOG + "import os, time; time.sleep(0.2)\nMODE = os.environ.get('MODE')"
    libraries["tuned.py"] = "import os, time; time.sleep(0.1); os.environ['MODE'] = 'x'\nimport client"
    files = {f"f{n}": f"import operator_{n}" for n in range(6)}
    files["sets_it"] = "import os; os.environ['MODE'] = 'x'\nimport operator_0\nassert operator_0.client.MODE"
    files["tuned_a"] = files["tuned_b"] = "import tuned\nother = tuned.client.MODE or DAG('wrongly_loaded')"
    project.write({f"dags/{name}.py": healthy(name, code) for name, code in files.items()})
    env = with_libraries(project, libraries)
    assert "9 files, 9 Dags" in project.smoke("-k", "integrity", env=env).expect(0).output
    # The scout, the branch, and at most the three files that need it otherwise.
    assert len(project.read("imports").split()) <= 5


def test_the_cache_spares_the_next_run_its_scout_and_an_outdated_route_changes_no_verdict(project):
    project.write({f"dags/f{n}.py": healthy(f"f{n}", "import shared\nshared.check()") for n in range(5)})
    env = with_libraries(project, LIBRARIES)

    def run_with(helper):
        project.write({"dags/shared.py": helper, "../imports": ""})
        return project.smoke("--airflow-cache", "-k", "integrity", env=env)

    project.write(
        {"site-packages/slow.py": LOG.replace("imports", "../imports") + "import time; time.sleep(0.1)"}
    )
    run_with("import slow\ndef check(): pass").expect(0)
    assert project.read("../imports").split() == ["slow"] * 2
    run_with("import slow\ndef check(): return 1").expect(0)
    assert project.read("../imports").split() == ["slow"]
    run_with("import sys\ndef check(): assert 'slow' not in sys.modules").expect(0)
