"""The parsers of SQL: the database's own grammar where we have it, and else sqlglot. Each is imported on first use."""

from __future__ import annotations

import contextlib
import difflib
import functools
import importlib.util
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pytest_windtunnel.analysis.render_limits import TOO_DEEP, GivenUp
from pytest_windtunnel.parsing.spies.input_log import untraced

if TYPE_CHECKING:
    import sqlite3

    from sqlglot import Dialect
    from sqlglot.tokens import Token

# sqlglot reads about 100,000 characters a second.
LONGEST_FOR_SQLGLOT = 200_000
# sqlglot refuses too many sound statements of these, so only their quotes and brackets are checked.
_ONLY_TOKENIZED = ("clickhouse", "hive", "oracle", "tsql")
_MAY_TAKE_BYTE_ORDER_MARK = (*_ONLY_TOKENIZED, "duckdb")
# The statements that sqlglot knows well, by their first words.
_QUERY_WORDS = ("SELECT", "WITH", "INSERT", "UPDATE", "DELETE", "MERGE")
_MAKES_TABLE = re.compile(r"CREATE (OR REPLACE )?(TEMP |TEMPORARY )?(TABLE|VIEW) ")
_BEYOND_SQLGLOT = re.compile(r"\bINTO (OUTFILE|DUMPFILE|@)|^WITH \S+ AS PROCEDURE|^CREATE .*TABLE FUNCTION")
_SQLITES_REFUSALS = re.compile(
    r'near "(?P<near>.*)": syntax error|unrecognized token: "(?P<token>.*)"|incomplete input', re.DOTALL
)


@dataclass(frozen=True)
class SqlRefusal:
    """Where a parser stopped."""

    offset: int
    # Such as "syntax error". It quotes nothing of the text.
    problem: str = "syntax error"


@dataclass(frozen=True)
class Grammar:
    """One parser for one dialect."""

    # Who refuses, as a message names it.
    name: str
    # Whether it is the database's own. Such a one stops at the first word that cannot follow what came before.
    is_exact: bool
    # It raises `GivenUp` for a text that it cannot judge.
    refusal: Callable[[str], SqlRefusal | None]


@functools.cache
def grammar_of(dialect: str) -> Grammar:
    if dialect == "sqlite":
        return Grammar("SQLite", True, _refusal_of_sqlite)
    with untraced():
        has_postgres = dialect == "postgres" and importlib.util.find_spec("pgparse")
    if has_postgres:
        return Grammar("Postgres", True, _refusal_of_postgres)
    return Grammar(f"sqlglot's {dialect} parser", False, functools.partial(_refusal_of_sqlglot, dialect))


def _refusal_of_postgres(text: str) -> SqlRefusal | None:
    # The cache would take native code for a library of the Dag file's.
    with untraced():
        import pgparse
    try:
        # `parse` overflows the C stack on a long chain of operators, where this stops at a depth of its own.
        pgparse.fingerprint(text.encode(errors="replace").decode())
    except pgparse.PGQueryError as error:
        if error.message.startswith("memory exhausted"):
            raise GivenUp(TOO_DEEP) from None
        problem = re.split(r' at or near | at end of input| "', error.message)[0]
        return SqlRefusal(max(error.position - 1, 0), problem)
    return None


def _refusal_of_sqlite(text: str) -> SqlRefusal | None:
    import sqlite3

    text = text.encode(errors="replace").decode().replace("\0", " ")
    with untraced(), contextlib.closing(sqlite3.connect(":memory:")) as database:
        # A statement is parsed, and then may do nothing.
        database.set_authorizer(lambda *request: sqlite3.SQLITE_DENY)
        start = 0
        for end in _ends_of_sqlite_statements(text):
            offset = _offset_refused_by(database, text[start:end])
            if offset is not None:
                return SqlRefusal(start + offset)
            start = end
    return None


def _ends_of_sqlite_statements(text: str) -> Iterator[int]:
    import sqlite3

    start = 0
    for semicolon in re.finditer(";", text):
        if sqlite3.complete_statement(text[start : semicolon.end()]):
            start = semicolon.end()
            yield start
    yield len(text)


def _offset_refused_by(database: sqlite3.Connection, statement: str) -> int | None:
    message = _message_of(database, statement)
    refusal = _SQLITES_REFUSALS.fullmatch(message)
    if not refusal:
        return None
    word = refusal["near"] or refusal["token"]
    if word:
        # SQLite names only the word. It is the first one after which the statement is already refused so.
        for match in re.finditer(re.escape(word), statement):
            if _message_of(database, statement[: match.end()]) == message:
                return match.start()
    return len(statement)


def _message_of(database: sqlite3.Connection, statement: str) -> str:
    import sqlite3

    try:
        database.execute(statement)
    except (sqlite3.Error, sqlite3.Warning) as error:
        if re.search("too large|stack overflow|[Rr]ecursion limit", str(error)):
            raise GivenUp(TOO_DEEP) from None
        return str(error)
    return ""


def _refusal_of_sqlglot(dialect_name: str, text: str) -> SqlRefusal | None:
    if len(text) > LONGEST_FOR_SQLGLOT:
        raise GivenUp(f"it has more than {LONGEST_FOR_SQLGLOT:,} characters")
    if text.startswith("\N{BYTE ORDER MARK}") and dialect_name not in _MAY_TAKE_BYTE_ORDER_MARK:
        return SqlRefusal(0)
    dialect = _dialect_named(dialect_name)
    from sqlglot.errors import TokenError

    tokenizer = dialect.tokenizer_class(dialect)
    try:
        tokens = tokenizer.tokenize(text)
    except TokenError:
        return SqlRefusal(_end_of_last(tokenizer.tokens, text), "a quote or a comment is not closed")
    refusal = _unpaired_bracket(tokens)
    if refusal or dialect_name in _ONLY_TOKENIZED:
        return refusal
    for statement in _statements(tokens):
        if _is_known_to_sqlglot(statement):
            refusal = refusal or _refusal_of_statement(dialect, statement, text)
    return refusal


@functools.cache
def _dialect_named(name: str) -> Dialect:
    with untraced():
        import sqlglot

        # It logs each statement that it does not know.
        logging.getLogger("sqlglot").disabled = True
        try:
            return sqlglot.Dialect.get_or_raise(name)
        except ValueError:
            raise GivenUp(f"the installed sqlglot has no dialect {name}") from None


def _end_of_last(tokens: list[Token], text: str) -> int:
    """Where the word after these tokens starts."""
    end = 0
    if tokens:
        end = tokens[-1].end + 1
    return len(text) - len(text[end:].lstrip())


def _unpaired_bracket(tokens: list[Token]) -> SqlRefusal | None:
    opened = []
    for token in tokens:
        if token.token_type.name == "L_PAREN":
            opened.append(token)
        elif token.token_type.name == "R_PAREN":
            if not opened:
                return SqlRefusal(token.start, "a bracket was not opened")
            opened.pop()
    if opened:
        return SqlRefusal(opened[-1].start, "a bracket is not closed")
    return None


def _statements(tokens: list[Token]) -> Iterator[list[Token]]:
    statement: list[Token] = []
    for token in tokens:
        if token.token_type.name != "SEMICOLON":
            statement.append(token)
        elif statement:
            yield statement
            statement = []
    if statement:
        yield statement


def _is_known_to_sqlglot(statement: list[Token]) -> bool:
    words = " ".join(token.text.upper() for token in statement if "STRING" not in token.token_type.name)
    if _BEYOND_SQLGLOT.search(words):
        return False
    if _MAKES_TABLE.match(words):
        # Each database has options of its own for a table, so only one that is made from a query is parsed.
        return re.match(r"[^()]*? AS (\( )?(SELECT|WITH) ", words) is not None
    # A word that is nearly one of these is misspelt.
    return bool(difflib.get_close_matches(statement[0].text.upper(), _QUERY_WORDS, cutoff=0.8))


def _refusal_of_statement(dialect: Dialect, statement: list[Token], text: str) -> SqlRefusal | None:
    from sqlglot.errors import ParseError

    try:
        dialect.parser().parse(statement, text)
    except ParseError as error:
        if str(error).startswith("Maximum recursion depth"):
            raise GivenUp(TOO_DEEP) from None
        for token in statement:
            if any((token.line, token.col) == (found["line"], found["col"]) for found in error.errors):
                return SqlRefusal(token.start)
        return SqlRefusal(statement[0].start)
    except RecursionError:
        raise GivenUp(TOO_DEEP) from None
    except Exception:
        raise GivenUp("sqlglot cannot read it") from None
    return None
