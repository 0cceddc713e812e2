"""The processes that keep Dag files away from pytest and from each other.

pytest ── keeper ── template ── one child a file

The keeper only waits, and kills everything below it when pytest is done or gone. The template imports
Airflow once and supervises the children.
"""
