"""Gets what an http(s) URL names, with urllib3. A password or a query reaches no error and no log."""

from __future__ import annotations

import hashlib
import io
import logging
import re
import threading
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import responses
from typing import Any, NamedTuple
from urllib.parse import quote, unquote_to_bytes, urljoin
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3 import BaseHTTPResponse, exceptions
from urllib3.util import Url

from ..errors import ModelError, printable, without_secrets
from . import limits

TIMEOUT = 30  # seconds that a server may stay silent
RETRY = urllib3.Retry(
    total=None,
    connect=False,
    read=False,
    other=0,
    redirect=10,
    status=3,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
    backoff_factor=0.5,
    retry_after_max=30,
)
_ABSENT = (400, 401, 403, 404, 410)  # the statuses after which external data is looked for at its next address
_CHUNK = 1 << 20
_own = threading.local()


class Unreachable(ModelError):
    """The server gave no answer at all."""


class Version(NamedTuple):
    """How a server tells one content of a file from another. Each part is empty if it gave none that can be trusted."""

    place: str  # a digest of the address after redirects, without its query, which may be a new signature each time
    tag: str  # the ETag
    stamp: str  # a digest of the whole address, the size and the time of last change


class _Refused(Exception):
    """The server's answer is not the file. Its own words are left out, as they may repeat the request."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP Error {status}: {responses.get(status, 'Unknown')}")
        self.status = status


class Client:
    """The requests for one model: its own file first, and then its external data."""

    def __init__(self, url: str) -> None:
        self._url, self._logins = url, dict[tuple[str | None, ...], bytes]()
        self._model = self._address = Url()  # where the redirects have led, for the model and for the latest request
        self._known: Version | None = None
        self._answered = False

    def get(self, location: str, known: Version | None) -> tuple[bytes | None, Version | None]:
        """The data at a relative path, or with none the model. There is no content if it is still the `known` one."""
        _own.downloading, self._known, self._answered, url = True, known, False, self._url
        try:
            *others, last = self._addresses(location) if location else [url]
            for url in others:
                try:
                    return self._download(url, location)
                except _Refused as refusal:
                    if refusal.status not in _ABSENT:
                        raise
            return self._download(url := last, location)
        except (_Refused, exceptions.HTTPError, OSError, ValueError, MemoryError) as error:
            cause = error.reason if isinstance(error, exceptions.MaxRetryError) else error
            kind = Unreachable if _is_silence(cause) and not self._answered else ModelError
            reason = f"it was cut short: {error.args[-1]!r}" if isinstance(error, exceptions.ProtocolError) else cause
            reason = without_secrets(str(reason)).partition("?")[0]
        finally:
            _own.downloading = False
        # Raised out here, so that it has no chained error: theirs may quote the URL.
        raise kind(printable(f"cannot download {without_secrets(url)}: {reason}"))

    def _addresses(self, location: str) -> list[str]:
        """Beside the model's address after redirects. That may be a store of blobs, so then beside the one given.
        A signature may be for the model alone, so each is tried with its query and without."""
        given, final, addresses = _parse(self._url)._replace(auth=None), self._model, []
        if (final.scheme, final.netloc) == (given.scheme, given.netloc):
            final = final._replace(query=final.query or given.query)
        for model in final, given:
            beside = urljoin(model.url, quote(location))
            addresses += [f"{beside}?{model.query}", beside] if model.query else [beside]
        return list(dict.fromkeys(addresses))

    def _download(self, url: str, location: str) -> tuple[bytes | None, Version | None]:
        """urllib3 does not retry a streamed body, so a dropped connection is retried here."""
        cuts = RETRY.new(read=RETRY.status)
        while True:
            try:
                with self.request(url, retries=RETRY, timeout=TIMEOUT, preload_content=False) as response:
                    self._answered = True
                    if not location:
                        self._model = self._address
                    return self._read(response, is_data=bool(location))
            except exceptions.ProtocolError as error:
                if not cuts.read:
                    raise
                (cuts := cuts.increment("GET", error=error)).sleep()

    def request(self, url: str, **options: Any) -> BaseHTTPResponse:
        """The first request, or one after a redirect. Each host has its own login, and may have its own proxy."""
        address = _parse(url)
        if address.auth:
            self._logins[address.scheme, address.netloc] = unquote_to_bytes(address.auth)
        # A login goes along from http to https, and never back.
        login = self._logins.get((address.scheme, address.netloc)) or self._logins.get(("http", address.netloc))
        self._address = address = address._replace(auth=None, fragment=None)
        options["headers"] = urllib3.make_headers(user_agent="onnxops", basic_auth=_basic(login))
        if tag := self._known_tag():
            options["headers"]["If-None-Match"] = tag
        with _connections(address) as pool:
            send = pool.urlopen
            # urllib3 follows a redirect by calling this method again.
            pool.urlopen = lambda method, url, **options: self.request(url, **options)  # type: ignore[assignment, method-assign, misc]
            return send("GET", address.url, **options)

    def _known_tag(self) -> str:
        """The stored ETag, if it came from the address that is being requested."""
        return self._known.tag if self._known and self._known.place == _place(self._address) else ""

    def _read(self, response: BaseHTTPResponse, is_data: bool) -> tuple[bytes | None, Version | None]:
        if response.status == 304 and self._known_tag():
            return None, self._known
        if response.status // 100 != 2:
            raise _Refused(response.status)
        version = _version(self._address, response)
        if version and version.stamp and version == self._known:
            return None, version
        content = io.BytesIO()
        for chunk in response.stream(_CHUNK):
            limits.check_allocation(content.tell() + len(chunk) + (response.length_remaining or 0))
            content.write(chunk)
        if is_data and _is_page(response, body := content.getvalue()):
            raise ValueError(f"the server sent a web page of {len(body):,} bytes in place of the data")
        return content.getvalue(), version


def _is_silence(error: object) -> bool:
    """Whether the server was unreachable. A bad certificate, or a proxy's refusal, counts as an answer."""
    if isinstance(error, exceptions.ProxyError):
        return _is_silence(error.original_error)
    return isinstance(error, exceptions.TimeoutError | exceptions.ProtocolError)  # failing to connect is a timeout


def _is_page(response: BaseHTTPResponse, body: bytes) -> bool:
    """Some servers give every file the same type, so the content must be text too."""
    is_text = re.fullmatch(rb"[^\0-\x08\x0e-\x1f]*[<{][^\0-\x08\x0e-\x1f]*", body[:1024])
    return bool(is_text and re.search("(?i)html|xml|json", response.headers.get("Content-Type", "")))


def _version(address: Url, response: BaseHTTPResponse) -> Version | None:
    """If-Modified-Since would miss a return to an older file, so times are compared here. They count in seconds, so
    one that is about the present could be the next version's too."""
    headers, stamp = response.headers, ""
    if not (tag := headers.get("ETag", "")):
        with suppress(KeyError, TypeError, ValueError):
            changed, now = (parsedate_to_datetime(headers[name]) for name in ("Last-Modified", "Date"))
            if (now - changed).total_seconds() > 2:
                stamp = _digest(f"{address.url} {headers['Content-Length']} {changed}")
    return Version(_place(address), tag, stamp) if tag or stamp else None


def _place(address: Url) -> str:
    return _digest(address._replace(query=None).url)


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _parse(url: str, what: str = "it") -> Url:
    with suppress(exceptions.LocationParseError):
        if (address := urllib3.util.parse_url(url)).host and address.scheme in ("http", "https"):
            return address
    raise ValueError(f"{what} is not a valid http(s) URL; a password needs its punctuation percent-encoded")


def _connections(address: Url) -> urllib3.PoolManager:
    """Through the proxy that the environment gives for this address, which is read as Python's urllib reads it."""
    named = getproxies().get(address.scheme or "")
    if not named or proxy_bypass(address.netloc or ""):
        return urllib3.PoolManager()
    proxy = _parse(named if "://" in named else f"http://{named}", "the proxy's address")
    headers = urllib3.make_headers(proxy_basic_auth=_basic(unquote_to_bytes(proxy.auth or "")))
    return urllib3.ProxyManager(proxy._replace(auth=None).url, proxy_headers=headers)


def _basic(login: bytes | None) -> str | None:
    """As urllib3 takes it: a character for each byte, and a colon even if there is no password."""
    return (login if b":" in login else login + b":").decode("latin-1") if login else None


# urllib3 logs each request's query. Its lines about the host program's own requests are left as they are.
for _name in "connection", "connectionpool", "poolmanager", "response", "util.retry":
    logging.getLogger(f"urllib3.{_name}").addFilter(lambda record: not getattr(_own, "downloading", False))
