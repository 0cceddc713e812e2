"""Each task's SQL parses in the dialect of its database, and each SQL task has a Connection.

What the database's own grammar refuses fails, and what only sqlglot refuses warns.
"""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from pytest_windtunnel.analysis import own_methods, sql_dialects, sql_text
from pytest_windtunnel.analysis.render_limits import GivenUp
from pytest_windtunnel.analysis.sent_values import Kind, SentPart, SentText, SentValues, UnknownValue
from pytest_windtunnel.analysis.sql_dialects import Target
from pytest_windtunnel.analysis.sql_grammars import Grammar, SqlRefusal, grammar_of
from pytest_windtunnel.analysis.stand_ins import UNKNOWN_WORD
from pytest_windtunnel.checks.shared import empty_values, missing_f, refusals, wording
from pytest_windtunnel.checks.shared.sent_places import by_way_of, location_of
from pytest_windtunnel.compat import operators, sql_tasks
from pytest_windtunnel.compat.dag_protocols import Dag, Operator
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Basis, Finding, Gap

_NO_DIALECT = (
    "with SQL in an unknown dialect, which airflow_sql_dialects or airflow_connections_files would tell"
)
_NOT_PARSED = "with SQL that was not parsed"
# Redshift, Greenplum and CockroachDB are reached as Postgres, and add words such as these.
_OF_A_RELATIVE = re.compile(
    r"\b(distkey|sortkey|diststyle|unload|iam_role|credentials\s+'|distributed\s+by|as\s+of\s+system\s+time)",
    re.IGNORECASE,
)
_FILE_NAME = re.compile(r"[\w./-]+\.sql", re.IGNORECASE)
_LONGEST_WORD = 60


def warm_up() -> None:
    # It takes longer to import than most files take to parse.
    if sql_tasks.has_loaded_operators():
        importlib.import_module("sqlglot")


def check_file(file: ParsedFile) -> Iterator[Finding]:
    return file.check_each(_check)


def _check(file: ParsedFile, dag: Dag, task: Operator | None) -> Iterator[Finding]:
    if task is None:
        return
    if _lacks_connection(task):
        yield _no_connection(file, task)
        return
    for part in file.shared(SentValues).of(task).parts(Kind.SQL):
        try:
            yield from _check_query(file, task, part)
        except GivenUp as reason:
            _note_gap(file, task, _NOT_PARSED, f"{part.name}: {reason}")


def _note_gap(file: ParsedFile, task: Operator, kind: str, reason: str) -> None:
    file.gaps.append(Gap(kind, wording.subject_of(task.dag, task), reason, file.origin(task)))


def _unknown_dialect(target: Target) -> str:
    if target.conn_id:
        return f"add `{target.conn_id} = postgres`, or its own dialect, to airflow_sql_dialects"
    return (
        "its Connection is not known before the run, so only `* = postgres` or the like can name its dialect"
    )


# A task with no Connection.


def _lacks_connection(task: Operator) -> bool:
    if not sql_tasks.takes_hook_from_connection(task):
        return False
    argument = sql_tasks.connection_field(task)
    if _may_be_given_later(task, argument):
        return False
    if not operators.is_mapped(task):
        return not _is_set(getattr(task, argument, True))
    # A subclass's constructor, which has not run yet, may give one.
    is_plain = operators.class_of(task).__module__.startswith("airflow.providers.common.sql.")
    if not is_plain or operators.expansions(task) is None:
        return False
    return not any(map(_is_set, operators.values_of(task, argument)))


def _is_set(conn_id: object) -> bool:
    return conn_id is not None and not (isinstance(conn_id, str) and not conn_id)


def _may_be_given_later(task: Operator, argument: str) -> bool:
    cls = operators.class_of(task)
    if own_methods.may_set(cls, argument) or sql_tasks.has_own_execute(cls):
        return True
    return any(
        given.argument in ("pre_execute", "on_execute_callback") for given in operators.callbacks(task)
    )


def _no_connection(file: ParsedFile, task: Operator) -> Finding:
    argument = sql_tasks.connection_field(task)
    fix = f"Give it {argument}, or put that in the Dag's default_args."
    is_computed_somewhere = re.search(rf"""\b{argument}\b(?!["']?\s*[=:]\s*["'])""", file.source_text)
    is_in_doubt = bool(is_computed_somewhere) and empty_values.file_lacks_values(file)
    if is_in_doubt:
        fix = empty_values.ADVICE + fix
    return Finding(
        file.origin(task),
        f"{wording.subject_of(task.dag, task)} runs SQL, but its {argument} names no Connection",
        fix,
        warning=is_in_doubt,
        cause=f"{file.origin(task)} has no Connection",
        subject=wording.names_of(task.dag, task, argument),
        rests_on=Basis(absence=True),
    )


# A query.


def _check_query(file: ParsedFile, task: Operator, part: SentPart) -> Iterator[Finding]:
    target = sql_dialects.target_of(file, task, part.field.argument)
    if target.dialect == sql_dialects.NO_DIALECT:
        return
    text = _text_to_parse(task, part)
    if text is None:
        return
    if _FILE_NAME.fullmatch(text.strip()) and sql_tasks.reads_no_file(task):
        yield _unread_file(file, task, part)
        return
    syntax_error = _syntax_error(file, task, part, text, target)
    if syntax_error:
        yield syntax_error
    else:
        yield from _unfilled_fields(file, task, part, text)


def _syntax_error(
    file: ParsedFile, task: Operator, part: SentPart, text: SentText, target: Target
) -> Finding | None:
    if not target.dialect:
        _note_gap(file, task, _NO_DIALECT, _unknown_dialect(target))
        return None
    grammar = grammar_of(target.dialect)
    parse = partial(file.shared(_SqlReader).refusal, grammar, sql_tasks.has_parameters(task))
    refusal = parse(text)
    if refusal is None:
        return None
    if target.dialect == "postgres" and not target.is_set and _OF_A_RELATIVE.search(text):
        raise GivenUp("it seems meant for a relative of Postgres; name its dialect in airflow_sql_dialects")
    doubt = refusals.doubt_about(file, text, refusal, parse)
    # The next run is another one tomorrow.
    if text.template:
        file.is_dated = True
    finding = _refused(file, task, part, text, grammar, refusal)
    if doubt:
        return replace(finding, fix=doubt + finding.fix, warning=True)
    return finding


def _unread_file(file: ParsedFile, task: Operator, part: SentPart) -> Finding:
    return Finding(
        file.origin(task),
        f"{part.name} of {wording.subject_of(task.dag, task)} is the name of a file, which is sent as the query",
        "Airflow reads a file only if the value, as it is written, ends in .sql. "
        "To choose the file in a template, use {% include ... %}.",
        subject=wording.names_of(task.dag, task, part.name),
        rests_on=Basis(plain_value=True),
    )


def _unfilled_fields(file: ParsedFile, task: Operator, part: SentPart, text: SentText) -> Iterator[Finding]:
    for unfilled in missing_f.unfilled_in(file, text):
        yield Finding(
            by_way_of(file, task, unfilled.place),
            f"{part.name} of {wording.subject_of(task.dag, task)} {unfilled.problem}",
            missing_f.FIX,
            warning=True,
            cause=f"{unfilled.place} {unfilled.problem}",
            subject=wording.names_of(task.dag, task, part.name, unfilled.name),
        )


def _text_to_parse(task: Operator, part: SentPart) -> SentText | None:
    """None for a value that is no text, whose type `test_templates_render` judges."""
    text = part.value
    if isinstance(text, UnknownValue):
        raise GivenUp(part.field.not_rendered or "only a run knows it")
    if not isinstance(text, SentText):
        return None
    if text.not_rendered:
        raise GivenUp(text.not_rendered)
    if UNKNOWN_WORD.fullmatch(text.strip()):
        raise GivenUp("only a run knows it")
    cls = operators.class_of(task)
    if own_methods.may_change(task, part.field.argument) or sql_tasks.rewrites_query(task):
        raise GivenUp(f"{cls.__name__} may change it before it is sent")
    if sql_tasks.is_legacy_bigquery(task, part.field.value):
        raise GivenUp("it is in BigQuery's legacy SQL")
    return text


class _SqlReader:
    """Parses each text once, since many tasks share one. Use it through `file.shared`."""

    def __init__(self, file: ParsedFile) -> None:
        self._results: dict[tuple[str, Grammar, bool], SqlRefusal | GivenUp | None] = {}

    def refusal(self, grammar: Grammar, has_parameters: bool, text: str) -> SqlRefusal | None:
        key = (text, grammar, has_parameters)
        if key not in self._results:
            try:
                self._results[key] = sql_text.refusal_of(text, grammar, has_parameters=has_parameters)
            except GivenUp as reason:
                self._results[key] = reason
        result = self._results[key]
        if isinstance(result, GivenUp):
            raise result
        return result


def _refused(
    file: ParsedFile, task: Operator, part: SentPart, text: SentText, grammar: Grammar, refusal: SqlRefusal
) -> Finding:
    location = location_of(file, task, part.field, text, refusal.offset)
    word = _quoted_word(text, refusal.offset)
    problem = f"is refused by {grammar.name}: {refusal.problem} at {word}"
    fix = "Correct the query. If the database is of another kind, name its dialect in airflow_sql_dialects."
    if not grammar.is_exact:
        fix = (
            "Correct the query. If the database takes it, accept this warning: sqlglot is not its own parser."
        )
    if not location.via:
        line = text.count("\n", 0, refusal.offset) + 1
        fix = f"See line {line} of the rendered query. {fix}"
    finding = Finding(
        location,
        f"{part.name} of {wording.subject_of(task.dag, task)} {problem}",
        fix,
        warning=not grammar.is_exact,
        cause=f"{location.via or location} {problem}",
        subject=wording.names_of(task.dag, task, part.name),
        rests_on=Basis(plain_value=True),
    )
    if location.via and not location.via.path.endswith(".py"):
        return replace(finding, subject_at_helper=(refusal.problem, word))
    return finding


def _quoted_word(text: str, offset: int) -> str:
    word = sql_text.word_at(text, offset)
    if not word:
        return "its end"
    if word == "\N{BYTE ORDER MARK}":
        return "its byte order mark, so save the file as UTF-8 without one"
    # A quoted text may hold a secret, or today's date.
    if word[0] in "'\"":
        return "a quoted text"
    if len(word) > _LONGEST_WORD:
        return "a long word"
    return repr(word)
