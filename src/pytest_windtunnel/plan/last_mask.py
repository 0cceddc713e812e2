"""The masking of texts from both sides, in pytest, before they are compared."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence

from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.lookups import placeholder_values
from pytest_windtunnel.parsing.records import FileRecord
from pytest_windtunnel.parsing.secret_parts import LONG, environment_secrets, label_of, seeded_secrets
from pytest_windtunnel.sandbox.seeds import Seeds


class LastMask(masking.Masker):
    """Each side has masked what it read. This masks what only the other read, as a password that left the source.

    It also gives a placeholder the label that a real value would have.
    """

    def __init__(
        self, seeds: Seeds, head: Sequence[FileRecord] = (), base: Iterable[FileRecord] = ()
    ) -> None:
        """What stands in the sources of the `head` is no secret."""
        sources = {path for record in head for path in (record.path, *record.sources)}
        dags = [dag for record in head for dag in record.dags]
        self._source_text = functools.cache(lambda: masking.public_text(sources, dags))
        secrets = environment_secrets(os.environ) | seeded_secrets(seeds)
        super().__init__(
            {text: label for text, label in secrets.items() if len(text) >= LONG}, self._source_text
        )
        # The longest first.
        self._variables = sorted(os.environ.items(), key=lambda item: (-len(item[1]), item[0]))
        self._known: dict[str, str] = {}
        self._placeholders = {}
        for record in (*head, *base):
            for lookup in record.placeholders:
                self._placeholders[placeholder_values.name_of(lookup.key)] = label_of(lookup.kind, lookup.key)

    def text(self, text: str) -> str:
        # Most texts are defaults that every task has.
        if text not in self._known:
            self._known[text] = self._masked(text)
        return self._known[text]

    def _masked(self, text: str) -> str:
        text = super().text(text)
        for name, value in self._variables:
            if len(value) < LONG:
                break
            if value in text and value not in self._source_text():
                text = text.replace(value, f"<environment {name}>")
        return placeholder_values.NAME.sub(self._label_of_placeholder, text)

    def _label_of_placeholder(self, name: re.Match[str]) -> str:
        return self._placeholders.get(name[0], name[0])
