"""All that differs between versions of Airflow, or is private to it, and the one way to patch.

Only this package and `running` import Airflow, and this one does so on first use. It may use `settings` and `errors`.
"""
