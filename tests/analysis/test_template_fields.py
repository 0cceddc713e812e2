"""The fields of KubernetesPodOperator, which has rendering methods of its own."""

import pytest
from checks.spellings import Spelling, Verdicts, each, fine

POD = """
    from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator as Pod
    from kubernetes.client import models as k8s
"""


def pod(says, arguments):
    return Spelling(says, f"Pod(task_id='t', image='jobs', {arguments})", before=POD)


FAILING = {
    "argument": pod("'dss'", "arguments=['{{ dss }}']"),
    "method": pod("'strftim'", "cmds=['{{ logical_date.strftim() }}']"),
    "environment_as_a_dict": pod("env_vars['DAY'] of", "env_vars={'DAY': '{{ dss }}'}"),
    "environment_as_objects": pod(
        "env_vars['DAY'] of", "env_vars=[k8s.V1EnvVar(name='DAY', value='{{ dss }}')]"
    ),
    "name_of_a_variable": pod("'dss'", "env_vars={'{{ dss }}': 'a'}"),
    "number_as_an_argument": pod("arguments[1] of task", "arguments=['--days', 3]"),
    "limit": pod("'sise'", "container_resources=k8s.V1ResourceRequirements(limits={'cpu': '{{ sise }}'})"),
    "claim_of_a_volume": pod(
        "volumes['a'].persistent_volume_claim.claim_name",
        "volumes=[k8s.V1Volume(name='a', persistent_volume_claim="
        "k8s.V1PersistentVolumeClaimVolumeSource(claim_name='{{ dss }}'))]",
    ),
    "mapped": Spelling("'dss'", "Pod.partial(task_id='t').expand(arguments=[['{{ dss }}']])", before=POD),
}
SILENT = {
    "right_names": pod(None, "arguments=['{{ ds }}'], env_vars={'DAY': '{{ ds }}'}"),
    "attribute_that_is_not_rendered": pod(
        None, "volume_mounts=[k8s.V1VolumeMount(mount_path='{{ .Dir }}', name='a')]"
    ),
    "mapped_with_right_names": fine("Pod.partial(task_id='t').expand(cmds=[['{{ ds }}']])", before=POD),
}


@pytest.fixture(scope="module")
def verdicts(new_project):
    pytest.importorskip("kubernetes")
    return Verdicts(new_project(), "test_templates_render", FAILING, SILENT)


@each(FAILING)
def test_a_template_that_cannot_be_rendered_fails(verdicts, name):
    verdicts.assert_fails(name)


@each(SILENT)
def test_a_look_alike_passes(verdicts, name):
    verdicts.assert_silent(name)
