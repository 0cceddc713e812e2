"""The pod of a task in a run."""

import pytest
from running.kit import new_dag, step, task

pod_module = pytest.importorskip("airflow.providers.cncf.kubernetes.operators.pod")


def training(**arguments):
    with new_dag() as dag:
        pod_module.KubernetesPodOperator(
            task_id="train",
            image="trainer:1.4",
            arguments=["{{ ds }}"],
            env_vars={"RUN": "{{ run_id }}"},
            **arguments,
        )
        step("report")
    return dag


@pytest.mark.parametrize("how", [{"stub": {"train": None}}, {"only": []}, {}])
def test_a_pod_needs_no_cluster(run_dag, airflow_components, monkeypatch, how):
    monkeypatch.setenv("KUBECONFIG", "/no/such/file")
    airflow_components.policy(pod_mutation_hook=lambda pod: pod.metadata.labels.update(team="ml"))

    result = run_dag(training(in_cluster=True), **how)

    pod = result["train"].pod
    (container,) = pod.spec.containers
    assert (container.image, container.args) == ("trainer:1.4", [f"{result.dag_run.logical_date:%Y-%m-%d}"])
    assert [(variable.name, variable.value) for variable in container.env] == [("RUN", result.run_id)]
    assert (pod.metadata.labels["task_id"], pod.metadata.labels["team"]) == ("train", "ml")
    assert result["report"].pod is None


def test_each_mapped_instance_has_its_own_pod(run_dag):
    with new_dag() as dag:
        images = task(task_id="images")(lambda: ["a", "b"])()
        pod_module.KubernetesPodOperator.partial(task_id="train").expand(image=images)

    result = run_dag(dag, only=["images"])

    assert [result["train", index].pod.spec.containers[0].image for index in (0, 1)] == ["a", "b"]


def test_a_pod_that_cannot_be_built_raises_when_it_is_asked_for(run_dag):
    result = run_dag(training(pod_template_dict={"spec": {"containers": [{"image": "no name"}]}}), only=[])

    assert result
    with pytest.raises(ValueError, match="name"):
        result["train"].pod  # noqa: B018
