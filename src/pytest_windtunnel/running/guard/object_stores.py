"""Clients of S3, GCS and Azure that connect from C++ or Rust. Each is stopped at the call that names the store."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from pytest_windtunnel.compat.library_patches import LibraryWrappers, Wrapper

__tracebackhide__ = True

_S3 = "https://s3.amazonaws.com"
_GCS = "https://storage.googleapis.com"
_AZURE = "https://blob.core.windows.net"
# By the scheme of a file's URI.
_SERVICES = {"s3": _S3, "s3a": _S3, "gs": _GCS, "gcs": _GCS, "az": _AZURE, "abfs": _AZURE, "abfss": _AZURE}
# The names under which the libraries take the address of another server, such as MinIO's.
_ENDPOINT_OPTIONS = (
    "aws_endpoint",
    "aws_endpoint_url",
    "azure_storage_endpoint",
    "base_url",
    "blob_storage_authority",
    "endpoint",
    "endpoint_override",
    "endpoint_url",
)
_OBSTORE_SERVICES = {"S3Store": _S3, "GCSStore": _GCS, "AzureStore": _AZURE}
_OBSTORE_CALLS = (
    "copy",
    "delete",
    "get",
    "get_range",
    "get_ranges",
    "head",
    "list",
    "list_with_delimiter",
    "open_reader",
    "open_writer",
    "put",
    "rename",
)
_POLARS_READERS = ("read_ndjson", "read_parquet", "scan_csv", "scan_ipc", "scan_ndjson", "scan_parquet")
_POLARS_FORMATS = ("csv", "ipc", "ndjson", "parquet")
# `write_deltalake` opens its table first.
_DELTALAKE_CALLS = (
    "DeltaTable.__init__",
    "DeltaTable.create",
    "DeltaTable.is_deltatable",
    "convert_to_deltalake",
)
_URI_KEYWORDS = ("file", "path", "source", "table_uri", "uri")


def store_wrappers(note_url: Callable[[str], None]) -> LibraryWrappers:
    """`note_url` is told where each call would connect, or "" if it stays on this machine."""
    stores = _StoreClients(note_url)
    obstore: dict[str, Wrapper] = {}
    for name in _OBSTORE_CALLS:
        obstore[name] = stores.on_obstore_call
        obstore[f"{name}_async"] = stores.on_obstore_call
    polars: dict[str, Wrapper] = dict.fromkeys(_POLARS_READERS, stores.on_call_with_uri)
    for name in _POLARS_FORMATS:
        polars[f"DataFrame.write_{name}"] = stores.on_call_with_uri
        polars[f"LazyFrame.sink_{name}"] = stores.on_call_with_uri
    pyarrow: dict[str, Wrapper] = {
        "FileSystem.from_uri": stores.on_arrow_uri,
        "S3FileSystem.__init__": stores.on_arrow_file_system(_S3),
        "GcsFileSystem.__init__": stores.on_arrow_file_system(_GCS),
        "AzureFileSystem.__init__": stores.on_arrow_file_system(_AZURE),
    }
    deltalake: dict[str, Wrapper] = dict.fromkeys(_DELTALAKE_CALLS, stores.on_call_with_uri)
    return {"deltalake": deltalake, "obstore": obstore, "polars": polars, "pyarrow.fs": pyarrow}


class _StoreClients:
    """Each `on_` method wraps a library's function, or makes its wrapper."""

    def __init__(self, note_url: Callable[[str], None]) -> None:
        self._note_url = note_url

    def on_obstore_call(self, real: Callable[..., object], store: Any, *args: Any, **kwargs: Any) -> object:
        for kind in type(store).__mro__:
            if kind.__name__ == "HTTPStore":
                self._note_url(str(store.url))
            elif kind.__name__ in _OBSTORE_SERVICES:
                self._note_url(_server_of(_OBSTORE_SERVICES[kind.__name__], store.config))
        return real(store, *args, **kwargs)

    def on_call_with_uri(self, real: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        options = kwargs.get("storage_options") or {}
        for given in (*args, *map(kwargs.get, _URI_KEYWORDS)):
            files = [given]
            if isinstance(given, list):
                files = given
            for file in files:
                self._note_url(_server_of_file(file, options))
        return real(*args, **kwargs)

    def on_arrow_uri(self, real: Callable[..., object], uri: object, **kwargs: object) -> object:
        """pandas comes this way too, for a Parquet file in a bucket."""
        options = {}
        if isinstance(uri, str):
            options = dict(parse_qsl(uri.partition("?")[2]))
        self._note_url(_server_of_file(uri, options))
        return real(uri, **kwargs)

    def on_arrow_file_system(self, service: str) -> Wrapper:
        def wrapper(real: Callable[..., None], *args: object, **options: object) -> None:
            self._note_url(_server_of(service, options))
            real(*args, **options)

        return wrapper


def _server_of_file(file: object, options: Mapping[str, object]) -> str:
    """The URL of the server that has the file. It is empty for a local file, and for anything but a URI."""
    if not isinstance(file, str) or "://" not in file:
        return ""
    scheme = urlsplit(file).scheme
    if scheme in ("http", "https"):
        return file
    if scheme in _SERVICES:
        return _server_of(_SERVICES[scheme], options)
    return ""


def _server_of(service: str, options: Mapping[str, object]) -> str:
    """The URL of the server that a client with these options uses."""
    for name, value in options.items():
        if name.lower() in _ENDPOINT_OPTIONS and value:
            return str(value)
    if service == _S3:
        return os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT") or _S3
    if service == _AZURE and options.get("account_name"):
        return f"https://{options['account_name']}.blob.core.windows.net"
    return service
