"""Making and running Dags and tasks inside a test.

- What the fixtures hand out: `dag_maker`, `companions`, `run_dag`, `run_task`, `schedules`, `seeding`, `components`
  and `api_client`. `api_server` starts the REST API in `api_process`.
- A whole run: `driver` gives turns to `scheduler`, `instances` and `triggerer`, on the skipping `clock`. `following`
  adds the runs of other Dags, and `outcomes` holds the results.
- In place of a task's work: `stubs`, or `stand_in_tasks` with `stand_in_values`. `task_keys` says which tasks.
- Rows of the database: `dags`, `runs` and `assets`.
- One attempt: `attempts` observes it, and `workers` picks `worker2` or `worker3` to make it. On Airflow 3 the task's
  messages go over the `wire` to the `supervisor` and the `execution_api`, or to `memory_comms` under `run_task`.
  `executors` makes it in a real worker instead, which tells of it through `worker_reports`.
- What surrounds an attempt: `isolation`, with `undo`, `late_imports`, `process_state`, `patches`, `logs` and the
  `guard`. `alerts` puts what it sends in the `outbox`.

This package may use `parsing`, `sandbox`, `compat`, `settings` and `errors`. It reaches Airflow through
`compat.names`, so that importing most of its modules imports no Airflow.
"""
