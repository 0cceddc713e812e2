import importlib.util

import pytest
from checks.spellings import ON_3, Spelling, Verdicts, each, fine

HAS_DOCKER = bool(importlib.util.find_spec("airflow.providers.docker"))
HAS_PODS = bool(importlib.util.find_spec("airflow.providers.cncf"))
DOCKER = "from airflow.providers.docker.operators.docker import DockerOperator"
POD = """
    from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator as Pod
    from airflow.providers.cncf.kubernetes.secret import Secret
    from kubernetes.client import models as k8s
"""
SENSOR = "from airflow.sensors.bash import BashSensor"
if ON_3:
    SENSOR = "from airflow.providers.standard.sensors.bash import BashSensor"
FILES = {
    "dags/scripts/marked.sh": b"\xef\xbb\xbfcd /data\r\nls\r\n",
    "dags/scripts/load.sh": "echo {{ ds }}\n{# A comment. #}\nif true; then\n  ls )\nfi\n",
}


def bash(says, command, more="", **options):
    return Spelling(says, f"BashOperator(task_id='t', bash_command={command!r}, {more})", **options)


def written(says, expression, before=""):
    return Spelling(says, f"BashOperator(task_id='t', bash_command=({expression}))", before=before)


def sensor(says, arguments):
    return Spelling(says, f"BashSensor(task_id='t', {arguments})", before=SENSOR)


def docker(says, arguments):
    body = f"DockerOperator(task_id='t', image='jobs', {arguments})"
    return Spelling(says, body, before=DOCKER, applies=HAS_DOCKER)


def pod(says, arguments):
    return Spelling(says, f"Pod(task_id='t', image='jobs', {arguments})", before=POD, applies=HAS_PODS)


FAILING = {
    "beside_an_unset_variable": bash("refused by bash", "ls && && ls", before="import os; os.getenv('NEXT')"),
    "returned_for_a_pod": Spelling(
        "refused by bash",
        "@task.kubernetes_cmd(image='jobs')\ndef t(): return ['sh', '-c', 'ls {{ ds }} (']\nt()",
        applies=HAS_PODS and ON_3,
    ),
    "open_quote": bash("unexpected EOF while looking for matching", "echo 'a {{ var.value.b }}"),
    "if_without_fi": bash("unexpected end of file", "if [ {{ var.value.a }} = 1 ]; then ls"),
    "line_of_a_script": bash("(through dags/scripts/load.sh:4)", "scripts/load.sh"),
    "rendered_value": bash("unexpected token", "echo {{ params.a }}", "params={'a': ('b', 'c')}"),
    "returned": Spelling("refused by bash", "@task.bash\ndef t(): return 'ls &&'\nt()"),
    "mapped": Spelling(
        "bash_command[1]", "BashOperator.partial(task_id='t').expand(bash_command=['ls', 'ls |'])"
    ),
    "in_a_sensor": sensor("refused by bash", "bash_command='test -f $(ls'"),
    "script_behind_env": pod("refused by bash", "cmds=['/usr/bin/env', 'bash', '-c', 'ls (']"),
    "docker_open_quote": docker("No closing quotation", 'command="sh -c \'ls"'),
    "docker_broken_list": docker("is no Python list", "command='[ls, -l]'"),
    "docker_entrypoint": docker("entrypoint of", "entrypoint='sh \"', command='ls'"),
    "script_in_a_container": docker("refused by bash", "command=['bash', '-eo', 'pipefail', '-c', 'ls (']"),
    "script_in_a_pod": pod("refused by bash", "cmds=['/bin/sh', '-cx'], arguments=['ls \"']"),
    "pod_with_a_wrong_object": pod("the pod of task 't'", "secrets=['password']"),
}
WARNING = {
    "open_quote_near_an_unset_variable": written(
        "empty here", "'ls \"' + os.getenv('NEXT', '') + ' a'", before="import os"
    ),
    "in_its_one_branch": bash("condition, which only a run knows", "ls {% if var.json.a %}&&{% endif %}"),
    "indented_here_document": bash("here-document that never ends", "cat <<EOF\n  a\n  EOF\nls"),
    "space_after_a_backslash": bash("space after the backslash", "load --a \\ \n  --b"),
    "script_with_a_byte_order_mark": bash("(through dags/scripts/marked.sh:1)", "scripts/marked.sh"),
    "sensor_with_env": sensor("Put the variable in env", "bash_command='test -f $HOME/a', env={}"),
    "docker_chain": docker("no shell reads the command", "command='dbt deps && dbt run'"),
    "two_words_without_a_comma": pod("joins 'python' and 'a.py'", "cmds=['python' 'a.py', '--all']"),
    "image_without_its_f": Spelling(
        "image of task 't'", "TAG = 1\nPod(task_id='t', image='jobs:{TAG}')", before=POD, applies=HAS_PODS
    ),
    "fused_flag": written("joins '--zone=north' and '--only=a'", "'sweep --zone=north'\n'--only=a'"),
    "fused_after_a_template": written("'--full'", "'sweep --day={{ ds }}'\n'--full'"),
    "fused_after_a_field": written("'-Db=1'", "f'java -Da={sys.platform}'\nf'-Db=1'"),
    "fused_command": written("'publish'", "'deploy --all=yes'\n+ 'publish now'"),
    "fused_by_a_join": written("the flag '--b'", "''.join(['run --a=1', '--b=2'])"),
    "without_its_f": written("holds '{NAME}'", "'docker rm {NAME}'", before="NAME = 'a'"),
    "variable_that_env_removed": bash("reads $HOME", 'cd "$HOME" && echo $A', "env={'A': 'b'}"),
    "misspelt_variable": bash("Did you mean 'REGION'?", "echo ${REGOIN}", "env={'REGION': 'b'}"),
    "docker_drops_words": docker("runs only the first", "command='bash -c python load.py'"),
    "docker_program_with_spaces": docker("as one argument", "entrypoint=['python load.py'], command='a'"),
    "pod_drops_words": pod("runs only the first", "cmds=['sh', '-cx'], arguments=['load', '--all']"),
    "command_line_as_one_argument": pod("starts with 'bin/load'", "arguments=['bin/load tables --all']"),
    "flag_and_value_as_one": pod("starts with '--day'", "cmds=['load'], arguments=['a', '--day {{ ds }}']"),
    "missing_comma": pod("'--only'", "arguments=['load', '--zone=north'\n'--only', 'a']"),
    "name_twice": pod(
        "'USER' twice", "secrets=[Secret('env', 'USER', 's', 'a'), Secret('env', 'USER', 's', 'b')]"
    ),
    "name_in_both": pod("'USER' twice", "env_vars={'USER': 'a'}, secrets=[Secret('env', 'USER', 's', 'b')]"),
}
SILENT = {
    "that_would_write_a_file": bash(None, "echo $(touch made) > made; set +n; (touch made)"),
    "bash_syntax": bash(None, "shopt -s extglob\nrm !(a) <(ls); cat <<EOF\nit's\nEOF"),
    "unknown_values": bash(None, "for a in {{ var.value.a }}; do {{ var.value.body }} done"),
    "built_from_unset_variables": written(
        None, "' && '.join(['ls', os.getenv('A', ''), 'ls', os.getenv('B', '')])", before="import os"
    ),
    "windows_line_ends": bash(None, "if true; then\r\n  ls\r\nfi\r\n"),
    "backslashes_in_quotes": bash(None, "echo 'a \\ \nb' # c \\ \nls a\\ b"),
    "member_broken_across_lines": pod(None, "arguments=['s3://bucket/'\n'orders', 'a' + 'b', '-m' 'load']"),
    "path_broken_across_lines": written(None, "'load --from=/data/'\n'orders -m'\n'module long'\n'-name'"),
    "braces_of_other_tools": written(
        None, "'ls | xargs -I {name} mv {name} ${name} | awk {print} {other}'", before="name = 1"
    ),
    "doubled_braces": written(None, "f'echo {{NAME}}'", before="NAME = 'a'"),
    "variables_that_are_there": bash(
        None,
        "B=1; for c in $A $B; do echo $c $PWD $AIRFLOW_CTX_DAG_ID ${D:-x} '$E' \\$F $1; done # $G",
        "env={'A': 'b'}",
    ),
    "program_of_awk": bash(None, "echo \"$(awk '{print $NF}' $A)\"", "env={'A': 'b'}"),
    "appended_environment": bash(None, "echo $HOME", "env={'A': 'b'}, append_env=True"),
    "sourced_variables": bash(None, "source /etc/job; echo $TOKEN", "env={'A': 'b'}"),
    "operator_that_completes_it": fine(
        "Wrapped(task_id='t', bash_command='then ls')",
        before="class Wrapped(BashOperator):\n    def execute(self, context):\n"
        "        self.bash_command = f'if true; {self.bash_command}; fi'",
    ),
    "docker_list_as_text": docker(None, "command=\"['echo', '{{ ds }}', {{ ti.xcom_pull() }}]\""),
    "script_that_reads_its_arguments": pod(None, "cmds=['sh', '-c', 'load \"$@\"', '--'], arguments=['a']"),
    "texts_as_arguments": pod(
        None, "cmds=['python', '-c', 'import a'], arguments=['a b', '--more', '--a b']"
    ),
    "whole_pod": pod(
        None,
        "name='a-{{ ds }}', do_xcom_push=True, env_vars={'A': '{{ var.value.a }}'},"
        "secrets=[Secret('env', 'B', 's', 'b')],"
        "volumes=[k8s.V1Volume(name='{{ ds }}')], arguments=EmptyOperator(task_id='e').output",
    ),
    "template_of_the_servers": pod(None, "pod_template_file='/srv/pod.template'"),
}


@pytest.fixture(scope="module")
def shop(new_project):
    return new_project()


@pytest.fixture(scope="module")
def verdicts(shop):
    return Verdicts(shop, "test_commands_can_start", FAILING, WARNING, SILENT, files=FILES)


@each(FAILING)
def test_a_command_that_cannot_start_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(WARNING)
def test_a_command_that_is_likely_wrong_warns(verdicts, name):
    verdicts.assert_warns(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)


def test_nothing_is_run(shop, verdicts):
    assert not list(shop.path.rglob("made"))


def test_what_could_not_be_judged_is_named(verdicts):
    assert "bash_command: Wrapped may change it before it is sent" in verdicts.run.output
    assert "Dag 'unknown_values': bash_command: it depends on a value" in verdicts.run.output
