"""Paths, bytes, files, URLs on a loopback server, and a mock of the Hugging Face Hub."""

import io
import logging
import pickle
import select
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import traceback
import zlib
from base64 import b64encode
from contextlib import ExitStack
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data
from support import assert_same, make_model, node
from support.protos import W, X, parsed, put, write_external

import onnxops
from onnxops.system import download
from onnxops.system.source import resolve
from onnxops.tools import cli

MODEL = make_model([node("Add", "x w")], X, weights={"w": W})
DATA = MODEL.SerializeToString()


def assert_runs(given, **options):
    assert_same(onnxops.load(given, jit=False, **options).arrays(X)["y"], X["x"] + W)


def test_local_sources(tmp_path):
    path = put(tmp_path / "m.onnx", DATA)
    for given in (MODEL, DATA, bytearray(DATA), memoryview(DATA), io.BytesIO(DATA), path, str(path)):
        assert_runs(given)
    assert MODEL.SerializeToString() == DATA


def test_a_folder_gives_its_one_model(tmp_path):
    with pytest.raises(onnxops.ModelError, match="0 .onnx files"):
        onnxops.load(tmp_path)
    put(tmp_path / "a.onnx", DATA)
    assert_runs(tmp_path)
    assert_same(onnxops.run_onnx(str(tmp_path), X)["y"].numpy(), X["x"] + W)
    put(tmp_path / "b.onnx", b"")
    with pytest.raises(onnxops.ModelError, match="2 .onnx files"):
        onnxops.load(tmp_path)
    put(tmp_path / "model.onnx", DATA)
    assert_runs(tmp_path)


def test_metadata_is_the_files_on_every_way_in(tmp_path):
    model, labels = onnx.load_from_string(DATA), {"names": "cat, dog"}
    onnx.helper.set_model_props(model, labels)
    path = put(tmp_path / "m.onnx", model.SerializeToString())
    cold, warm = (onnxops.load(path, cache=tmp_path / "cache") for _ in range(2))
    cold.save(tmp_path / "saved")
    for run in cold, warm, cold.clone(), pickle.loads(pickle.dumps(cold)), onnxops.load_compiled(tmp_path / "saved"):
        assert run.metadata == labels
    assert onnxops.load(MODEL).metadata == {}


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
    """Serves `files`: bytes, a status, a URL to redirect to, a fault's name, or a list of those to give in turn.

    `describe` gives further headers for the bytes.
    """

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
            headers = self.server.describe(answer)
            if self.headers["If-None-Match"] == headers.get("ETag", ""):
                return self.send_error(304)
            self.server.sent.append(self.path)
            self.send_response(200)
            for header in headers.items():
                self.send_header(*header)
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
        httpd.sent, httpd.describe = [], lambda content: {}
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


def tagged(content):
    return {"ETag": f'"{zlib.crc32(content)}"'}


def dated(content):
    """Long ago, and in no order."""
    return {"Last-Modified": formatdate(zlib.crc32(content) // 4, usegmt=True)}


def release(op, w, folder=""):
    """The files of a model that applies `op` to its input and to external data that is `w` throughout."""
    model = make_model([node(op, "x w")], X, weights={"w": W})
    set_external_data(model.graph.initializer[0], "data")
    model.graph.initializer[0].ClearField("raw_data")
    return {f"{folder}/m.onnx": model.SerializeToString(), f"{folder}/data": np.full_like(W, w).tobytes()}


def assert_gives(url, cache, op, w):
    got = onnxops.load(url, cache=cache).arrays(X)["y"]
    assert_same(got, {"Add": np.add, "Mul": np.multiply}[op](X["x"], np.full_like(W, w)))


def stop(server):
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    "describe",
    [tagged, dated, lambda content: {}, lambda content: {"Last-Modified": formatdate(usegmt=True)}],
    ids=["tag", "date", "neither", "just changed"],
)
def test_a_url_gives_the_model_that_it_has_now(describe, server, tmp_path):
    server.describe = describe
    for version in ("Add", 1), ("Add", 1), ("Add", 2), ("Mul", 2), ("Add", 1), ("Mul", 3), ("Mul", 2):
        server.files = release(*version)
        assert_gives(f"{server.url}/m.onnx", tmp_path, *version)


def test_what_has_not_changed_is_not_sent_or_parsed_again(server, tmp_path, monkeypatch):
    server.describe, server.files = tagged, release("Add", 1)
    assert_gives(f"{server.url}/m.onnx", tmp_path, "Add", 1)
    monkeypatch.delattr("onnxops.parse.model.parse")
    assert_gives(f"{server.url}/m.onnx", tmp_path, "Add", 1)
    assert server.sent == ["/m.onnx", "/data"] and server.requests[-2:] == server.sent


def test_a_url_never_mixes_two_versions(server, tmp_path):
    server.describe, server.files = tagged, release("Mul", 3)
    assert_gives(url := f"{server.url}/m.onnx", tmp_path, "Mul", 3)
    next(file for file in tmp_path.rglob("*.bin") if file.read_bytes() == server.files["/data"]).unlink()
    server.files = release("Add", 10)
    assert_gives(url, tmp_path, "Add", 10)
    for cache in tmp_path, False:  # the server changes between the model and its data
        old, new = release("Add", 10), release("Mul", 5)
        server.files = new | {"/m.onnx": [old["/m.onnx"], *[new["/m.onnx"]] * 3]}
        assert_gives(url, cache, "Mul", 5)


def test_the_stored_copy_serves_only_if_the_server_cannot_be_reached(server, tmp_path, caplog):
    server.files, url = release("Add", 1), f"http://user:hunter2@{server.host}/m.onnx"
    assert_gives(url, tmp_path, "Add", 1)
    server.files = release("Mul", 2)
    assert_gives(url, tmp_path, "Mul", 2)
    for answer in 403, 404, 500, ["short"] * 4, b"<html>Sign in</html>":
        server.files["/m.onnx"] = answer
        with pytest.raises(onnxops.ModelError):
            onnxops.load(url, cache=tmp_path)
    server.files = release("Add", 3) | {"/data": "hang up"}
    with pytest.raises(onnxops.ModelError, match="cut short"):
        onnxops.load(url, cache=tmp_path)
    assert not caplog.records
    stop(server)
    assert_gives(url, tmp_path, "Mul", 2)
    assert "stored copy" in caplog.text and "hunter2" not in caplog.text
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    next(file for file in tmp_path.rglob("*.bin") if file.read_bytes() == release("Mul", 2)["/data"]).unlink()
    with pytest.raises(onnxops.ModelError, match="cannot download"):
        onnxops.load(url, cache=tmp_path)


def test_external_data_lies_beside_the_address_after_redirects(server, tmp_path):
    server.describe = lambda content: {"ETag": '"the same in both folders"'}
    server.files = release("Add", 1, "/v1") | release("Mul", 2, "/v2") | release("Add", 9, "/latest")
    for folder, version in ("v1", ("Add", 1)), ("v2", ("Mul", 2)):
        server.files["/latest/m.onnx"] = f"../{folder}/m.onnx"
        assert_gives(f"{server.url}/latest/m.onnx", tmp_path, *version)


def test_data_is_found_when_each_file_redirects_to_a_blob_on_another_host(serve, tmp_path):
    server, store, files = serve(), serve(), release("Add", 1)
    server.files = {"/m.onnx?key=hunter2": f"{store.url}/1?sig=1", "/data?key=hunter2": f"{store.url}/2?sig=2"}
    store.files = {"/1?sig=1": files["/m.onnx"], "/2?sig=2": files["/data"]}
    assert_gives(f"http://user:hunter2@{server.host}/m.onnx?key=hunter2", tmp_path, "Add", 1)
    assert not any(logins(store)) and "hunter2" not in "".join(store.requests)


@pytest.mark.parametrize(
    ("page", "kind"),
    [
        (b"\n<!DOCTYPE html><html>Please sign in</html>", "application/octet-stream"),
        (b"version https://git-lfs.github.com/spec/v1", "text/plain"),
        (b"<p>Please sign in to go on</p>", "text/html; charset=utf-8"),
        (b'{"error": "please sign in"}', "application/json"),
    ],
)
def test_a_web_page_is_not_taken_for_weights(page, kind, server, tmp_path):
    server.describe = lambda content: {"Content-Type": kind}
    server.files = release("Add", 1) | {"/data": page.ljust(W.nbytes)}
    with pytest.raises(onnxops.ModelError, match="page|pointer"):
        onnxops.load(f"{server.url}/m.onnx", cache=tmp_path)
    server.files = release("Add", 1)
    assert_gives(f"{server.url}/m.onnx", tmp_path, "Add", 1)


def test_a_damaged_or_unwritable_cache_costs_only_time(server, tmp_path, caplog):
    url = f"{server.url}/m.onnx"
    server.describe = tagged
    assert_runs(url, cache=tmp_path)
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
    assert set(logins(server)) == {basic("user:hunter2")} and ("/data" in server.requests) != signed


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
    server = serve(tls)
    with pytest.raises(onnxops.ModelError, match="certificate"):
        resolve(f"{server.url}/m.onnx")
    monkeypatch.setenv("SSL_CERT_FILE", str(pem))
    monkeypatch.setenv("no_proxy", "")
    for scheme, proxy in ("http", serve()), ("https", serve(tls)):
        monkeypatch.setenv("https_proxy", f"{scheme}://me:pass@{proxy.host}")
        assert resolve(f"https://user:hunter2@{server.host}/m.onnx").read() == DATA
        assert proxy.requests == [server.host] and logins(proxy, "Proxy-Authorization") == [basic("me:pass")]
        assert logins(proxy) == [None]
    assert logins(server, "Proxy-Authorization") == [None] * 2


def test_external_data_beside_a_url(server, tmp_path):
    server.files["/a/m.onnx"] = write_external(tmp_path / "m.onnx", "sub/my data").read_bytes()
    server.files["/a/sub/my%20data"] = W.tobytes()
    assert_runs(f"{server.url}/a/m.onnx", cache=tmp_path)
    server.files["/b/m.onnx"] = write_external(tmp_path / "m.onnx", "../a/sub/my data").read_bytes()
    with pytest.raises(onnxops.ModelError, match="outside the model's folder"):
        onnxops.load(f"{server.url}/b/m.onnx", cache=tmp_path)
    assert server.requests == ["/a/m.onnx", "/a/sub/my%20data", "/a/m.onnx", "/b/m.onnx"]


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
    for inner in "onnx", "snapshots/v1":
        assert_runs(f"hf://{repo}/{inner}/m.onnx")
        assert calls == [(kind, "org/repo", f"{inner}/m.onnx", revision), (kind, "org/repo", f"{inner}/data", "commit")]
        calls.clear()
    with pytest.raises(onnxops.ModelError, match="absent.onnx from org/repo: 404") as raised:
        onnxops.load("hf://org/repo/absent.onnx")
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_the_hub_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnxops.OnnxError, match="'hub' extra"):
        onnxops.load("hf://org/repo/m.onnx")
