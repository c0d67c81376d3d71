"""Gets what an http(s) URL names, with urllib3. A password or a query reaches no error and no log."""

from __future__ import annotations

import io
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import responses
from urllib.parse import quote, unquote_to_bytes, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.exceptions import HTTPError, LocationParseError, ProtocolError
from urllib3.util import Url

from ..errors import ModelError, printable, without_secrets
from . import limits

TIMEOUT = 30  # seconds that a server may stay silent
RETRY = urllib3.Retry(total=3, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504), retry_after_max=30)
_REDIRECTS = 10
_CHUNK = 1 << 20
_own = threading.local()


class _Status(Exception):
    """The server's answer is not the file. Its own words are left out, as they may repeat the request."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        super().__init__(f"HTTP Error {response.status}: {responses.get(response.status, 'Unknown')}")
        self.response = response


def download(url: str, beside: str = "") -> bytes:
    """The file at `url`, or the one at the relative path `beside`, under the same login and query."""
    _own.downloading = True
    try:
        if not beside:
            return _retried(url)
        model = _parse(url)
        url = urljoin(model.url, quote(beside))
        return _signed(url, model.query) if model.query else _retried(url)
    except (_Status, HTTPError, OSError, ValueError, MemoryError) as error:
        reason = without_secrets(str(error)).partition("?")[0]
    finally:
        _own.downloading = False
    # Raised out here, so that it has no chained error: theirs may quote the URL.
    raise ModelError(printable(f"cannot download {without_secrets(url)}: {reason}"))


def _signed(url: str, query: str) -> bytes:
    try:
        return _retried(f"{url}?{query}")
    except _Status as refusal:
        if refusal.response.status not in (400, 401, 403):
            raise
    return _retried(url)  # the signature may be for the model alone, and its data public


def _retried(url: str) -> bytes:
    """urllib3 would retry the request alone, and a cut comes while the body is read."""
    retry = RETRY
    while True:
        try:
            return _get(url)
        except _Status as refusal:
            if not retry.total or not retry.is_retry("GET", refusal.response.status):
                raise
            (retry := retry.increment("GET", response=refusal.response)).sleep(refusal.response)
        except ProtocolError as error:
            if not retry.total:
                raise OSError(f"it was cut short: {error.args[-1]!r}") from None
            (retry := retry.increment("GET", error=error)).sleep()


def _get(url: str) -> bytes:
    """Follows redirects here, as each host has its own login, and may have its own proxy."""
    logins: dict[tuple[str | None, ...], bytes] = {}
    for _ in range(_REDIRECTS + 1):
        address = _parse(url)
        if address.auth:
            logins[address.scheme, address.netloc] = unquote_to_bytes(address.auth)
        # A login goes along from http to https, and never back.
        login = logins.get((address.scheme, address.netloc)) or logins.get(("http", address.netloc))
        with _request(address, login) as response:
            if location := response.get_redirect_location():
                url = urljoin(address._replace(auth=None).url, location)
            elif response.status // 100 == 2:
                return _read(response)
            else:
                raise _Status(response)
    raise OSError(f"it redirects more than {_REDIRECTS} times")


def _parse(url: str, what: str = "it") -> Url:
    try:
        if (address := urllib3.util.parse_url(url)).host and address.scheme in ("http", "https"):
            return address
    except LocationParseError:
        pass
    raise ValueError(f"{what} is not a valid http(s) URL; a password needs its punctuation percent-encoded")


@contextmanager
def _request(address: Url, login: bytes | None) -> Iterator[urllib3.BaseHTTPResponse]:
    headers = urllib3.make_headers(user_agent="onnxops", basic_auth=_basic(login))
    with (
        _connections(address) as pool,
        pool.request(
            "GET",
            address._replace(auth=None, fragment=None).url,
            headers=headers,
            timeout=TIMEOUT,
            retries=False,
            redirect=False,
            preload_content=False,
        ) as response,
    ):
        yield response  # type: ignore[misc]


def _connections(address: Url) -> urllib3.PoolManager:
    """Through the proxy that the environment gives for this address, which is read as Python's urllib reads it."""
    named = getproxies().get(address.scheme or "")
    if not named or proxy_bypass(address.netloc or ""):
        return urllib3.PoolManager()
    proxy = _parse(named if "://" in named else f"http://{named}", "the proxy's address")
    if address.scheme == proxy.scheme == "https":  # in https_proxy, this names what is tunnelled
        proxy = proxy._replace(scheme="http", port=proxy.port or 443)
    headers = urllib3.make_headers(proxy_basic_auth=_basic(unquote_to_bytes(proxy.auth or "")))
    return urllib3.ProxyManager(proxy._replace(auth=None).url, proxy_headers=headers)


def _basic(login: bytes | None) -> str | None:
    """As urllib3 takes it: a character for each byte, and a colon even if there is no password."""
    return (login if b":" in login else login + b":").decode("latin-1") if login else None


def _read(response: urllib3.BaseHTTPResponse) -> bytes:
    content = io.BytesIO()
    for chunk in response.stream(_CHUNK):
        limits.check_allocation(content.tell() + len(chunk) + (response.length_remaining or 0))
        content.write(chunk)
    return content.getvalue()


# urllib3 logs each request's query. Its lines about the host program's own requests are left as they are.
for _name in "connection", "connectionpool", "poolmanager", "response", "util.retry":
    logging.getLogger(f"urllib3.{_name}").addFilter(lambda record: not getattr(_own, "downloading", False))
