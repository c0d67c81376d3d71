"""Threads, forks, interrupts, and memory over a long life."""

import _thread
import ctypes
import importlib
import multiprocessing
import platform
import signal
import sys
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from support import assert_same, make_model, node, normal
from support.serving import assert_answers, expected, layer, python, weights

import onnxops
from onnxops.parse.graph import Node
from onnxops.runtime import replay
from onnxops.system.allocation import uncollected

WIDE = weights(256)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


@contextmanager
def meanwhile(work):
    """Repeats `work` on another thread, from before the block starts until it ends."""

    def repeat():
        while not done.is_set():
            started.set()
            work()

    started, done = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(repeat)
        started.wait()
        try:
            yield
        finally:
            done.set()
        future.result()


def in_forks(work, count):
    children = [multiprocessing.get_context("fork").Process(target=work, daemon=True) for _ in range(count)]
    for child in children:
        child.start()
    for child in children:
        child.join(120)
    assert [child.exitcode for child in children] == [0] * count


def test_every_result_comes_from_the_old_weights_or_the_new():
    versions = [weights(64, seed) for seed in (0, 1)]
    run = onnxops.load(layer(versions[0]), threads=2)

    def call(rows):
        x = normal(rows, 64)
        y = run.arrays({"x": x})["y"]
        return any(np.allclose(y, expected(x, values), atol=1e-4) for values in versions)

    with meanwhile(lambda: [run.update_weights(values) for values in versions]), ThreadPoolExecutor(8) as pool:
        assert all(pool.map(call, [1 + index % 50 for index in range(2000)]))


def test_threads_that_meet_a_new_shape_compile_it_once():
    run, barrier = onnxops.load(layer(), cache=False), threading.Barrier(6)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: (barrier.wait(), assert_answers(run)), range(6)))
    assert len(run._instance.shared.code.plans()) == run.report().compiles == 1


def test_a_warm_call_does_not_wait_for_a_compile():
    tracing, release = threading.Event(), threading.Event()

    def relu(x):
        tracing.set()
        assert release.wait(60)
        return x.relu()

    run, x = onnxops.load(layer(), ops={"Relu": relu}), normal(3, 8)
    run.arrays([x], outputs=["sum"])
    compiling = run.submit([x])
    assert tracing.wait(60)
    run.arrays([normal(9, 8)], outputs=["sum"])
    assert not compiling.done()
    release.set()
    assert_same(compiling.result()["y"], expected(x))


def test_a_thread_can_compile_after_the_main_thread_has_ended(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    code = """if True:
        import sys, threading, onnxops
        def serve():
            threading.main_thread().join()
            print(run.compile().report().compiles)
        run = onnxops.load(sys.argv[1], cache=False)
        threading.Thread(target=serve).start()"""
    assert python(code, tmp_path / "m.onnx") == "1"


@pytest.mark.parametrize("earlier", ["", "run.submit([x]).result()"])
def test_a_thread_can_submit_after_the_main_thread_has_ended(earlier, tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    code = f"""if True:
        import sys, threading, numpy as np, onnxops
        def serve():
            threading.main_thread().join()
            futures = [run.submit([x]) for _ in range(100)]
            print(threading.active_count() < 40, sum(future.result()["y"].sum() for future in futures) / 100)
            print(type(run.submit([x], out={{"y": x[:0]}}).exception()).__name__)
            session = onnxops.ort.InferenceSession(sys.argv[1])
            session.run_async(None, {{"x": x}}, lambda results, *rest: print(results[0].sum()), None)
        run, x = onnxops.load(sys.argv[1], seed=0), np.ones((1, 8), np.float32)
        {earlier}
        threading.Thread(target=serve).start()"""
    bounded, submitted, error, unawaited = python(code, tmp_path / "m.onnx").split()
    assert (bounded, error) == ("True", "InputError")
    assert [float(submitted), float(unawaited)] == pytest.approx([expected(np.ones((1, 8))).sum()] * 2, 1e-4)


def test_the_bits_do_not_depend_on_the_threads():
    x = normal(301, 256)
    results = {onnxops.load(layer(WIDE), threads=threads).arrays([x])["y"].tobytes() for threads in (1, 2, 3, 7)}
    assert len(results) == 1


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("other", ["computes", "compiles"])
def test_a_model_works_in_forks_made_while_another_thread(other):
    run, x = onnxops.load(layer(WIDE), threads=2, cache=False), normal(64, 256)
    want = run.submit([x]).result()["y"]

    def child():
        assert_same([run.arrays([x])["y"], run.submit([x]).result()["y"]], [want, want], 0, 0)
        assert_same(np.maximum(run.arrays([x], outputs=["sum"])["sum"], 0), want)
        run.close()

    def compile_another():
        onnxops.load(layer(), cache=False).compile()

    with meanwhile(compile_another if other == "compiles" else lambda: run.submit([x]).result()):
        in_forks(child, 4)
    assert_same(run.arrays([x])["y"], want, 0, 0)


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_copies_no_lock_of_a_cached_property():
    class Stalled(dict):
        def items(self):
            entered.set()
            forked.wait()
            return ()

    entered, forked = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: Node("If", (), (), Stalled()).graphs)
        entered.wait()
        try:
            in_forks(lambda: Node("Neg", (), ()).graphs, 1)
        finally:
            forked.set()


@linux_only
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_an_import_of_ours(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text("import time\nstarted = True\ntime.sleep(0.2)\nfinished = True")
    monkeypatch.setattr(onnxops, "__path__", [*onnxops.__path__, str(tmp_path)])
    with ThreadPoolExecutor(1) as pool:
        importing = pool.submit(importlib.import_module, "onnxops.slow")
        while not (importing.done() or hasattr(sys.modules.get("onnxops.slow"), "started")):
            time.sleep(0.001)
        in_forks(lambda: importlib.import_module("onnxops.slow").finished, 1)
    del sys.modules["onnxops.slow"], onnxops.slow


@pytest.mark.skipif(sys.platform != "linux" or platform.machine() != "x86_64", reason="sets glibc's copy of MXCSR")
def test_the_pool_flushes_to_zero_when_its_caller_does():
    x, libm = np.full(1 << 22, 1e-39, np.float32), ctypes.CDLL("libm.so.6")
    run = onnxops.load(make_model([node("Add", "x x")], {"x": x}), threads=2, device="CPU").compile([x])
    libm.fegetenv(usual := (ctypes.c_uint32 * 8)())
    try:
        libm.fesetenv((ctypes.c_uint32 * 8)(*usual[:7], usual[7] | 0x8040))
        assert not any(run.arrays([x])["y"].view(np.uint32).any() for _ in range(20))
    finally:
        libm.fesetenv(usual)
    assert all(run.arrays([x])["y"].view(np.uint32).all() for _ in range(5))


@pytest.mark.parametrize(
    "way", ["new shape", "known shape", "bad shape", "host first", "out", "stream", "walk", "watch"]
)
def test_a_failed_call_frees_its_arrays_at_once(way):
    def call(x, at):
        feeds = {"x": x, "at": np.array([at])}
        if way == "stream":
            return run.stream({"at": "next"}, {"at": feeds["at"]})({"x": x})
        return run.arrays(feeds, **{"out": {"out": {"next": feeds["at"]}}, "watch": {"watch": id}}.get(way, {}))

    first = [node("Optional", "x", "held"), node("OptionalGetElement", "held", "data")]
    nodes = [*(first if way == "host first" else [node("Neg", "x", "data")]), node("Gather", "data at")]
    inputs = {"x": normal(3), "at": np.array([0])}
    model = make_model([*nodes, node("Abs", "at", "next")], inputs, ["y", "next"], dynamic=True)
    run, x = onnxops.load(model, jit=way != "walk"), normal({"new shape": 4, "bad shape": 0}.get(way, 3))
    call(normal(3), 0), call(normal(3), 0)
    alive = weakref.ref(x)
    with uncollected():
        try:
            call(x, 9)
        except onnxops.NodeError:
            del x
        assert alive() is None


@linux_only
def test_an_idle_model_uses_no_cpu():
    def child():
        run.arrays([x])
        time.sleep(0.1)
        before = time.process_time()
        time.sleep(0.3)
        assert time.process_time() - before < 0.02

    run, x = onnxops.load(layer(WIDE), threads=4).compile(), normal(300, 256)
    in_forks(child, 1)  # where no other library has threads


def test_the_memory_of_one_outsized_call_is_given_back():
    nodes = [node("MatMul", "x w", "wide"), node("MatMul", "wide v")]
    model = make_model(nodes, {"x": normal(1, 2)}, weights={"w": normal(2, 2048), "v": normal(2048, 2)}, dynamic=True)
    run = onnxops.load(model)
    replay.idle.clear()
    for rows in (4, 4, 10_000):
        run.arrays([normal(rows, 2)])
    assert sum(workspace.size for workspace in replay.idle) < 16 << 20


def test_a_large_results_memory_is_reused_only_when_nothing_holds_it(monkeypatch):
    monkeypatch.setattr(replay, "_RECYCLED", 1000)
    x = normal(100, 8)
    run = onnxops.load(make_model([node("Neg", "x")], {"x": x}))
    assert run.arrays([x])["y"].flags.owndata  # one such call keeps nothing
    y = run.arrays([2 * x])["y"]
    address, row, exported = y.ctypes.data, y[3], memoryview(y[5])
    del y
    later = [run.arrays([n * x])["y"] for n in (3, 4)]
    assert_same([row, np.asarray(exported), *later], [-2 * x[3], -2 * x[5], -3 * x, -4 * x])
    del row, exported
    blocker = np.empty(x.size * 17 // 16 + 16, np.float32)  # it would take the memory, had that been freed
    assert run.arrays([x])["y"].ctypes.data == address != blocker.ctypes.data


def test_a_model_keeps_one_set_of_dropped_results(monkeypatch):
    monkeypatch.setattr(replay, "_RECYCLED", 1000)
    x, nodes = normal(250_000), [node("Neg", *pair) for pair in ("xa", "ab", "bc", "cy")]
    run = onnxops.load(make_model(nodes, {"x": x}, dynamic=True), device="CPU")
    for name in "abcy":
        run.arrays([x[:2]], outputs=[name])
    tracemalloc.start()
    try:
        for name in "aabbccyy":
            run.arrays([x], outputs=[name])
        assert x.nbytes < tracemalloc.get_traced_memory()[0] < 2 * x.nbytes
    finally:
        tracemalloc.stop()


def test_ctrl_c_stops_a_compile():
    interrupts = [KeyboardInterrupt]

    def relu(x):
        if interrupts:
            raise interrupts.pop()
        return x.relu()

    run = onnxops.load(layer(), ops={"Relu": relu})
    with pytest.raises(KeyboardInterrupt):
        run.compile()
    with ThreadPoolExecutor(1) as pool:  # it would wait for any lock that was left held
        pool.submit(assert_answers, run).result(120)


def test_ctrl_c_stops_a_loop():
    def info(name, kind):
        return helper.make_tensor_value_info(name, getattr(onnx.TensorProto, kind), [])

    body = helper.make_graph(
        [node("Identity", "go", "again"), node("Add", "total x", "next")],
        "body",
        [info("i", "INT64"), info("go", "BOOL"), info("total", "FLOAT")],
        [info("again", "BOOL"), info("next", "FLOAT")],
    )
    feeds = {"trips": np.array(3), "x": np.array(2, np.float32)}
    run = onnxops.load(make_model([node("Loop", ["trips", "", "x"], body=body)], feeds))
    assert run.arrays(feeds)["y"] == 8
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, _thread.interrupt_main).start()
        run.arrays(feeds | {"trips": np.array(2**60)})
    signal.signal(signal.SIGINT, inherited)
    assert run.arrays(feeds)["y"] == 8


@linux_only
@pytest.mark.parametrize("what, count", [("calls", 100_000), ("shapes", 1000), ("loads", 200)])
def test_memory_stays_flat(what, count):
    """In a process of its own, as the holes that other tests leave in the heap move the figure by megabytes."""
    code = """if True:
        import gc, sys
        sys.path.insert(0, sys.argv[1])
        import onnxops
        from support import normal
        from support.serving import assert_answers, layer, resident, weights

        what, count, wide = sys.argv[2], int(sys.argv[3]), weights(256)
        content, x = layer(wide if what == "loads" else None).SerializeToString(), normal(2000, 8)
        run = onnxops.load(content)

        def load(_):
            with onnxops.load(content) as other:
                assert_answers(other, wide)

        calls = {"calls": lambda i: run.arrays({"x": x[:2]}), "shapes": lambda i: run.arrays({"x": x[:i]})}
        for indices in (range(count // 3), range(count // 3, count // 3 + count)):
            for index in indices:
                calls.get(what, load)(index)
            gc.collect()
            print(resident()[0])"""
    sizes = list(map(int, python(code, Path(__file__).parents[1], what, count).split()))
    assert sizes[1] - sizes[0] < 4 << 20
