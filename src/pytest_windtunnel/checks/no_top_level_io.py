"""No call into an I/O module runs while a file is imported."""

import re
from collections.abc import Iterator, Sequence

from pytest_windtunnel.analysis.at_import import ImportCall, own_calls
from pytest_windtunnel.parsing.parsed_file import ParsedFile
from pytest_windtunnel.parsing.records import Finding, Location

# The option airflow_top_level_io_modules takes their place.
_IO_MODULES = (
    "MySQLdb",
    "aiohttp",
    "azure",
    "boto3",
    "botocore",
    "ftplib",
    "google.cloud",
    "http.client",
    "httpx",
    "paramiko",
    "psycopg",
    "psycopg2",
    "pymongo",
    "pymssql",
    "pymysql",
    "pyodbc",
    "redis",
    "requests",
    "smtplib",
    "snowflake.connector",
    "socket",
    "sqlalchemy.create_engine",
    "sqlalchemy.engine.create_engine",
    "urllib.request",
    "urllib3",
)
# Calls that only build, convert or configure an object. `A().b` is the method b of an instance of A.
_NO_IO = re.compile(
    r"""
      socket\.(gethostname|hton[ls]|ntoh[ls]|inet_\w+|[gs]etdefaulttimeout|socket|socketpair)
    | socket\.(getserv\w+|getproto\w+|if_\w+)
    | requests\.(sessions\.)?[Ss]ession | requests\.(Request|PreparedRequest|Response)(\(\).*)?
    | requests\.(adapters|auth|compat|cookies|models|packages|structures|utils)\..*
    | httpx\.(?!(Async)?Client\(|_)[A-Z].* | httpx\.codes\..*
    | urllib3\.(disable_warnings|add_stderr_logger|make_headers|Retry|Timeout|\w*(Manager|Pool)|util\.(?!connection).*)
    | urllib\.request\.(Request(\(\).*)?|\w+Handler|\w+Mgr\w*|\w+_opener)
    | urllib\.request\.(pathname2url|url2pathname|getproxies|(un)?quote)
    | http\.client\.(HTTPS?Connection|responses.*)
    | boto3\.(session\.)?Session
    | boto3\.(set_stream_logger|setup_default_session|dynamodb\..*|s3\.transfer\.TransferConfig)
    | botocore\.((config|client)\.Config(\(\).*)?|session\.(get_session|Session))
    | psycopg2\.(sql|extensions|tz)\..* | psycopg2\.(Binary|extras\.(Json|register_(uuid|default_\w+)))
    | pymysql\.(install_as_MySQLdb|converters\..*)
    | pymongo\.((operations\.)?((Insert|Update|Replace|Delete)(One|Many)|IndexModel)|WriteConcern|uri_parser\..*)
    | redis\.(retry|backoff)\..*
    | google\.cloud\.(?!.*Client\b)(.*\.)?[A-Z].*
    | google\.cloud\..*Client(\(\))?\.(\w+_path|bucket|dataset)(\(\)\.(blob|table))?
    | .*\.(exceptions|errors)\..* | .*(Error|Exception|Warning)
    | .*\(\)\.(close|mount|settimeout|setsockopt|setblocking|set_debuglevel|(headers|params|cookies|proxies)\..*)
    """,
    re.VERBOSE,
)
# Of these libraries, most calls build something, and only the following reach out.
_MOSTLY_IDLE = re.compile(
    r"(aiohttp|azure|paramiko|psycopg|pymssql|pyodbc)\..*|sqlalchemy\.(engine\.)?create_engine.*"
)
_REACHES_OUT = re.compile(
    r"""
      aiohttp\.(client\.)?(request|ClientSession\(\)\.(request|get|post|put|patch|delete|head|options|ws_connect))
    | azure\..*Credential\(\)\.get_token
    | azure\..*Client(\.from_\w+)?\(\)(\.get_\w+_client\(\))*(\.\w+)?\.(?!get_\w+_client$|close$)\w+
    | paramiko\.(\w+\.)?(Transport|SSHClient\(\)\.connect)
    | (psycopg|pymssql|pyodbc)\.((Async)?Connection\.)?connect
    | sqlalchemy\..*create_engine\(\)\.(connect|begin|execute|scalar|raw_connection|table_names|has_table)
    """,
    re.VERBOSE,
)
# Without a host, these do not connect.
_IDLE_WHEN_BARE = re.compile(r"smtplib\.(SMTP|SMTP_SSL|LMTP)|ftplib\.FTP(_TLS)?")
# These do no I/O themselves, but give an object whose methods do.
_CONNECTOR = re.compile(r".*([Ss]ession|socket|Manager|Pool|Connection|Client|_opener|SMTP\w*|FTP\w*)")


def check_file(file: ParsedFile) -> Iterator[Finding]:
    configured = file.settings.io_modules
    reported: set[str] = set()
    for call in own_calls(file):
        name = call.name
        if not name or not _is_within(name, configured or _IO_MODULES):
            continue
        # `requests.get(url).json()` is one fault, not two.
        if not reported.isdisjoint(_earlier_calls(name)):
            continue
        if name in configured or _does_io(call):
            reported.add(name)
            yield _finding(call)


def _is_within(name: str, modules: Sequence[str]) -> bool:
    """Whether the dotted name is one of these, a member of one, or a member of what one returns."""
    return any(name == module or name.startswith((f"{module}.", f"{module}(")) for module in modules)


def _earlier_calls(name: str) -> list[str]:
    """The callees that come before the last in a chain: `a.B` and `a.B().c` for `a.B().c().d`."""
    return [name[: parentheses.start()] for parentheses in re.finditer(r"\(\)", name)]


def _does_io(call: ImportCall) -> bool:
    name = call.name
    if _MOSTLY_IDLE.fullmatch(name):
        return bool(_REACHES_OUT.fullmatch(name))
    if _NO_IO.fullmatch(name):
        return False
    if _IDLE_WHEN_BARE.fullmatch(name) and not call.arguments:
        return False
    earlier = _earlier_calls(name)
    if earlier:
        return bool(_CONNECTOR.fullmatch(earlier[0]))
    return True


def _finding(call: ImportCall) -> Finding:
    quote = call.text
    if not quote.startswith(f"{call.name}("):
        quote += f", which is {call.name},"
    subject = [call.name]
    if call.literal is not None:
        subject.append(str(call.literal))
    return Finding(
        Location(call.place.path, call.place.line),
        f"{quote} does I/O on every parse",
        "Move the call into a task, or read its result from a file that is deployed with the Dags.",
        subject=tuple(subject),
    )
