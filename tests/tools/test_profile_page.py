"""The pages of `profile --html` and `validate --html`, in a headless Chromium: the one on PATH, or TEST_BROWSER."""

import html
import json
import os
import re
import shutil
import subprocess

import numpy as np
import onnx
import pytest
from support import make_model, node, normal
from support.exports import export, mlp

from onnxops.tools.cli import main

BROWSER = os.environ.get("TEST_BROWSER") or shutil.which("chromium") or shutil.which("google-chrome")
NODES = 5000
NASTY = "</script><img src=x onerror=document.title='run'><!--<script>\x1b[2J @PROFILE@"
# Uses the page as a person would, and leaves what it saw as the body's text.
VISIT = """<script>{
const all = selector => [...document.querySelectorAll(selector)];
const column = n => all(`tbody td:nth-child(${n})`).map(cell => cell.firstChild.textContent);
const search = text => Object.assign(all("input")[0], {value: text}).dispatchEvent(new Event("input"));
const style = getComputedStyle(document.body);
const seen = {colours: [style.backgroundColor, style.color], title: document.title,
              images: all("img").length, overflow: document.documentElement.scrollWidth > innerWidth,
              bars: all("#chart .bar").map(bar => bar.offsetWidth), byTime: column(1)};
all("th button")[1].click();
seen.ascending = column(2);
all("th button")[1].click();
seen.descending = column(2);
search("STEP 4321");
seen.found = column(2);
search("");
all("#chart button").find(bar => bar.textContent.startsWith("Cast")).click();
seen.casts = column(2);
document.body.textContent = JSON.stringify(seen);
}</script>"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """Strings stay on the host, so each of these nodes has a row, and none needs a kernel."""
    folder = tmp_path_factory.mktemp("page")
    nodes = [node("Cast", "x", "v0", to=onnx.TensorProto.STRING, name=NASTY)]
    nodes += [node("StringConcat", f"v0 w{i}", f"v{i}", name=f"step {i}") for i in range(1, NODES)]
    words = {f"w{i}": np.array([str(i)], object) for i in range(1, NODES)}
    onnx.save(make_model(nodes, {"x": normal(2, 3)}, [f"v{i}" for i in range(NODES)], words), folder / "m.onnx")
    assert (
        main(
            [
                "profile",
                str(folder / "m.onnx"),
                "--device",
                "CPU",
                "--iterations",
                "1",
                "--html",
                str(folder / "page.html"),
            ]
        )
        == 0
    )
    return (folder / "page.html").read_text(encoding="utf-8")


def profile_in(page):
    return json.loads(re.search(r'<script id="profile"[^>]*>([^<]*)</script>', page)[1])


def test_the_page_is_self_contained(page):
    assert profile_in(page)["nodes"][0]["name"] == NASTY
    assert not re.search(r"https?:|<link|<img|url\(|@import", page)


def visit(page, script, tmp_path, dark=False):
    (file := tmp_path / "page.html").write_text(page.replace("</body>", script + "</body>"), encoding="utf-8")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        f"--user-data-dir={tmp_path / 'profile'}",
        "--window-size=1200,800",
        f"--blink-settings=preferredColorScheme={0 if dark else 1}",
        "--dump-dom",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.run([BROWSER, *flags, file.as_uri()], capture_output=True, check=True, timeout=300).stdout.decode()
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
@pytest.mark.parametrize("dark", [False, True], ids=["light", "dark"])
def test_the_page_in_a_browser(page, tmp_path, dark):
    seen = visit(page, VISIT, tmp_path, dark)
    background, text = (sum(map(int, re.findall(r"\d+", colour))) / 3 for colour in seen["colours"])
    assert (text - background if dark else background - text) > 150
    assert seen["title"].startswith("Profile of") and not seen["images"] and not seen["overflow"]
    assert len(seen["bars"]) == 2 and seen["bars"][0] > seen["bars"][1] > 0
    seconds = [row["seconds"] for row in profile_in(page)["nodes"]]
    assert [seconds[int(index)] for index in seen["byTime"]] == sorted(seconds, reverse=True)
    names = [NASTY.replace("\x1b", "\\u001b"), *(f"step {i}" for i in range(1, NODES))]
    assert seen["ascending"] == names == seen["descending"][::-1]
    assert (seen["found"], seen["casts"]) == (["step 4321"], names[:1])


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_of_validate_marks_the_jump(tmp_path):
    model = export(mlp)[0]
    onnx.save(model, tmp_path / "good.onnx")
    model.graph.node[5].op_type, model.graph.node[5].name = "Sigmoid", NASTY
    onnx.save(model, tmp_path / "bad.onnx")
    bad, good, file = (str(tmp_path / name) for name in ("bad.onnx", "good.onnx", "page.html"))
    assert main(["validate", bad, "--against", good, "--html", file]) == 1
    script = """<script>document.body.textContent = JSON.stringify({
      images: document.images.length, points: $("polyline").points.length, label: $("circle + text").textContent,
      marked: [...document.querySelectorAll(".jump")].map(one => Boolean(one.textContent))})</script>"""
    seen = visit((tmp_path / "page.html").read_text(encoding="utf-8"), script, tmp_path)
    marked = [index == 5 for index in range(len(model.graph.node))]
    assert seen == {"images": 0, "points": len(marked), "label": NASTY.replace("\x1b", "\\u001b"), "marked": marked}
