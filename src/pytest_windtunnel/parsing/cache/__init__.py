"""Keeps the record of a file for as long as nothing that its parse read has changed.

`parse_cache` decides what may be kept. It has two stores: `disk_store` for `--airflow-cache`, with its `run_key` and
the `sealing` of its entries, and `memory_store` for a watch. This package may use `processes`, `spies` and the records.
"""
