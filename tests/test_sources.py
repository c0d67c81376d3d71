"""Paths, bytes, files, URLs on a loopback server, and a mock of the Hugging Face Hub."""

import io
import logging
import select
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import traceback
from base64 import b64encode
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from support import assert_same, make_model, node
from test_bad_files import W, put, write_external
from test_parse import X, parsed

import onnxops
from onnxops import cli
from onnxops.system import download
from onnxops.system.source import resolve

MODEL = make_model([node("Add", "x w")], X, weights={"w": W})
DATA = MODEL.SerializeToString()


def assert_runs(given, **options):
    assert_same(onnxops.load(given, jit=False, **options).arrays(X)["y"], X["x"] + W)


def test_local_sources(tmp_path):
    path = put(tmp_path / "m.onnx", DATA)
    for given in (MODEL, DATA, bytearray(DATA), memoryview(DATA), io.BytesIO(DATA), path, str(path)):
        assert_runs(given)
    assert MODEL.SerializeToString() == DATA


def test_an_open_file_finds_its_external_data(tmp_path):
    put(tmp_path / "data")
    with write_external(tmp_path / "m.onnx", "data").open("rb") as file:
        assert_runs(file)


@pytest.mark.parametrize(
    "given", [None, 3, MODEL.graph, io.StringIO("text"), "hf://org/repo", "hf://datasets/org/repo"], ids=type
)
def test_what_is_no_source(given):
    with pytest.raises(onnxops.InputError):
        onnxops.load(given)


def test_resolving_imports_nothing_heavy():
    code = (
        "import sys, onnxops.system.source; print({'onnx', 'google.protobuf', 'urllib3', 'logging'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


class Handler(BaseHTTPRequestHandler):
    """Serves `files`: bytes, a status, a URL to redirect to, a fault's name, or a list of those to give in turn."""

    def do_GET(self):
        self.server.requests.append(self.path)
        self.server.headers.append(self.headers)
        answer = self.server.files.get(self.path, 404)
        answer = answer.pop(0) if isinstance(answer, list) else answer
        if answer == "silent":
            self.server.done.wait()
        elif answer == "echo":
            self.wfile.write(self.raw_requestline)
        elif isinstance(answer, int):
            self.send_error(answer, self.path)
        elif isinstance(answer, bytes) or answer == "short":
            self.send_response(200)
            self.send_header("Content-Length", str(len(DATA if answer == "short" else answer)))
            self.end_headers()
            self.wfile.write(DATA[:20] if answer == "short" else answer)
        elif answer != "hang up":
            self.send_response(302)
            self.send_header("Location", answer)
            self.end_headers()

    def do_CONNECT(self):
        self.server.requests.append(self.path)
        self.server.headers.append(self.headers)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.send_response(200)
            self.end_headers()
            other = {far: self.connection, self.connection: far}
            while data := (near := select.select(other, [], [])[0][0]).recv(1 << 16):
                other[near].sendall(data)

    def log_message(self, *args):
        pass


@pytest.fixture
def serve(monkeypatch):
    def start(tls=None):
        httpd = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        httpd.host = f"127.0.0.1:{httpd.server_port}"
        httpd.url, httpd.files = f"http{'s' * bool(tls)}://{httpd.host}", {"/m.onnx": DATA}
        httpd.requests, httpd.headers, httpd.done = [], [], threading.Event()
        if tls:
            httpd.socket = tls.wrap_socket(httpd.socket, server_side=True)
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(httpd.shutdown)
        stack.callback(httpd.done.set)
        return httpd

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY", download.RETRY.new(backoff_factor=0))
    with ExitStack() as stack:
        yield start


@pytest.fixture
def server(serve):
    return serve()


def basic(login):
    return "Basic " + b64encode(login.encode()).decode()


def logins(server, header="Authorization"):
    return [headers[header] for headers in server.headers]


def test_a_url_is_downloaded_once(server, tmp_path):
    for _ in range(2):
        assert_runs(f"{server.url}/m.onnx", cache=tmp_path)
    assert len(server.requests) == 1
    assert_runs(f"{server.url}/m.onnx", cache=False)
    assert len(server.requests) == 2


def test_a_damaged_or_unwritable_cache_costs_only_time(server, tmp_path, caplog):
    url = f"{server.url}/m.onnx"
    resolve(url, tmp_path).path.write_bytes(DATA.replace(W.tobytes(), bytes(W.nbytes)))
    assert resolve(url, tmp_path).read() == DATA
    assert not caplog.records
    assert resolve(url, put(tmp_path / "a file")).read() == DATA
    assert [(record.name, record.levelname) for record in caplog.records] == [("onnxops", "WARNING")]


def test_a_bad_download_is_not_kept(server, tmp_path):
    server.files["/m.onnx"] = b"<html>Sign in</html>"
    with pytest.raises(onnxops.ModelError, match="HTML"):
        parsed(resolve(f"{server.url}/m.onnx", tmp_path))
    server.files["/m.onnx"] = DATA
    assert resolve(f"{server.url}/m.onnx", tmp_path).read() == DATA


@pytest.mark.parametrize(
    ("answer", "cause", "tries"),
    [
        (404, "404", 1),
        (401, "401", 1),
        (503, "503", 4),
        ("short", "cut short", 4),
        ("hang up", "cut short", 4),
        ("echo", "GET /m.onnx", 4),
        ("silent", "timed out", 1),
        ("/m.onnx?key=hunter2", "redirects", 11),
        ("file:///m.onnx?key=hunter2", "not a valid", 1),
    ],
)
def test_a_failed_download_says_why_and_shows_no_secret(answer, cause, tries, server, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(download, "TIMEOUT", 0.1 if answer == "silent" else 30)
    caplog.set_level(logging.DEBUG)
    server.files["/m.onnx?key=hunter2"], url = answer, f"http://user:hunter2@{server.host}/m.onnx?key=hunter2"
    with pytest.raises(onnxops.ModelError, match=f"{server.url}/m.onnx: .*{cause}") as raised:
        resolve(url, tmp_path)
    assert len(server.requests) == tries and not list(tmp_path.iterdir()) and not raised.value.__context__
    assert "hunter2" not in "".join(traceback.format_exception(raised.value)) + caplog.text


@pytest.mark.parametrize(
    "url",
    [
        "http://user:hunter2/hunter2@{}/m.onnx",
        "http://user:hunter2?hunter2@{}/m.onnx",
        "http://user:hunter2#hunter2@{}/m.onnx",
        "http://user:hunter2@hunter2@{}x/m.onnx?hunter2",
        "ftp://user:hunter2@{}/m.onnx?hunter2",
        "hf://user:hunter2@{}/m.onnx?hunter2",
    ],
)
def test_a_bad_address_shows_no_secret(url, server):
    for load in onnxops.load, onnxops.load_compiled:
        with pytest.raises(onnxops.OnnxError, match="m.onnx") as raised:
            load(url.format(server.host))
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))
    assert not server.requests


@pytest.mark.parametrize("command", ["profile", "bench"])
def test_a_report_shows_no_secret(command, server, capsys):
    server.files["/m.onnx?key=hunter2"] = DATA
    url = f"http://user:hunter2@{server.host}/m.onnx?key=hunter2"
    assert cli.main([command, url, "--iterations", "1", "--json"]) == 0
    shown = "".join(capsys.readouterr())
    assert "m.onnx" in shown and "hunter2" not in shown


def test_a_busy_server_and_a_cut_are_tried_again(server):
    server.files["/m.onnx"] = [503, "short", "hang up", DATA]
    assert_runs(f"{server.url}/m.onnx", cache=False)


@pytest.mark.parametrize(
    ("written", "meant"), [("user:hunter2", "user:hunter2"), ("token", "token:"), ("a%40b:%2F@é", "a@b:/@é")]
)
def test_a_login_goes_to_its_own_host_alone(written, meant, serve):
    server, other = serve(), serve()
    server.files |= {"/a": "/b", "/b": f"{server.url}/c", "/c": f"{other.url}/d"}
    other.files["/d"] = "m.onnx"
    assert_runs(f"http://{written}@{server.host}/a", cache=False)
    assert (logins(server), logins(other)) == ([basic(meant)] * 3, [None] * 2)


@pytest.mark.parametrize("signed", [True, False])
def test_external_data_gets_the_login_and_the_query(signed, server, tmp_path):
    server.files |= {
        "/m.onnx?sig=a%2Fb&n=1": write_external(tmp_path / "m.onnx", "data").read_bytes(),
        "/data?sig=a%2Fb&n=1": W.tobytes() if signed else 403,
        "/data": 403 if signed else W.tobytes(),
    }
    for _ in range(2):
        assert_runs(f"http://user:hunter2@{server.host}/m.onnx?sig=a%2Fb&n=1", cache=tmp_path)
    assert logins(server) == [basic("user:hunter2")] * (2 if signed else 3)


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_a_proxy_from_the_environment_serves_the_hosts_that_it_is_for(scheme, serve, monkeypatch):
    proxy, behind, direct = serve(), serve(), serve()
    monkeypatch.setenv("http_proxy", f"{scheme}me:pass%21@{proxy.host}")
    monkeypatch.setenv("no_proxy", direct.host)
    proxy.files[f"{behind.url}/a"] = f"{direct.url}/m.onnx"
    assert_runs(f"http://user:hunter2@{behind.host}/a", cache=False)
    assert (proxy.requests, behind.requests, direct.requests) == ([f"{behind.url}/a"], [], ["/m.onnx"])
    assert logins(proxy) + logins(direct) == [basic("user:hunter2"), None]
    assert logins(proxy, "Proxy-Authorization") + logins(direct, "Proxy-Authorization") == [basic("me:pass!"), None]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to make a certificate")
def test_https_is_verified_and_tunnelled(serve, tmp_path, monkeypatch):
    pem, tls = tmp_path / "own.pem", ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    subprocess.run(
        [
            "openssl",
            "req",
            "-x509",
            "-newkey",
            "rsa:2048",
            "-nodes",
            "-keyout",
            pem,
            "-out",
            pem,
            "-subj",
            "/CN=test",
            "-addext",
            "subjectAltName=IP:127.0.0.1",
        ],
        check=True,
        capture_output=True,
    )
    tls.load_cert_chain(pem)
    server, proxy = serve(tls), serve()
    with pytest.raises(onnxops.ModelError, match="certificate"):
        resolve(f"{server.url}/m.onnx")
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    monkeypatch.setenv("no_proxy", "")
    for scheme in "http", "https":
        monkeypatch.setenv("https_proxy", f"{scheme}://me:pass@{proxy.host}")
        assert resolve(f"https://user:hunter2@{server.host}/m.onnx").read() == DATA
    assert proxy.requests == [server.host] * 2 and logins(proxy, "Proxy-Authorization") == [basic("me:pass")] * 2
    assert logins(proxy) + logins(server, "Proxy-Authorization") == [None] * 4


def test_external_data_beside_a_url(server, tmp_path):
    server.files["/a/m.onnx"] = write_external(tmp_path / "m.onnx", "sub/my data").read_bytes()
    server.files["/a/sub/my%20data"] = W.tobytes()
    assert_runs(f"{server.url}/a/m.onnx", cache=tmp_path)
    server.files["/b/m.onnx"] = write_external(tmp_path / "m.onnx", "../a/sub/my data").read_bytes()
    with pytest.raises(onnxops.ModelError, match="outside the model's folder"):
        onnxops.load(f"{server.url}/b/m.onnx", cache=tmp_path)
    assert server.requests == ["/a/m.onnx", "/a/sub/my%20data", "/b/m.onnx"]


@pytest.mark.parametrize(
    ("repo", "kind", "revision"),
    [
        ("org/repo", None, None),
        ("org/repo@refs/pr/3", None, "refs/pr/3"),
        ("models/org/repo@v1", "model", "v1"),
        ("datasets/org/repo", "dataset", None),
        ("spaces/org/repo@a%2Fb", "space", "a/b"),
    ],
)
def test_the_hub_brings_external_data_from_the_same_commit(repo, kind, revision, tmp_path, monkeypatch):
    snapshot, calls = tmp_path / "snapshots" / "commit", []
    refusal = LookupError("404 for https://cdn.example/blob?Signature=hunter2")

    def hf_hub_download(repo_id, filename, revision, repo_type=None):
        calls.append((repo_type, repo_id, filename, revision))
        if filename == "absent.onnx":
            raise refusal
        return str(write_external(snapshot / filename, "data") if ".onnx" in filename else put(snapshot / filename))

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=hf_hub_download))
    assert_runs(f"hf://{repo}/onnx/m.onnx")
    assert calls == [(kind, "org/repo", "onnx/m.onnx", revision), (kind, "org/repo", "onnx/data", "commit")]
    with pytest.raises(onnxops.ModelError, match="absent.onnx from org/repo: 404") as raised:
        onnxops.load("hf://org/repo/absent.onnx")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_the_hub_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnxops.OnnxError, match="'hub' extra"):
        onnxops.load("hf://org/repo/m.onnx")
