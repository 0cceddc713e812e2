"""Changing Airflow's options within a test."""

from pytest_windtunnel.running.config import airflow_config, env_var_name

__all__ = ["airflow_config", "env_var_name"]
