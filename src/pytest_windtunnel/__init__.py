"""Check a whole Airflow Dag folder with pytest, and write short Dag unit tests."""

import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_windtunnel.parsing.records import DagCorpus, Finding, Location, dags_under

__version__ = "0.3.0"
__all__ = ["DagCorpus", "Finding", "Location", "__version__", "dags_under"]

# pytest would rewrite the asserts of every module here, which tell users nothing. Where it cannot save the
# result, as under PYTHONDONTWRITEBYTECODE, it would compile them all on every run.
for _finder in sys.meta_path:
    getattr(_finder, "_must_rewrite", set()).discard(__name__)


def __getattr__(name: str) -> object:
    # Loaded on use, since every pytest run imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_windtunnel.parsing import records

    return getattr(records, name)
