"""Sum up the day's orders, and raise the alarm when there are none."""

from datetime import datetime

from airflow.sdk import Variable, dag, task
from common import DEFAULT_ARGS


def fetch_orders(url, day):
    raise NotImplementedError("Ask your shop's API here. The tests stub the task that calls this.")


@dag(schedule="@daily", start_date=datetime(2025, 1, 1), catchup=False, default_args=DEFAULT_ARGS)
def orders():
    @task
    def extract(ds=None):
        return fetch_orders(Variable.get("shop_url"), ds)

    @task.branch
    def any_orders(rows):
        return "total" if rows else "alert"

    @task
    def total(rows):
        return sum(row["amount"] for row in rows)

    @task
    def alert():
        print("No orders today.")

    rows = extract()
    any_orders(rows) >> [total(rows), alert()]


orders()
