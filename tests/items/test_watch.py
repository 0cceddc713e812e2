"""--airflow-watch answers each save as a cold run would, and leaves nothing behind."""

import os
import queue
import re
import signal
import threading
from collections import Counter

import psutil
import pytest

from support import healthy, source

SECRET = "s3cr3t-of-the-region"
# In two parts, since a file with native code depends on each path that its source spells.
LOG = "print(__file__.rpartition('/')[2], file=open('..' + '/imports', 'a'))\n"
FILES = {
    "site-packages/heavy.py": LOG
    + "import time; time.sleep(0.2)\nimport ctypes; ctypes.CDLL(None)\nMODE = open('mode.txt').read()",
    "mode.txt": "quick",
    "dags/common.py": "OWNER = 'data'",
    "dags/first.py": healthy("first", LOG + "import heavy, common\nassert common.OWNER == 'data'"),
    "dags/second.py": healthy("second", LOG + "import heavy\nassert heavy.MODE == 'quick'"),
    "pytest.ini": "[pytest]\npythonpath = src",
    "dags/load.py": source(
        """
        with DAG("load", schedule=None):
            BashOperator(task_id="load", bash_command="load.sh")
        """
    ),
    "dags/load.sh": "load {{ ds }}",
    "include/name.yaml": "copied",
    "dags/copied.py": healthy("copied", "import os; open(os.environ['AIRFLOW_HOME'] + '/include/name.yaml')"),
    "tests/test_unit.py": "raise SystemExit('a watch imports no test')",
}


class Watch:
    def __init__(self, project, *args):
        self.project = project
        self.env = {"PYTHONPATH": os.pathsep.join([str(project.path / "site-packages"), *_inherited_path()])}
        self.env["AIRFLOW_VAR_REGION"] = SECRET
        self.process = project.start(
            "--airflow-watch",
            "--dag-folder=dags",
            *args,
            env=self.env,
            start_new_session=True,
            # A shell ignores the signal for what it runs in the background.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        self._lines = queue.Queue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with self.process.stdout as output:
            for line in output:
                self._lines.put(line)
        self._lines.put(None)

    def until(self, words):
        text = ""
        while words not in text:
            line = self._lines.get(timeout=200)
            assert line is not None, text
            text += line
        return text

    def answer(self):
        return self.until("Watching for changes")

    def save(self, files):
        """Each file arrives whole, so that no round sees half of one. None removes it."""
        (self.project.path.parent / "imports").write_text("")
        for name, text in files.items():
            if text is None:
                (self.project.path / name).unlink()
            else:
                self.project.write({"../draft": text})
                (self.project.path / name).parent.mkdir(exist_ok=True)
                os.replace(self.project.path / "../draft", self.project.path / name)
        return self

    def imports(self):
        return Counter(self.project.read("../imports").split())

    def interrupt(self):
        """As a terminal does it. Returns the processes that are left."""
        processes = psutil.Process(self.process.pid).children(recursive=True)
        os.killpg(self.process.pid, signal.SIGINT)
        self.process.wait(60)
        self._reader.join(60)
        return [process for process in processes if process.is_running() and process.status() != "zombie"]

    def __enter__(self):
        return self

    def __exit__(self, *args):
        if self.process.poll() is None:
            self.interrupt()


def _inherited_path():
    return filter(None, [os.environ.get("PYTHONPATH")])


def report(output):
    """From the failures to the last line, without timings."""
    text = output[output.index("= FAILURES =") :].partition("Watching for")[0]
    return [
        re.sub(r" in [\d.]+ ?s.*|=", "", line).strip() for line in text.splitlines() if "xml file" not in line
    ]


@pytest.fixture(scope="module")
def shared(new_project):
    with Watch(new_project().write(FILES)) as watch:
        output = watch.answer()
        assert "4 files, 4 Dags" in output
        assert "Findings: 0 breaks, 0 habits" in output
        yield watch


@pytest.fixture
def change(shared):
    """Saves one file and gives the answer. Afterwards the file is put back, and the findings must go."""
    names = []

    def save(name, text):
        names.append(name)
        return shared.save({name: text}).answer()

    yield save
    assert "Findings: 0 breaks, 0 habits" in shared.save({names[0]: FILES.get(names[0])}).answer()


@pytest.fixture
def loaded(shared):
    """The shared watch with the library loaded. An earlier test may have made it drop that until the next save."""
    for name in ("dags/first.py", "dags/second.py"):
        shared.save({name: FILES[name] + "# Saved.\n"}).answer()
        shared.save({name: FILES[name]}).answer()


@pytest.mark.usefixtures("loaded")
def test_a_saved_file_is_parsed_alone_on_the_loaded_library(shared, change):
    output = change(
        "dags/first.py", FILES["dags/first.py"].replace("None", "None, default_args={'pool': 'absent'}")
    )
    assert "dags/first.py changed." in output
    assert "FAILED ::smoke::test_pool_references_exist" in output
    assert shared.imports() == {"first.py": 1}


def test_a_saved_helper_is_imported_anew_by_its_users(shared, change):
    assert "dags/first.py:4: AssertionError" in change("dags/common.py", "OWNER = 'date'")
    assert shared.imports().keys() <= {"first.py", "heavy.py"}


@pytest.mark.usefixtures("loaded")
def test_a_saved_data_file_leaves_native_libraries_loaded(shared, change):
    change("dags/load.sh", "load {{ params.area }}")
    # Native code may have read the file, so those that have any are parsed again.
    assert shared.imports() == {"first.py": 1, "second.py": 1}


def test_a_library_is_loaded_anew_when_a_file_that_it_read_changes(change):
    assert "dags/second.py:4: AssertionError" in change("mode.txt", "slow")


def test_a_new_module_takes_the_place_of_a_loaded_library(change):
    assert "ZeroDivisionError" in change("src/heavy.py", "1 / 0")


@pytest.mark.usefixtures("loaded")
def test_a_mended_file_finds_its_library_still_loaded(shared):
    assert "SyntaxError" in shared.save({"dags/first.py": "airflow dag ("}).answer()
    assert "Findings: 0 breaks" in shared.save({"dags/first.py": FILES["dags/first.py"]}).answer()
    assert shared.imports() == {"first.py": 1}


def test_a_template_counts(change):
    assert "not declared (through dags/load.sh:1)" in change("dags/load.sh", "load {{ params.area }}")


def test_a_new_file_in_a_new_folder_is_judged_with_the_others(change):
    assert "is also used by dags/second.py" in change("dags/team/twin.py", healthy("second"))


def test_a_deleted_file_leaves_the_corpus(change):
    assert "3 files, 3 Dags" in change("dags/second.py", None)


def test_a_deleted_file_leaves_the_sandbox(change):
    assert "FileNotFoundError" in change("include/name.yaml", None)


def test_the_report_is_that_of_a_cold_run(project):
    unsteady = "BashOperator(task_id='a', bash_command=' '.join({'a', 'b', 'c', 'd', 'e'}))"
    files = {
        "dags/old.py": healthy("old", "Variable.get('old', 'x')"),
        "dags/unsteady.py": source(f"with DAG('unsteady', schedule=None):\n    {unsteady}"),
        "dags/pooled.py": healthy("pooled", arguments="schedule=None, default_args={'pool': 'absent'}"),
        "dags/secret.py": healthy("secret", "raise ValueError(Variable.get('region'))"),
    }
    project.write({"dags/old.py": files["dags/old.py"]}).smoke("--airflow-smoke-accept", "-k", "variable")
    with Watch(project.write({name: healthy(name[5:-3]) for name in list(files)[1:]})) as watch:
        watch.answer()
        output = [watch.save({name: files[name]}).answer() for name in list(files)[1:]][-1]
        assert watch.interrupt() == []
    assert list(project.temp.iterdir()) == []
    assert report(output) == report(project.smoke(env=watch.env).expect(1).output)
    for words in ("1 finding accepted by", "differs between parses", "'absent'", "<Variable region>"):
        assert words in output
    assert SECRET not in output


def test_settings_and_plugins_start_afresh_and_a_broken_conftest_ends_nothing(project):
    project.write({"dags/one.py": healthy("one"), "plugins/extra.py": "", "conftest.py": ""})
    with Watch(project, "-k", "integrity or tags") as watch:
        assert "1 passed" in watch.answer()
        output = watch.save({"pytest.ini": "[pytest]\nairflow_required_dag_tags = team"}).answer()
        assert "pytest.ini changed. Starting afresh." in output
        assert "FAILED ::smoke::test_required_dag_tags" in output
        assert "ZeroDivisionError" in watch.save({"conftest.py": "1 / 0"}).until("pytest has stopped")
        assert "1 failed, 1 passed" in watch.save({"conftest.py": "# mended"}).answer()
        assert (
            "the plugin is broken"
            in watch.save({"plugins/extra.py": "assert 0, 'the plugin is broken'"}).answer()
        )
        assert watch.interrupt() == []
    assert watch.process.returncode == pytest.ExitCode.INTERRUPTED
    assert list(project.temp.iterdir()) == []


def test_a_file_that_rewrites_its_input_comes_to_rest_and_one_that_hangs_can_be_interrupted(project):
    counts = "import pathlib; count = pathlib.Path('dags/count'); count.write_text(count.read_text() + '.')"
    project.write({"dags/counts.py": healthy("counts", counts), "dags/count": ""})
    os.mkfifo(project.path / "begun")
    with Watch(project, "-k", "integrity") as watch:
        watch.until("dags/count changed during each round")
        assert project.read("dags/count") == "...."
        watch.save(
            {"dags/hangs.py": healthy("hangs", "import time; open('begun', 'w').close(); time.sleep(300)")}
        )
        (project.path / "begun").read_text()
        assert watch.interrupt() == []
    assert list(project.temp.iterdir()) == []


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ([], "needs a Dag folder: add --dag-folder"),
        (["--dag-folder=absent"], "absent does not exist"),
        (["--dag-folder=dags", "-n2"], "cannot run under xdist"),
        (["--dag-folder=dags", "--airflow-smoke-accept"], "drop --airflow-smoke-accept"),
        (["--dag-folder=dags", "--airflow-smoke-update"], "drop --airflow-smoke-update"),
        (["--dag-folder=dags", "-k", "nothing"], "none of it is selected"),
    ],
)
def test_misuse_is_refused(project, args, words):
    run = project.write({"dags/one.py": healthy("one")}).run("--airflow-watch", *args)
    assert words in run.expect(pytest.ExitCode.USAGE_ERROR).output
    assert list(project.temp.iterdir()) == []
