"""Check a whole Airflow Dag folder with pytest, and write short Dag unit tests."""

__version__ = "0.1.0"
