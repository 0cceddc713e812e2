"""Open the cache of a pytest run."""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack

import pytest

from pytest_windtunnel.corpus.cache.key import run_key
from pytest_windtunnel.corpus.cache.parses import ParseCache
from pytest_windtunnel.corpus.cache.store import Store
from pytest_windtunnel.corpus.fingerprints import Fingerprints
from pytest_windtunnel.corpus.parser import Parser
from pytest_windtunnel.corpus.tracing import Trace, tracing
from pytest_windtunnel.corpus.usercode import UserCode
from pytest_windtunnel.settings import Settings

_CONFTESTS = pytest.StashKey[tuple[Trace, ExitStack]]()


def watch_conftests(config: pytest.Config) -> None:
    """What a conftest reads may decide what it patches."""
    stack = ExitStack()
    config.add_cleanup(stack.close)
    config.stash[_CONFTESTS] = stack.enter_context(tracing(UserCode(()), os.environ, only_user=True)), stack


def stop_watching(config: pytest.Config) -> Trace | None:
    """None where the cache cannot be trusted or has nowhere to live."""
    if _CONFTESTS not in config.stash:
        return None
    trace, stack = config.stash[_CONFTESTS]
    stack.close()
    # Coverage counts only the lines that run.
    measuring = "coverage" in sys.modules and sys.modules["coverage"].Coverage.current()
    return None if measuring or not hasattr(config, "cache") else trace


def open_cache(config: pytest.Config, parser: Parser, settings: Settings, conftests: Trace) -> ParseCache:
    store = Store(config.cache.mkdir("windtunnel"), Fingerprints(parser.setup.environ))
    # A full cache is pruned after the run that filled it, when nobody is reading.
    config.add_cleanup(store.prune)
    return ParseCache(store, parser, settings, run_key(parser.setup, settings, conftests.inputs))
