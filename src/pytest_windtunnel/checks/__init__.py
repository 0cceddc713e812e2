"""The checks. `catalog` lists them, and each item has one module of its name, without `test_`.

A check's module holds its detection, its messages and its fixes, and gives findings. It prints nothing and knows
nothing of pytest's items or of the baseline. `dag_params` is the check of the per-file `dag-params` items, and `shared`
holds what several checks use.

It may use `analysis`, `parsing` and the packages below those, and reaches Airflow only through `compat`.
"""
