"""`api_client`: requests to the test's own REST API, as its administrator."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from pytest_windtunnel.compat.version import AIRFLOW

_TIMEOUT_SECONDS = 120
if AIRFLOW >= (3, 0):
    _API_ROOT = "/api/v2"
    _AUTH_SCHEME = "Bearer"
else:
    _API_ROOT = "/api/v1"
    _AUTH_SCHEME = "Basic"


@dataclass(frozen=True)
class ApiReply:
    status: int
    # Decoded if it is JSON, None if it is empty, and else text.
    body: Any


class ApiClient:
    """A path that starts with `/` is taken as it is. Any other lies below the installed version's API."""

    def __init__(self, base_url: str, token: str) -> None:
        self.base_url = base_url
        # A JWT on Airflow 3, and the credentials of basic authentication on Airflow 2.
        self.token = token

    def get(self, path: str, *, params: Mapping[str, object] | None = None) -> ApiReply:
        return self.request("GET", path, params=params)

    def post(
        self, path: str, *, json_body: object = None, params: Mapping[str, object] | None = None
    ) -> ApiReply:
        return self.request("POST", path, params=params, json_body=json_body)

    def patch(
        self, path: str, *, json_body: object = None, params: Mapping[str, object] | None = None
    ) -> ApiReply:
        return self.request("PATCH", path, params=params, json_body=json_body)

    def delete(self, path: str, *, params: Mapping[str, object] | None = None) -> ApiReply:
        return self.request("DELETE", path, params=params)

    def request(
        self, method: str, path: str, *, params: Mapping[str, object] | None = None, json_body: object = None
    ) -> ApiReply:
        """Send one request. A status that stands for an error is returned like any other."""
        __tracebackhide__ = True
        headers = {"Accept": "application/json"}
        if self.token:
            headers["Authorization"] = f"{_AUTH_SCHEME} {self.token}"
        body = None
        if json_body is not None:
            body = json.dumps(json_body)
            headers["Content-Type"] = "application/json"
        # Unlike urllib, this goes through no proxy and follows no redirect, so the token stays on this machine.
        with closing(HTTPConnection(urlsplit(self.base_url).netloc, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.request(method.upper(), _target(path, params), body, headers)
            response = connection.getresponse()
            content = response.read().decode(errors="replace")
        if not content:
            return ApiReply(response.status, None)
        if "json" in response.headers.get_content_subtype():
            return ApiReply(response.status, json.loads(content))
        return ApiReply(response.status, content)


def _target(path: str, params: Mapping[str, object] | None) -> str:
    __tracebackhide__ = True
    if "://" in path.partition("?")[0]:
        raise ValueError(f"Give a path such as '/api/v2/dags', not the URL {path!r}.")
    if not path.startswith("/"):
        path = f"{_API_ROOT}/{path}"
    target = quote(path, safe="/%?&=:+~,@")
    if not params:
        return target
    separator = "?"
    if "?" in target:
        separator = "&"
    return target + separator + urlencode(params, doseq=True)
