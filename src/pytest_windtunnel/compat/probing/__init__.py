"""What the installed Airflow will do with a Dag once it runs, asked without running it."""
