"""Check a whole Airflow Dag folder with pytest, and write short Dag unit tests."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest_windtunnel.checks.finding import Finding
    from pytest_windtunnel.corpus.records import DagCorpus, Location, dags_under

__version__ = "0.1.0"
__all__ = ["DagCorpus", "Finding", "Location", "__version__", "dags_under"]


def __getattr__(name: str) -> object:
    # Loaded on use, since every pytest run imports this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from pytest_windtunnel.checks import finding
    from pytest_windtunnel.corpus import records

    return getattr(finding if name == "Finding" else records, name)
