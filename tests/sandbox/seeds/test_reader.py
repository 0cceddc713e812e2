"""Reading Variables, Connections and pools from files."""

import json

import pytest

from pytest_windtunnel.sandbox.seeds import read_seeds
from pytest_windtunnel.settings import Settings
from support import healthy, source


@pytest.fixture
def read(tmp_path):
    def read(option, name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_seeds(Settings(root=tmp_path, **{f"{option}_files": (tmp_path / name,)}))

    return read


CLEAN = {
    "v.json": '{\n"città": "Zürich # 1",\n"url": "http://a/b"\n}\n',
    "v.yaml": 'città: "Zürich # 1"\nurl: http://a/b\n',
    "v.env": "città='Zürich # 1' # why\nurl = http://a/b  # it's so\n",
    ".env.test": "export AIRFLOW_VAR_CITTÀ='Zürich # 1'\nOTHER=1\nAIRFLOW_VAR_URL=http://a/b # why\n",
}
SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n  \n\n")).encode(),
    "comments": lambda text: ("# it's \"ours\n" + text.replace("\n", "\n  # a: b=c\n")).encode(),
    "trailing spaces": lambda text: text.replace("\n", "  \n").encode(),
    "no last newline": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_a_file_reads_the_same_however_it_was_saved(read, name, way):
    variables = read("variables", name, SAVED[way](CLEAN[name])).variables
    assert (variables["città"], variables.get("url"), len(variables)) == ("Zürich # 1", "http://a/b", 2)


def test_a_variable_that_is_not_text_becomes_json(read):
    variables = read("variables", "v.yml", "n: 5\non: true\nday: 2024-01-01").variables
    assert variables == {"n": "5", "on": "true", "day": "2024-01-01"}


def test_a_hash_inside_a_value_starts_no_comment(read):
    text = 'a=p#ss\nb=#fff\nc={"k": "x #1"} # why'
    assert read("variables", "v.env", text).variables == {"a": "p#ss", "b": "#fff", "c": '{"k": "x #1"}'}


def test_a_password_is_kept_as_written_and_entries_may_share_fields(read):
    text = (
        "a: &a {conn_type: ftp, password: 0123, port: '21', extra_dejson: {n: 1}}\nb: {<<: *a, password: no}"
    )
    connections = read("connections", "c.yaml", text).connections
    expected = {"conn_type": "ftp", "password": "0123", "port": 21, "extra": '{"n": 1}'}
    assert json.loads(connections["a"]) == expected
    assert json.loads(connections["b"]) == {**expected, "password": "no"}


def test_astros_blank_entries_are_passed_over(read):
    text = """
airflow:
  connections:
    - {conn_id: , conn_type: , conn_extra: {example_extra_field: example-value}}
    - {conn_id: db, conn_type: postgres, conn_host: h, conn_port: 0, conn_uri: "", conn_extra: {a: 1}}
    - {conn_id: api, conn_uri: "http://h"}
    - {conn_id: both, conn_uri: "http://h?old=1", conn_extra: {a: 1}}
    - {conn_id: untyped, conn_host: h}
  pools:
    - {pool_name: empty, pool_slot: 0}
    - {pool_name: , pool_slot: }
    - {pool_name: p, pool_slot: 3}
  variables:
    - {variable_name: version, variable_value: 1.10}
"""
    seeds = read("astro", "airflow_settings.yaml", text)
    assert (seeds.variables, seeds.pools, seeds.connections["api"]) == (
        {"version": "1.10"},
        {"p": 3},
        "http://h",
    )
    assert json.loads(seeds.connections["db"]) == {"conn_type": "postgres", "host": "h", "extra": '{"a": 1}'}
    assert seeds.connections["both"] == "http://h?__extra__=%7B%22a%22%3A+1%7D"
    assert len(seeds.connections) == 3


@pytest.mark.parametrize(
    ("option", "name", "content", "line"),
    [
        ("variables", "v.json", '{\n"a": "s3cret"\n"b": 1}', 3),
        ("variables", "v.json", '["s3cret"]', 1),
        ("variables", "v.json", '{\n"a": "s3creté"}'.encode("latin-1"), 2),
        ("variables", "v.json", '{"a": "s3cret"}'.encode("utf-16"), 1),
        ("variables", "v.json", "[" * 100_000, 1),
        ("variables", "v.yaml", "a: 1\nb: s3cret: x", 2),
        ("variables", "v.yaml", "a: 1\nb: *s3cret", 2),
        ("variables", "v.yaml", "a: 1\nb: !s3cret x", 2),
        ("variables", "v.yaml", "a: 1\nb: !!int s3cret", 2),
        ("variables", "v.yaml", "a: 1\nb: s3cret\x00", 2),
        ("variables", "v.yaml", "airflow:\n  variables: [s3cret]", 1),
        ("variables", "v.env", "a=1\n\ns3cret", 3),
        ("variables", "v.env", "a=s3cret\na=s3cret", 2),
        ("variables", "v.env", "A=1\nAIRFLOW_VAR_B='s3cret\nC=1", 2),
        ("variables", "v.txt", "s3cret", 1),
        ("connections", "c.json", '{"a": {"extra": {"b": 1}},\n"b": {"port": "s3cret"}}', 2),
        ("connections", "c.yaml", "a: x://h\nb: {s3cret: }", 2),
        ("connections", "c.env", "a=x://h\nb=s3cret", 2),
        ("connections", "c.env", "a=x://h\nb=x://user:s3cret/x@h", 2),
        ("connections", "c.env", 'a=x://h\nb={"password": s3cret}', 2),
        ("pools", "p.json", '{\n\n"a": {"slots": "s3cret"}}', 3),
        ("astro", "a.yaml", "airflow:\n  variables:\n    - variable_value: s3cret", 3),
        ("astro", "a.yaml", "a: s3cret", 1),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_malformed_file_is_one_error_with_its_line_and_no_value(read, option, name, content, line):
    with pytest.raises(pytest.UsageError, match=rf"^airflow_{option}_files: {name}:{line}: [^\n]+$") as error:
        read(option, name, content)
    assert "s3cret" not in str(error.value)


EXPORT = """
    from airflow.cli.cli_parser import get_parser

    def test_export(airflow_variables, airflow_connections, session):
        airflow_variables({"text": "crème", "json": '{"a": [1]}', "shadowed": "file"})
        fields = {"conn_type": "postgres", "host": "h", "password": "p@ss/w#rd", "port": 5, "extra": '{"k": "v"}'}
        airflow_connections({"db": fields})
        for command in (
            "pools set wide -1 unlimited",
            "pools export pools.json",
            "variables export variables.json",
            "connections export c.json",
            "connections export c.yaml",
            "connections export uri.env",
            "connections export json.env --serialization-format json",
        ):
            arguments = get_parser().parse_args(command.split())
            arguments.func(arguments)
            getattr(getattr(arguments, "file", None), "close", int)()
"""
READER = """
    from airflow.hooks.base import BaseHook
    assert Variable.get("text") == "crème" and Variable.get("json", deserialize_json=True) == {"a": [1]}
    assert Variable.get("shadowed") == "environment"
    for c in map(BaseHook.get_connection, ["c_json", "c_yaml", "uri_env", "json_env"]):
        assert (c.conn_type, c.host, c.password, c.port) == ("postgres", "h", "p@ss/w#rd", 5)
        assert c.extra_dejson == {"k": "v"}
    with DAG("reader", schedule=None):
        EmptyOperator(task_id="t", pool="wide", pool_slots=3)
"""


def test_what_airflow_exports_answers_a_parse_and_the_environment_wins(project):
    project.write({"test_export.py": EXPORT}).run("test_export.py").expect(0)
    names = ["c.json", "c.yaml", "uri.env", "json.env"]
    project.write({name: project.read(name).replace("db", name.replace(".", "_"), 1) for name in names})
    project.write({"dags/reader.py": source(READER)}).ini(
        airflow_variables_files="variables.json",
        airflow_connections_files=names,
        airflow_pools_files="pools.json",
        airflow_forbid_top_level_variable_access=False,
    )
    run = project.smoke("::smoke", env={"AIRFLOW_VAR_SHADOWED": "environment"}).expect(0)
    assert "placeholders" not in run.output


IMPORTED = {
    "v.json": '{"described": {"value": "x", "description": "y"}, "unit": {"value": 1, "u": 2}, "empty": {"value": ""}}',
    "c.json": '{"long": {"conn_type": "postgresql"}, "dash": {"conn_type": "azure-batch"}, "bare": "//host:5"}',
    "test_import.py": """
        import json
        from airflow.cli.cli_parser import get_parser
        from airflow.models import Connection, Variable

        def test_import(session):
            for command in ("variables import v.json", "connections import c.json"):
                arguments = get_parser().parse_args(command.split())
                arguments.func(arguments)
            stored = [row for row in session.query(Connection) if row.conn_id in ("long", "dash", "bare")]
            variables = {row.key: row.val for row in session.query(Variable)}
            with open("stored.json", "w") as file:
                json.dump([variables, {c.conn_id: [c.conn_type or "", c.host, c.port] for c in stored}], file)
    """,
}
AS_STORED = """
    import json
    from airflow.hooks.base import BaseHook
    variables, connections = json.load(open("stored.json"))
    assert len(variables) == len(connections) == 3
    assert {key: Variable.get(key) for key in variables} == variables
    found = map(BaseHook.get_connection, connections)
    assert {c.conn_id: [c.conn_type or "", c.host, c.port] for c in found} == connections
"""


def test_a_parse_and_a_test_get_what_airflows_import_commands_store(project):
    project.write(IMPORTED).run("test_import.py").expect(0)
    project.write({"dags/a.py": healthy("a", AS_STORED)})
    project.ini(airflow_variables_files="v.json", airflow_connections_files="c.json")
    project.write({"test_seeds.py": source("def test_seeds(dag_maker):" + AS_STORED)})
    run = project.smoke("::smoke::test_dag_bag_integrity", "test_seeds.py").expect(0)
    assert run.outcomes == {"test_dag_bag_integrity": "passed", "test_seeds": "passed"}


def test_a_missing_file_ends_the_run_with_one_line(project):
    run = project.ini(airflow_pools_files="gone.json").smoke("-n2").expect(4)
    assert (
        run.output.strip().splitlines()[-1]
        == "ERROR: airflow_pools_files: gone.json cannot be read: No such file or directory"
    )


LEAKY = """
    from airflow.hooks.base import BaseHook
    token, nested = Variable.get("token"), Variable.get("nested", deserialize_json=True)["key"]
    c = BaseHook.get_connection("db")
    print(token, nested, c.password, c.get_uri())
"""
RULE = """
    from pytest_windtunnel import Finding

    def quotes_everything(corpus):
        for dag in corpus.dags.values():
            yield Finding(dag, repr([dag.tags, dag.description, dag.tasks[0].email, dag.tasks[0].owner]))

    def pytest_airflow_rules():
        return [quotes_everything]
"""


def test_no_value_is_printed_or_stored(project):
    project.write(
        {
            "dags/imports.py": source("__import__(Variable.get('source'))"),
            "v.json": '{"source": "s3cret_id", "pin": 73519, "token": "s3cret-token", "nested": {"key": "s3cret-key"}}',
            "c.env": "db=postgres://u:s3cret%2Fpass@h/d?key=s3cret-extra",
            "conftest.py": RULE,
            "dags/raises.py": healthy(
                "raises", LEAKY + "    raise ValueError(token, nested, c.password, c.extra)"
            ),
            "dags/uses.py": source(
                LEAKY
                + """
    with DAG("uses", schedule=None, tags=[nested], description=c.password):
        BashOperator(task_id="t", bash_command=f"x {token} {c.extra}", pool=token, owner=nested, email=token)
        pull = "{{ ti.xcom_pull(task_ids='%s') }}" % Variable.get("source")
        BashOperator(task_id="pulls", bash_command=pull, retries=int(Variable.get("pin")))
    """
            ),
        }
    ).ini(
        airflow_variables_files="v.json", airflow_connections_files="c.env", airflow_dag_snapshot_dir="snap"
    )
    github = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": "summary.md"}
    first = project.smoke(
        "-v", "--airflow-smoke-update", "--airflow-smoke-report=r.sarif", env=github
    ).expect(1)
    assert "unknown pool '<Variable token>'" in first.output
    second = project.smoke("-s", "--airflow-smoke-accept").expect(1)
    stored = [
        project.read(name) for name in ("summary.md", "r.sarif", "snap/uses.json", "airflow-baseline.txt")
    ]
    for text in (first.output, second.output, *first.failures.values(), *stored):
        assert "s3cret" not in text
    assert "73519" not in project.read("snap/uses.json")
