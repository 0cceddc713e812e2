"""The guard, which keeps a task, trigger or callback in a test from reaching outside the test.

`doors` is the way in. `hosts`, `programs` and `writes` each judge one kind of act, and `exits` keeps a task from
ending pytest. `guards` knows whose code a thread or a forked child is running, and carries refusals to the test.

The package loads before Airflow does, so it must not import Airflow. Of `running` it uses only `user_modules`.
"""
