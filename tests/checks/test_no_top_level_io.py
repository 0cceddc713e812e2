import pytest
from analysis.import_kit import lines

from pytest_windtunnel.checks import no_top_level_io


@pytest.mark.parametrize(
    "code",
    [
        "import requests as r; r.post('u').json()",
        "from urllib.request import urlopen as fetch; fetch('u')",
        "import urllib.request; get = urllib.request.urlopen; get('u')",
        "from google.cloud import storage; storage.Client()",
        "import boto3; s3 = boto3.client('s3'); s3.list_buckets()",
        "from sqlalchemy import create_engine; create_engine('u').connect().execute('q')",
        "import psycopg; psycopg.connect('u').cursor().execute('q')",
        "import pyodbc; pyodbc.connect('u')",
        "import paramiko; ssh = paramiko.SSHClient(); ssh.load_system_host_keys(); ssh.connect('h')",
        "import aiohttp; aiohttp.ClientSession().get('u')",
        "import azure.storage.blob as b; b.BlobServiceClient('u').get_container_client('c').list_blobs()",
        "import azure.storage.blob as b; b.BlobClient.from_connection_string('u').download_blob().readall()",
        "session = requests.Session(); session.mount('a', 'b'); session.get('u')",
        "import socket; s = socket.socket(); s.connect(('h', 1))",
        "import smtplib; smtplib.SMTP('host')",
    ],
)
def test_io_is_resolved_through_imports_and_aliases_and_told_once(code):
    assert lines(no_top_level_io, code) == [1]


@pytest.mark.parametrize(
    "code",
    [
        "import socket; socket.gethostname().split('.'); socket.setdefaulttimeout(1)",
        "requests.Session(); requests.auth.HTTPBasicAuth('a', 'b'); requests.exceptions.Timeout()",
        "import urllib3; urllib3.disable_warnings(); urllib3.util.Retry(3)",
        "from botocore.config import Config; Config()",
        "from google.cloud import bigquery; bigquery.SchemaField('a', 'STRING').to_api_repr()",
        "import sqlalchemy; sqlalchemy.text('select 1')",
        "import sqlalchemy as sa; engine = sa.create_engine('u'); engine.execution_options(a=1).dispose()",
        "import psycopg, paramiko, aiohttp; psycopg.sql.SQL('q'); paramiko.SSHClient(); aiohttp.ClientTimeout(1)",
        "import azure.identity as i, azure.storage.blob as b; b.BlobServiceClient('u', i.DefaultAzureCredential())",
        "import azure.storage.blob as b; b.BlobServiceClient.from_connection_string('u').get_blob_client('c')",
        "import requests_mock; requests_mock.Mocker()",
        "requests = {}; requests.get('key')",
        "from mine import redis; redis.get('key')",
    ],
)
def test_a_call_that_does_no_io_is_not_a_finding(code):
    assert lines(no_top_level_io, code) == []


def test_the_configured_modules_replace_the_built_in_ones():
    assert lines(
        no_top_level_io, "requests.get('u')\nimport our.api\nour.api.Client()", io_modules=("our.api",)
    ) == [3]
