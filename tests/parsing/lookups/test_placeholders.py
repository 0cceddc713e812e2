"""A file that lacks only a Variable or Connection is checked all the same."""

import json

import pytest

from pytest_windtunnel.compat.version import AIRFLOW
from pytest_windtunnel.parsing.lookups.placeholders import excuse_findings, excuse_record
from pytest_windtunnel.parsing.records import Basis, FileRecord, Finding, Location, SecretsLookup
from support import healthy, source

HOOK = "airflow.sdk.bases.hook" if AIRFLOW >= (3, 1) else "airflow.hooks.base"
NONE = "default=None" if AIRFLOW >= (3, 0) else "default_var=None"
JSON = "cfg = Variable.get('cfg', deserialize_json=True)"
COUNT = "open(__file__ + '.count', 'a').write('.')"
START = "start_date=datetime(2020, 1, 1)"

# By name: what runs first, the Dag's arguments, and those of its task.
CURED = {
    "text": ("x = Variable.get('region')", "description='in ' + x", ""),
    "many_numbers": ("xs = [int(Variable.get(f'n{i}')) for i in range(60)]", "", "retries=xs[59]"),
    "number_as_text": ("x = Variable.get('slots')", "", "retries=x"),
    "numbers_in_a_list": ("xs = [int(x) for x in Variable.get('ids').split(',')]", "", ""),
    "schedule": ("x = Variable.get('when')", f"schedule=x, {START}", ""),
    "part_of_a_cron": ("x = Variable.get('hour')", f"schedule=f'0 {{x}} * * *', {START}", ""),
    "date": ("x = datetime.strptime(Variable.get('day'), '%Y-%m-%d')", "start_date=x", ""),
    "time_zone": (
        "import pendulum; x = pendulum.datetime(2020, 1, 1, tz=Variable.get('zone'))",
        "start_date=x",
        "",
    ),
    "pool": ("x = Variable.get('pool')", "", "pool=x"),
    "pool_in_capitals": ("x = Variable.get('pool').upper().replace('_', '-')", "", "pool=x"),
    "odd_key": ("x = Variable.get('Zürich/ß key')", "description=x", ""),
    "none_default": (f"x = Variable.get('maybe', {NONE}); y = Variable.get('no', {NONE}); x.split()", "", ""),
    "own_complaint": (f"x = Variable.get('must', {NONE})\nif not x: raise RuntimeError('set it')", "", ""),
    "refused_by_a_library": ("import zoneinfo; zoneinfo.ZoneInfo(Variable.get('tz', ''))", "", ""),
    "needed_together": ("xs = [Variable.get(f'part{i}', '') for i in range(2)]; 1 / all(xs)", "", ""),
    "first_of_fifty": (f"{COUNT}; xs = [Variable.get(f'k{{i}}', '') for i in range(50)]; xs[0][0]", "", ""),
    "each_of_fifty": (f"{COUNT}; [1 / len(Variable.get(f'k{{i}}', '')) for i in range(50)]", "", ""),
    "stand_in_default": ("int(Variable.get('port', 'CHANGE_ME'))", "", ""),
    "nested_json": (JSON, "description=cfg['a']['b'][0].get('c')", "retries=cfg['retries']"),
    "json_sums": (JSON + "; n = cfg['n'] + 1; t = timedelta(minutes=cfg['m']); ['a'] + cfg['l']", "", ""),
    "json_loops": (JSON + "; [(k, v['x']) for k, v in cfg.items()]; [t['name'] for t in cfg['t']]", "", ""),
    "json_arguments": (JSON, "default_args=cfg, tags=cfg['tags']", "**cfg['task']"),
    "json_arguments_beside_keys": (JSON + "; {}.keys(); list(cfg['a'].keys())[0]", "", "**cfg['task']"),
    "json_merged": (JSON, "default_args={'retries': 1, **cfg}, params=cfg['params']", ""),
    "json_schedule": (JSON, f"schedule=cfg['when'], {START}", ""),
    "json_by_hand": ("import json; x = json.loads(Variable.get('raw'))['bucket']", "description=x", ""),
    "connection": (
        f"from {HOOK} import BaseHook; c = BaseHook.get_connection('db'); c.extra_dejson['key'] + c.host",
        "description=f'{c.login}:{c.port + 1}'",
        "",
    ),
    "helper": ("from common.config import BUCKET", "description=BUCKET", ""),
    "model": ("from airflow.models import Variable as V; x = V.get('old')", "description=x", ""),
}


def dag_file(dag_id, before="", arguments="", task=""):
    arguments = arguments if "schedule" in arguments else f"schedule=None, {arguments}"
    arguments = arguments if "catchup" in arguments else f"catchup=False, {arguments}"
    return source(f"{before}\nwith DAG({dag_id}, {arguments}):\n    EmptyOperator(task_id='t', {task})\n")


DAILY = f"schedule='@daily', {START}"
OTHERS = {
    "dag_id": dag_file("Variable.get('name')"),
    "other_dag_id": dag_file("Variable.get('Name ')"),
    "id_and_pool": dag_file("'etl_' + Variable.get('stage')", task="pool='nowhere'"),
    "gets_by": healthy("gets_by", f"assert Variable.get('optional', {NONE}) is None"),
    "keeps_default": healthy(
        "keeps_default",
        f"""
        try: Variable.get('caught'); raise SystemExit
        except Exception: pass
        Variable.get('needed'); assert Variable.get('optional', {NONE}) is None
        """,
    ),
    "typo": healthy("typo", "x = Variable.get('region')\nprint(regoin)"),
    "typo_in_loop": source(f"""
        {JSON}
        with DAG('typo_in_loop', schedule=None):
            for name in cfg:
                EmptyOperator(task_id=name, retires=1)
    """),
    "late_error": healthy("late_error", "n = int(Variable.get('ids').split(',')[0])\n{}['absent']"),
    "error_after_fifty": healthy(
        "e", f"{COUNT}; [Variable.get(f'k{{i}}', 'x' * (i % 2)) for i in range(50)]; 1 / 0"
    ),
    "needs_real": healthy("needs_real", "Variable.get('other')\n{'dev': 1}[Variable.get('env')]"),
    "bad_cron": dag_file("'bad_cron'", "x = Variable.get('when')", f"schedule=f'99 99 {{x}} * *', {START}"),
    "bad_pool": dag_file(
        "'bad_pool'", "n = int(Variable.get('n'))", f"{DAILY}, catchup=True", "pool='nowhere'"
    ),
    "branches": dag_file(
        "'branches'", "x = Variable.get('env').lower()", "", "pool='dev' if x != 'p' else None"
    ),
    "catchup": dag_file("'catchup'", JSON, f"{DAILY}, catchup=cfg['backfill']"),
}
RULE = """
    from pytest_windtunnel import Finding

    def two_retries(corpus):
        for task in corpus.dags["many_numbers"].tasks + corpus.dags["json_loops"].tasks:
            if task.retries < 2:
                yield Finding(task, "retries too seldom")

    def pytest_airflow_rules():
        return [two_retries]
"""


@pytest.fixture(scope="module")
def checked(new_project):
    project = new_project().ini(airflow_forbid_catchup=True, airflow_dag_id_pattern=r"^[a-z]+(_[a-z]+)*$")
    project.write({f"dags/{name}.py": dag_file(repr(name), *parts) for name, parts in CURED.items()})
    project.write({f"dags/{name}.py": text for name, text in OTHERS.items()})
    project.write({"dags/common/config.py": source("BUCKET = Variable.get('bucket')"), "conftest.py": RULE})
    project.write({"dags/.airflowignore": "common"})
    run = project.smoke("-v", "--airflow-smoke-report=out.sarif").expect(1)
    found = {}
    for result in json.loads(project.read("out.sarif"))["runs"][0]["results"]:
        name = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"][5:-3]
        if result["ruleId"] != "test_no_top_level_variable_access":
            found.setdefault(name, {})[result["ruleId"]] = result["level"], result["message"]["text"]
    run.parses = {
        path.name.partition(".")[0]: len(path.read_text()) for path in project.path.glob("dags/*.count")
    }
    return run, found


@pytest.mark.parametrize("name", [*CURED, "dag_id", "other_dag_id", "keeps_default"])
def test_a_placeholder_cures_the_file_and_fails_no_check(checked, name):
    run, found = checked
    assert f"    dags/{name}.py: " in run.output.partition("ran on placeholders")[2]
    errors = {check for check, (level, _) in found.get(name, {}).items() if level == "error"}
    assert errors == ({"test_two_retries"} if name == "json_loops" else set()), found[name]


def test_one_run_lists_every_missing_key_and_no_key_that_a_file_gets_by_without(checked):
    keys = checked[0].output.partition("Not seeded: ")[2].partition("\n")[0].split(", ")
    assert {"Connection db", "Variable bucket", "Variable maybe", *(f"Variable n{i}" for i in range(60))} < {
        *keys
    }
    assert not {"Variable optional", "Variable caught", "Variable no"} & {*keys}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("typo", "NameError: name 'regoin'"),
        ("typo_in_loop", "retires"),
        ("late_error", "KeyError: 'absent'"),
        ("bad_cron", "AirflowTimetableInvalid"),
    ],
)
def test_a_true_import_error_is_not_hidden(checked, name, words):
    level, text = checked[1][name]["test_dag_bag_integrity"]
    assert level == "error"
    assert words in text


def test_an_import_that_still_fails_names_the_key_to_seed(checked):
    assert "seed Variable 'env' in" in checked[1]["needs_real"]["test_dag_bag_integrity"][1]
    assert "seed" not in checked[1]["typo"]["test_dag_bag_integrity"][1]


def test_a_config_module_of_fifty_keys_takes_few_tries(checked):
    assert checked[0].parses == {"first_of_fifty": 5, "each_of_fifty": 5, "error_after_fifty": 6}


def test_a_failure_that_no_placeholder_cures_still_names_the_unseeded_keys(checked):
    text = checked[1]["error_after_fifty"]["test_dag_bag_integrity"][1]
    assert text.startswith("ZeroDivisionError")
    assert "seed Variable 'k48', Variable 'k46'" in text
    assert "and 42 more" in text


def test_a_default_of_the_files_own_that_does_not_work_is_a_warning(checked):
    level, text = checked[1]["stand_in_default"]["test_dag_bag_integrity"]
    assert level == "warning"
    assert "'CHANGE_ME'" in text
    assert "seed Variable 'port'" in text


def test_faults_that_owe_nothing_to_a_placeholder_still_fail(checked):
    assert checked[1]["id_and_pool"]["test_pool_references_exist"][0] == "error"
    found = checked[1]["bad_pool"]
    assert found["test_pool_references_exist"][0] == found["test_forbid_catchup"][0] == "error"


@pytest.mark.parametrize(
    ("name", "check"),
    [
        ("branches", "test_pool_references_exist"),
        ("catchup", "test_forbid_catchup"),
        ("many_numbers", "test_two_retries"),
    ],
)
def test_a_finding_that_may_owe_to_a_placeholder_is_a_warning(checked, name, check):
    level, text = checked[1][name][check]
    assert level == "warning"
    assert "A placeholder may be the cause. Seed Variable" in text


def test_the_live_bag_runs_on_placeholders_and_says_so(project):
    project.write(
        {
            "dags/config.py": "from airflow.models import Variable\nWHEN = Variable.get('when')",
            "dags/.airflowignore": "config",
            "dags/a.py": dag_file("'a'", "from config import WHEN", f"schedule=WHEN, {START}"),
            "dags/b.py": OTHERS["needs_real"],
            "dags/c.py": dag_file("'c'", *CURED["connection"]),
            "dags/d.py": OTHERS["gets_by"],
            "test_bag.py": """
                def test_bag(dag_bag):
                    assert sorted(dag_bag.dags) == ["a", "c", "gets_by"]
                    assert ["placeholder__env__" in text for text in dag_bag.import_errors.values()] == [True]
            """,
        }
    )
    run = project.run("--dag-folder=dags", "test_bag.py").expect(0)
    assert "3 files ran on placeholders: dags/a.py, dags/b.py, dags/c.py\n" in run.output


def test_a_key_that_shared_its_try_is_not_said_to_be_needed(project):
    test = """
        def test_lookups(dag_corpus):
            shared = {lookup.key: lookup.is_one_of_many for lookup in dag_corpus.runtime_lookups}
            assert shared == {"must": False, "a": True, "b": True, "alone": False}
    """
    before = "Variable.get('must'); 1 / all([Variable.get('a', ''), Variable.get('b', '')])"
    project.write({"dags/a.py": healthy("a", f"{before}\nVariable.get('alone', '')[0]"), "test_it.py": test})
    assert project.run("--dag-folder=dags", "test_it.py").outcomes == {"test_lookups": "passed"}


MADE_UP = "s3://placeholder__bucket__/x"


def weighed(basis, outcome="placeholder", guesses=()):
    """The record of a file with one lookup, after its one finding has been weighed."""
    lookup = SecretsLookup("variable", "bucket", None, None, outcome=outcome, guesses=guesses)
    finding = Finding(Location("a.py"), "is wrong", "Mend it.", check="test_x", rests_on=basis)
    record = FileRecord("a.py", lookups=(lookup,), findings=(finding,))
    return excuse_record(record, gave_placeholders=outcome == "placeholder")


def test_a_finding_about_a_placeholder_is_dropped_and_leaves_its_check_unsure():
    record = weighed(Basis(about=["real", MADE_UP]))
    assert record.findings == ()
    assert record.unsure == ("test_x",)


@pytest.mark.parametrize(
    ("basis", "guess"),
    [
        (Basis(inputs=MADE_UP), ""),
        (Basis(structure=True), "branch"),
        (Basis(plain_value=True), "value"),
        (Basis(plain_value=True), "branch"),
        (Basis(absence=True), "members"),
        (Basis(absence=True), "branch"),
        (Basis(any_field=True), "value"),
    ],
)
def test_a_finding_that_rests_on_a_guess_warns_and_names_the_key_to_seed(basis, guess):
    (finding,) = weighed(basis, guesses=(guess,)).findings
    assert finding.warning
    assert "Seed Variable 'bucket'" in finding.fix
    assert finding.rests_on is None


@pytest.mark.parametrize(
    ("basis", "guess"),
    [
        (None, "branch"),
        (Basis(about="real"), "branch"),
        (Basis(structure=True), "value"),
        (Basis(plain_value=True), "members"),
        (Basis(absence=True), "value"),
        (Basis(any_field=True), "members"),
    ],
)
def test_a_placeholder_excuses_nothing_that_it_did_not_cause(basis, guess):
    record = weighed(basis, guesses=(guess,))
    assert [(finding.warning, finding.fix) for finding in record.findings] == [(False, "Mend it.")]
    assert record.unsure == ()


@pytest.mark.parametrize(("outcome", "warns"), [("found", False), ("missing", True), ("placeholder", True)])
def test_a_finding_that_needs_a_complete_parse_warns_if_any_value_was_lacking(outcome, warns):
    (finding,) = weighed(Basis(complete_parse=True), outcome).findings
    assert (finding.warning, finding.fix) == (warns, "Mend it.")


def test_a_finding_of_the_folder_is_weighed_against_the_file_that_it_stands_in():
    lookup = SecretsLookup("variable", "stage", None, None, outcome="placeholder", guesses=("branch",))
    records = [
        FileRecord("/a.py", lookups=(lookup,)),
        FileRecord("/b.py"),
        FileRecord("/c.zip", lookups=(lookup,)),
    ]
    paths = ["/a.py", "/b.py", "/c.zip/member.py"]
    findings = [Finding(Location(path), "is wrong", rests_on=Basis(structure=True)) for path in paths]
    assert [finding.warning for finding in excuse_findings(findings, records)] == [True, False, True]
