"""Whether a query or a command may be broken only here, because it was built from a value that is empty here."""

from __future__ import annotations

import os
import re
from itertools import pairwise

from pytest_windtunnel.analysis.sent_values import SentText
from pytest_windtunnel.analysis.task_templates import Template
from pytest_windtunnel.compat import processor
from pytest_windtunnel.parsing import masking
from pytest_windtunnel.parsing.parsed_file import ParsedFile

ADVICE = "A value that is empty here, and not in production, may be the cause. "
# A parser stops within a few words of a value that is missing.
_WORDS_IN_REACH = 40


def file_lacks_values(file: ParsedFile) -> bool:
    """Whether the import asked for something that only production may have, and went on without it."""
    if any(lookup.outcome == "missing" and not lookup.has_fallback for lookup in file.lookups.seen):
        return True
    if any(name in file.source_text and name not in os.environ for name in file.environment_reads):
        return True
    return bool(file.attempts) or processor.has_used_database()


def may_have_caused(file: ParsedFile, text: str, offset: int) -> bool:
    """Whether such a value may have gone into the text at this offset. None went into what the source spells whole."""
    if not file_lacks_values(file):
        return False
    source = masking.written_in(file.sources)
    if isinstance(text, SentText) and text.template and _takes_nothing_from_python(text.template, source):
        return False
    # A parser may stop at the word after the gap, which can be on the next line.
    rest_of_line, _, _ = text[offset:].partition("\n")
    lines = (text[:offset] + rest_of_line).strip().split("\n")
    written = [line.strip() for line in lines if line.strip()]
    return not all(_stands_whole_in(source, line) for line in written[-2:])


def joints_before(file: ParsedFile, text: str, offset: int) -> list[int]:
    """The offsets, up to the end of this offset's line, between two words that no source has side by side.

    The two ends of the text count too.
    """
    source = masking.written_in(file.sources)
    rest_of_line, _, _ = text[offset:].partition("\n")
    words = list(re.finditer(r"\w+|\S", text[:offset] + rest_of_line))
    joints = [0]
    for word, following in pairwise(words[-_WORDS_IN_REACH:]):
        if text[word.start() : following.end()] not in source:
            joints.append(word.end())
    return [*joints, len(text.rstrip())]


def _takes_nothing_from_python(template: Template, source: str) -> bool:
    """Whether the template is written out in full, and reads no param and no macro of the Dag's."""
    if template.text not in source or template.included:
        return False
    of_run = (template.readable.keys or frozenset()) - {"params"}
    return all(read.name in of_run for read in template.outline.reads)


def _stands_whole_in(source: str, line: str) -> bool:
    """Whether the source has the line, with nothing added to its end by an f-string or a template."""
    return re.search(rf"{re.escape(line)}(?![ \t]*(\{{|%|['\"]+\s*\+))", source) is not None
