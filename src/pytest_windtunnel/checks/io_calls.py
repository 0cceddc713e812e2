"""No call into an I/O module runs while a file is imported."""

import re
from collections.abc import Iterator

from pytest_windtunnel.checks.finding import Finding
from pytest_windtunnel.corpus.records import DagCorpus
from pytest_windtunnel.corpus.source.vocabulary import IO_MODULES
from pytest_windtunnel.settings import Settings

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
# Without a host, these do not connect.
_IDLE_WHEN_BARE = re.compile(r"smtplib\.(SMTP|SMTP_SSL|LMTP)|ftplib\.FTP(_TLS)?")
# These do no I/O themselves, but give an object whose methods do.
_CONNECTOR = re.compile(r".*([Ss]ession|socket|Manager|Pool|Connection|Client|_opener|SMTP\w*|FTP\w*)")


def find(corpus: DagCorpus, settings: Settings) -> Iterator[Finding]:
    prefixes = tuple(f"{module}." for module in settings.io_modules or IO_MODULES)
    reported: set[tuple[str, str]] = set()
    for call in corpus.observations("source"):
        if call.kind != "call" or not f"{(name := call.data['name'])}.".startswith(prefixes):
            continue
        # `requests.get(url).json()` is one fault, not two.
        makers = [name[: end.start()] for end in re.finditer(r"\(\)", name)]
        if any((call.location.path, maker) in reported for maker in makers):
            continue
        if name in settings.io_modules or _does_io(name, makers, call.data["arguments"]):
            reported.add((call.location.path, name))
            text = call.quotes[0]
            resolved = "" if text.startswith(f"{name}(") else f", which is {name},"
            yield Finding(
                call.location,
                f"{text}{resolved} does I/O on every parse",
                "Move the call into a task, or read its result from a file that is deployed with the Dags.",
            )


def _does_io(name: str, makers: list[str], arguments: int) -> bool:
    if _NO_IO.fullmatch(name) or (_IDLE_WHEN_BARE.fullmatch(name) and not arguments):
        return False
    return not makers or bool(_CONNECTOR.fullmatch(makers[0]))
