from datetime import timedelta

DEFAULT_ARGS = {"owner": "sales", "retries": 2, "retry_delay": timedelta(minutes=5)}
