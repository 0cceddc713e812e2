"""Every difference between Airflow's versions. Importing a module of this package imports no Airflow."""
