"""Paths, bytes, files, URLs on a loopback server, and a mock of the Hugging Face Hub."""
import io
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from support import assert_same, make_model, node
from test_bad_files import W, put, write_external
from test_parse import X, parsed

import onnxops
from onnxops import source
from onnxops.source import resolve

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


@pytest.mark.parametrize("given", [None, 3, MODEL.graph, io.StringIO("text"), "hf://org/repo"], ids=type)
def test_what_is_no_source(given):
    with pytest.raises(onnxops.InputError):
        onnxops.load(given)


def test_resolving_imports_nothing_heavy():
    code = "import sys, onnxops.source; print({'onnx', 'google.protobuf', 'urllib.request'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.fixture
def server(monkeypatch):
    """Serves `files`. A path under /short stops halfway, and one under /silent never answers."""
    files, requests, done = {"/m.onnx": DATA, "/short/m.onnx": DATA}, [], threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            if self.path.startswith("/silent"):
                done.wait()
            elif (content := files.get(self.path)) is None:
                self.send_error(404)
            else:
                self.send_response(200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content[:len(content) // 2] if self.path.startswith("/short") else content)

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{httpd.server_port}", files=files, requests=requests)
        done.set()
        httpd.shutdown()


def test_a_url_is_downloaded_once(server, tmp_path):
    for _ in range(2):
        assert_runs(f"{server.url}/m.onnx", cache=tmp_path)
    assert len(server.requests) == 1
    assert_runs(f"{server.url}/m.onnx", cache=False)
    assert len(server.requests) == 2


def test_a_damaged_or_unwritable_cache_costs_only_time(server, tmp_path):
    url = f"{server.url}/m.onnx"
    resolve(url, tmp_path).path.write_bytes(DATA.replace(W.tobytes(), bytes(W.nbytes)))
    assert resolve(url, tmp_path).read() == DATA
    assert resolve(url, put(tmp_path / "a file")).read() == DATA


def test_a_bad_download_is_not_kept(server, tmp_path):
    server.files["/m.onnx"] = b"<html>Sign in</html>"
    with pytest.raises(onnxops.ModelError, match="HTML"):
        parsed(resolve(f"{server.url}/m.onnx", tmp_path))
    server.files["/m.onnx"] = DATA
    assert resolve(f"{server.url}/m.onnx", tmp_path).read() == DATA


@pytest.mark.parametrize(("path", "cause"), [
    ("absent.onnx?token=secret", "absent.onnx: .*404"), ("short/m.onnx", "cut short"), ("silent", "timed out")])
def test_failed_downloads(path, cause, server, tmp_path, monkeypatch):
    if path == "silent":
        monkeypatch.setattr(source, "TIMEOUT", 0.1)
    with pytest.raises(onnxops.ModelError, match=cause):
        resolve(f"{server.url}/{path}", tmp_path)
    assert not list(tmp_path.iterdir())


def test_external_data_beside_a_url(server, tmp_path):
    server.files["/a/m.onnx"] = write_external(tmp_path / "m.onnx", "sub/my data").read_bytes()
    server.files["/a/sub/my%20data"] = W.tobytes()
    assert_runs(f"{server.url}/a/m.onnx", cache=tmp_path)
    server.files["/b/m.onnx"] = write_external(tmp_path / "m.onnx", "../a/sub/my data").read_bytes()
    with pytest.raises(onnxops.ModelError, match="outside the model's folder"):
        onnxops.load(f"{server.url}/b/m.onnx", cache=tmp_path)
    assert server.requests == ["/a/m.onnx", "/a/sub/my%20data", "/b/m.onnx"]


@pytest.mark.parametrize(("suffix", "revision"), [("", None), ("@v1", "v1"), ("@refs/pr/3", "refs/pr/3")])
def test_the_hub_brings_external_data_from_the_same_commit(suffix, revision, tmp_path, monkeypatch):
    snapshot, calls = tmp_path / "snapshots" / "commit", []

    def hf_hub_download(repo_id, filename, revision):
        calls.append((repo_id, filename, revision))
        if filename == "absent.onnx":
            raise LookupError("404")
        return str(write_external(snapshot / filename, "data") if ".onnx" in filename else put(snapshot / filename))

    monkeypatch.setitem(sys.modules, "huggingface_hub", SimpleNamespace(hf_hub_download=hf_hub_download))
    assert_runs(f"hf://org/repo{suffix}/onnx/m.onnx")
    assert calls == [("org/repo", "onnx/m.onnx", revision), ("org/repo", "onnx/data", "commit")]
    with pytest.raises(onnxops.ModelError, match="absent.onnx from org/repo: 404"):
        onnxops.load("hf://org/repo/absent.onnx")


def test_the_hub_needs_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(onnxops.OnnxError, match="'hub' extra"):
        onnxops.load("hf://org/repo/m.onnx")
