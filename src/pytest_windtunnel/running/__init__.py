"""Making and running Dags and tasks inside a test.

- What the fixtures hand out: `dag_maker`, `companions`, `run_dag`, `run_task`, `schedules` and `seeding`.
- A whole run: `driver` gives turns to `scheduler`, `instances` and `triggerer`, on the skipping `clock`. `following`
  adds the runs of other Dags, `stubs` replaces a task's work, and `outcomes` holds the results.
- Rows of the database: `dags`, `runs` and `assets`.
- One attempt: `attempts` observes it, and `workers` picks `worker2` or `worker3` to make it. On Airflow 3 the task's
  messages go over the `wire` to the `supervisor` and the `execution_api`, or to `memory_comms` under `run_task`.
- What surrounds an attempt: `isolation`, with `undo`, `patches`, `logs` and the `guard`.

This package may use `parsing`, `sandbox`, `compat`, `settings` and `errors`. It reaches Airflow through
`compat.names`, so that importing most of its modules imports no Airflow.
"""
