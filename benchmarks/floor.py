"""The least that any tool must do: load a folder into one DagBag, in one process."""

import sys

import airflow

options = {}
if airflow.__version__.startswith(("2.", "3.0", "3.1")):
    from airflow.models.dagbag import DagBag

    options["include_examples"] = False
else:
    from airflow.dag_processing.dagbag import DagBag
print(len(DagBag(sys.argv[1], **options).dags), "Dags")
