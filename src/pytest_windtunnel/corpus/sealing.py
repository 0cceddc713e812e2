"""Carry names that may have come from a Variable where masking reaches them, and drop those that it did reach."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace

from pytest_windtunnel.corpus.masking import MASK
from pytest_windtunnel.corpus.records import Observation


def sealed(observation: Observation, *keys: str) -> Observation:
    """Moves these entries of its data into a last quote."""
    data = {key: value for key, value in observation.data.items() if key not in keys}
    quote = json.dumps([observation.data[key] for key in keys])
    return replace(observation, data={**data, "sealed": keys}, quotes=(*observation.quotes, quote))


def unsealed(observations: Iterable[Observation]) -> Iterator[Observation]:
    for each in observations:
        if "sealed" not in each.data:
            yield each
        elif MASK not in each.quotes[-1]:
            entries = dict(zip(each.data["sealed"], json.loads(each.quotes[-1]), strict=True))
            yield replace(each, data=each.data | entries, quotes=each.quotes[:-1])
