"""One project through the life of its baseline, and the file's format."""

from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_windtunnel import Finding, Location
from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.corpus import assemble
from pytest_windtunnel.parsing.records import CorpusDag, Failure, FileRecord, Listing, ParsedFolder
from pytest_windtunnel.reports import acceptance, baseline
from pytest_windtunnel.reports.checked_entries import checked_entries
from pytest_windtunnel.settings import Settings
from support import healthy, source

FILE = "airflow-baseline.txt"
LOOKUP = "Variable.get('région', 'x')"
RULE = """
    from pytest_windtunnel import Finding

    def described(corpus):
        yield Finding(corpus.dags["a"], "has no description")
        yield Finding(corpus.dags["a"], "is a little odd", warning=True, subject="a")

    def pytest_airflow_rules():
        return [described]
"""


def pooled(dag_id):
    return source(f"with DAG({dag_id!r}, schedule=None):\n    EmptyOperator(task_id='t', pool='nowhere')")


@pytest.fixture(scope="module")
def life(new_project):
    project = new_project().ini(airflow_smoke=True, airflow_dags_folder="dags")
    steps = {}

    def step(name, files, *args):
        steps[name] = project.write(files).run(*args), project.read(FILE)

    start = {"dags/a.py": healthy("a", LOOKUP), "dags/b é.py": pooled("b"), "dags/c.py": pooled("c")}
    step("accept", {**start, "conftest.py": RULE}, "--airflow-smoke-accept", "-n2")
    edited = (
        project.read(FILE).replace("dags/c.py", "\n# Until March.\n  dags/c.py").replace("uses the", "had a")
    )
    saved = edited.replace("\n", "\r\n").encode("utf-8-sig")
    step("moved", {"dags/a.py": healthy("a", f"pass\npass\n{LOOKUP}"), FILE: saved})
    step("changed", {"dags/a.py": healthy("a", f"{LOOKUP}\n{LOOKUP}"), "dags/b é.py": healthy("b")})
    step("partial", {}, "--airflow-smoke-accept", "-k", "variable")
    step("broken", {"dags/c.py": "import airflow  # dag\n1 / 0", "conftest.py": ""}, "--airflow-smoke-accept")
    return SimpleNamespace(**steps)


def test_accepting_writes_a_sorted_versioned_file_and_passes(life):
    run, text = life.accept
    assert (
        "5 findings accepted in airflow-baseline.txt (5 added, 0 pruned): 2 breaks, 3 habits"
        in run.expect(0).output
    )
    assert text.splitlines()[1:] == [
        "version: 2",
        "",
        "[breaks]",
        "dags/b%20é.py: test_pool_references_exist: b t nowhere  # task 't' of Dag 'b' uses the unknown pool 'nowhere'",
        "dags/c.py: test_pool_references_exist: c t nowhere  # task 't' of Dag 'c' uses the unknown pool 'nowhere'",
        "",
        "[habits]",
        "dags/a.py: test_described: a  # is a little odd",
        "dags/a.py: test_described: has no description",
        'dags/a.py: test_no_top_level_variable_access: région  # Variable.get("région") runs on every parse',
    ]


def test_accepting_lists_the_breaks_and_no_habit(life):
    listed = life.accept[0].output.partition("production still has them:\n")[2].partition("Dag folder")[0]
    assert [line.split(": ")[0].strip() for line in listed.splitlines()] == ["dags/b é.py:3", "dags/c.py:3"]


def test_entries_survive_moved_lines_other_words_and_an_editor(life):
    output = life.moved[0].expect(0).output
    assert "5 findings accepted by airflow-baseline.txt: 2 breaks, 3 habits\n" in output
    assert "no longer" not in output
    assert "a little odd" not in output


def test_one_more_of_an_accepted_finding_fails(life):
    failures = life.changed[0].expect(1).failures
    assert list(failures) == ["test_no_top_level_variable_access"]
    assert "dags/a.py:3: " in failures["test_no_top_level_variable_access"]
    assert "the new one may be on line 2" in failures["test_no_top_level_variable_access"]


def test_an_entry_that_no_longer_matches_is_reported_and_left_in_place(life):
    run, text = life.changed
    assert "1 entry of airflow-baseline.txt no longer matches" in run.output
    assert "\n    dags/b%20é.py: test_pool_references_exist" in run.output
    assert text == life.moved[1]


def test_a_partial_run_keeps_what_it_did_not_check(life):
    run, text = life.partial
    assert "(1 added, 0 pruned)" in run.expect(0).output
    assert set(life.accept[1].replace("uses the", "had a").splitlines()) < set(text.splitlines())


def test_an_import_error_is_never_accepted_and_its_file_keeps_its_entries_and_comments(life):
    run, text = life.broken
    assert list(run.expect(1).failures) == ["test_dag_bag_integrity"]
    assert "ZeroDivisionError" not in text
    assert "# Until March.\ndags/c.py: test_pool" in text


def test_an_update_prunes_fixed_faults_and_removed_rules(life):
    run, text = life.broken
    assert "(0 added, 3 pruned)" in run.output
    assert "b%20" not in text
    assert "test_described" not in text


def test_an_accepted_outside_dag_does_not_hide_a_new_one(project):
    module = "airflow.providers.standard" if AIRFLOW >= (3, 0) else "airflow"
    triggers = f"""
        from {module}.operators.trigger_dagrun import TriggerDagRunOperator
        with DAG("a", schedule=None):
            TriggerDagRunOperator(task_id="one", trigger_dag_id="known")
            TriggerDagRunOperator(task_id="two", trigger_dag_id="mistyped")
    """
    entry = "dags/a.py: test_cross_dag_references: task 'one' of Dag 'a' triggers Dag 'known'"
    project.write({"dags/a.py": source(triggers), FILE: f"version: 1\n{entry}, which is not in this folder"})
    output = project.smoke("-k", "cross_dag").expect(0).output
    assert "'mistyped'" in output
    assert "'known'" not in output


def test_an_empty_folder_is_never_accepted(project):
    before = "version: 1\ndags/a.py: test_forbid_catchup: x\n"
    run = project.write({"dags/notes.txt": "", FILE: before}).smoke("--airflow-smoke-accept").expect(1)
    assert "No Dag was found" in run.output
    assert project.read(FILE) == before


def test_a_files_own_item_accepts_only_for_that_file(project):
    other = "dags/other.py: dag-import: declares no Dag"
    project.write(
        {"dags/a.py": source(""), "dags/other.py": healthy("o"), "accepted.txt": f"version: 1\n{other}"}
    )
    project.ini(airflow_collect_dags_folder="dags", airflow_smoke_baseline="accepted.txt")
    project.run("dags/a.py", "--airflow-smoke-accept").expect(0)
    assert project.read("accepted.txt") == (
        f"version: 2\n\n[breaks]\ndags/a.py: dag-import: no Dag  # declares no Dag\n\n[version 1]\n{other}\n"
    )


def test_a_newer_format_is_refused_and_left_alone(project):
    run = project.write({FILE: "# Ours.\nversion: 3\n???"}).smoke("--airflow-smoke-accept").expect(4)
    assert "airflow-baseline.txt:2: has format version 3" in run.output
    assert project.read(FILE) == "# Ours.\nversion: 3\n???"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("a: b: c", "1: must be `version"),
        ("version: 1\n\nnonsense", "3: is not"),
        ("version: 2\n[brakes]", "2: is not"),
        ("<<<<<<< HEAD", "1: is a merge"),
    ],
)
def test_a_malformed_line_is_named(text, error):
    with pytest.raises(ValueError, match=error):
        baseline.parse(text)


@pytest.mark.parametrize(
    ("folder", "by_sample", "checked"),
    [
        ("dags", False, {"dags/in.py", "dags/out.py", "dags/gone.py", "dags/ignored.py"}),
        ("dags", True, {"dags/in.py", "dags/gone.py"}),
        ("dags/in.py", False, {"dags/in.py"}),
    ],
)
def test_a_run_checks_only_the_files_and_dags_that_it_saw(project, folder, by_sample, checked):
    root = project.path
    there = ["dags/in.py", "dags/out.py", "dags/ignored.py", "elsewhere/x.py"]
    project.write(dict.fromkeys(there, ""))
    records = tuple(
        FileRecord(
            str(root / path), dags=(CorpusDag(path, frozenset(), (), False, False, "", sampled="in" in path),)
        )
        for path in there[:2]
        if path.startswith(folder)
    )
    corpus = assemble(
        ParsedFolder(str(root / folder), Listing(tuple(each.path for each in records)), records)
    )
    entries = Counter(baseline.Entry(path, check, "") for path in [*there, "dags/gone.py"] for check in "xy")
    found = checked_entries(entries, {"x": by_sample}, corpus, Settings(root=root))
    assert set(found) == {baseline.Entry(path, "x", "") for path in checked}


@pytest.mark.parametrize("breaks", [False, True])
def test_a_reference_to_another_dag_is_checked_only_when_every_file_imports(project, breaks):
    a, b = (str(project.path / name) for name in ("a.py", "b.py"))
    records = FileRecord(a), FileRecord(b, failures=(Failure(Location(b), "KeyError", ""),) * breaks)
    corpus = assemble(ParsedFolder(str(project.path), Listing((a, b)), records))
    entries = Counter([baseline.Entry("a.py", "test_cross_dag_references", "")])
    found = checked_entries(
        entries, {"test_cross_dag_references": False}, corpus, Settings(root=project.path)
    )
    assert found == (Counter() if breaks else entries)


LOOKUPS, NETWORK, POOLS = (
    "test_no_top_level_variable_access",
    "test_no_top_level_network",
    "test_pool_references_exist",
)
ROOT = Settings(root=Path("/r"))


@pytest.mark.parametrize(
    ("check", "stored", "message", "subject", "matches"),
    [
        (POOLS, "task 't' of Dag 'd' uses the pool 'p'", "reworded", ("d", "t", "p"), True),
        (POOLS, "task 't' of Dag 'd' uses the pool 'p_2'", "reworded", ("d", "t", "p"), False),
        (POOLS, "task 'g.t' of Dag 'd' uses the pool 'p'", "reworded", ("d", "t", "p"), False),
        (POOLS, "task 't' of Dag 'd' uses the pool '***'", "reworded", ("d", "t", "<Variable pool>"), True),
        (POOLS, "has no subject", "has none", (), False),
        (
            NETWORK,
            "connects to api.example.com",
            "connects to a host from a Variable or Connection",
            ("***",),
            True,
        ),
        (NETWORK, "connects to a host from a Variable or Connection", "connects to db", ("db",), True),
        (NETWORK, "connects to api.example.com", "connects to example.com", ("example.com",), False),
    ],
)
def test_an_entry_of_version_1_matches_by_its_sentence_or_by_the_subjects_names(
    check, stored, message, subject, matches
):
    entries = baseline.parse(f"version: 1\na.py: {check}: {stored}").entries
    finding = Finding(Location("/r/a.py", 1), message, check=check, subject=subject)
    assert acceptance.match([finding], entries, ROOT).new == ([] if matches else [finding])


def test_a_new_finding_cannot_take_the_entry_of_one_whose_sentence_is_unchanged():
    new, old = (
        Finding(Location("/r/a.py", 1), text, check=POOLS, subject="t") for text in ("t is new", "t is old")
    )
    entries = baseline.parse(f"version: 1\na.py: {POOLS}: t is old").entries
    assert [finding.message for finding in acceptance.match([new, old], entries, ROOT).new] == ["t is new"]


@pytest.fixture(scope="module")
def shared(new_project):
    """One lookup in a helper, first accepted as version 1 did it: once for each Dag file, or by a comment there."""
    project = new_project().ini(airflow_smoke=True, airflow_dags_folder="dags")
    entry = f'{LOOKUPS}: Variable.get("region") runs on every parse'
    project.write(
        {
            "plugins/config.py": source("def region():\n    return Variable.get('region', 'eu')"),
            **{f"dags/{name}.py": healthy(name, "import config; config.region()") for name in "ab"},
            "dags/c.py": healthy("c", f"import config; config.region()  # windtunnel: ignore[{LOOKUPS}]"),
        }
    )
    steps = {}

    def step(name, files, *args):
        run = project.write(files).run("-k", "variable", *args)
        steps[name] = run, project.read(FILE) if (project.path / FILE).exists() else ""

    step("new", {})
    step("stored", {FILE: f"version: 1\ndags/a.py: {entry}\n# Until March.\ndags/b.py: {entry}\n"})
    step("rewritten", {}, "--airflow-smoke-accept")
    step("grown", {"dags/d.py": healthy("d", "import config; config.region()")})
    step("fixed", {"plugins/config.py": "def region(): ..."}, "--airflow-smoke-accept")
    return SimpleNamespace(**steps)


def test_a_lookup_in_a_helper_is_one_finding_at_its_line(shared):
    run = shared.new[0].expect(1)
    assert run.failures[LOOKUPS].splitlines()[:2] == [
        'plugins/config.py:3: Variable.get("region") runs on every parse (reached from 2 Dag files)',
        "      From dags/a.py:2, dags/b.py:2",
    ]
    assert "\nFindings: 0 breaks, 1 habit\n" in run.output


def test_its_entries_of_version_1_still_accept_it_and_become_one_with_their_comments(shared):
    assert "no longer" not in shared.stored[0].expect(0).output
    assert shared.rewritten[1].splitlines()[2:] == [
        "[habits]",
        "# Until March.",
        f'plugins/config.py: {LOOKUPS}: region  # Variable.get("region") runs on every parse',
    ]


def test_a_new_dag_that_imports_the_helper_adds_nothing_and_the_fix_prunes_it(shared):
    assert "1 finding accepted" in shared.grown[0].expect(0).output
    assert shared.fixed[1] == "version: 2\n"


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.lists(st.tuples(st.text(min_size=1), st.text(min_size=1), st.text(), st.lists(st.text(), max_size=3)))
)
def test_any_findings_read_back_as_they_were_written(parts):
    written = baseline.Baseline()
    for path, check, message, names in parts:
        entry = baseline.entry_for(
            Finding(Location(f"/r/{path}.py"), message, check=check, subject=names), ROOT
        )
        sentence = baseline.steady(message, ROOT)
        written.entries.update([entry, entry._replace(text=sentence, is_sentence=True)])
        written.messages.setdefault(entry, []).append(sentence)
    read = baseline.parse(str(written))
    assert (read.entries, str(read)) == (written.entries, str(written))
