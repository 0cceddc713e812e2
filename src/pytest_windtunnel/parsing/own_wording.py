"""The fixed parts of this package's own sentences, which masking leaves whole.

A finding's text mixes our words with values from the run. Ours are the string constants of our code.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType

_FORMAT_FIELD = re.compile(r"\{[^{}]*\}")


@functools.lru_cache(maxsize=256)
def phrases_with(word: str) -> list[str]:
    """Our phrases that hold the word and more. Where one of them stands whole, the word is ours."""
    phrases = []
    for constant in _constants():
        if word not in constant:
            continue
        for phrase in _FORMAT_FIELD.split(constant):
            if phrase == f" {word} ":
                phrases.append(phrase)
            elif word in phrase and re.search("[A-Za-z]", phrase.replace(word, "")):
                phrases.append(phrase.strip())
    return phrases


@functools.cache
def _constants() -> set[str]:
    """Read from the compiled modules, most of which pytest's process never imports."""
    constants: set[str] = set()
    for path in Path(__file__).parents[1].rglob("*.py"):
        code = SourceFileLoader(path.stem, str(path)).get_code(path.stem)
        constants.update(_texts_in(code))
    return constants


def _texts_in(constant: object) -> Iterator[str]:
    if isinstance(constant, str):
        yield from constant.splitlines()
    elif isinstance(constant, CodeType):
        yield from _texts_in(constant.co_consts)
    elif isinstance(constant, tuple | frozenset):
        for member in constant:
            yield from _texts_in(member)
