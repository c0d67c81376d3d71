"""run.frozen: the engine as one step of a tinygrad graph."""

import gc
import pickle
import runpy
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from support import DEVICE, assert_same, by_onnxruntime, ints, make_model, node, normal
from support.serving import in_new_process
from tinygrad import GlobalCounters, Tensor, TinyJit

import onnxops

pytestmark = pytest.mark.skipif(bool(DEVICE), reason="elsewhere it is run(...)")
WEIGHTS = {"w": normal(6, 4), "b": normal(4)}


def layers(weights=WEIGHTS, outputs=("y",)):
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Tanh", "q", "t"), node("Softmax", "t")]
    return make_model(nodes, {"x": normal(3, 6)}, outputs, weights, dynamic=True)


def tensor(array):
    return Tensor(array, device="CPU").realize()


def test_it_is_one_kernel_between_the_callers_own_under_tinyjit():
    run = onnxops.load(layers())
    step = TinyJit(lambda x: run.frozen({"x": x * 2})["y"] + 1)
    for seed in range(4):
        x, before = tensor(normal(3, 6, seed=seed)), GlobalCounters.kernel_count
        result = step(x)
        assert GlobalCounters.kernel_count - before == 3
        assert_same(result.numpy(), by_onnxruntime(layers(), {"x": x.numpy() * 2})[0] + 1)


def test_a_replay_sees_new_weights_and_outlives_the_model():
    run, x, new = onnxops.load(layers()), tensor(normal(3, 6)), {"w": normal(6, 4, seed=5)}
    step = TinyJit(lambda x: run.frozen([x])["y"])
    for _ in range(3):
        step(x)
    run.update_weights(new)
    run.close()
    model = weakref.ref(run)
    run = None
    gc.collect()
    assert model() is None
    assert_same(step(x).numpy(), by_onnxruntime(layers(WEIGHTS | new), {"x": x.numpy()})[0])
    with pytest.raises(onnxops.OnnxError, match="cannot be pickled"):
        pickle.dumps(step)


def test_a_replay_whose_shapes_an_update_changes_is_recorded_again():
    x = normal(12)
    run = onnxops.load(make_model([node("Neg", "x", "n"), node("Reshape", "n s")], {"x": x}, weights={"s": ints(3, 4)}))
    step = TinyJit(lambda x: run.frozen([x])["y"])
    for _ in range(3):
        step(tensor(x))
    pending = run.frozen([tensor(x)])["y"]
    run.update_weights({"s": ints(2, 6)})
    with pytest.raises(onnxops.OnnxError, match="changed the shapes"):
        pending.numpy()
    assert np.isnan(pending.numpy()).all()
    for scale in range(4):
        assert_same(step(tensor(scale * x)).numpy(), -scale * x.reshape(2, 6))
    assert_same(run.frozen([tensor(x)])["y"].numpy(), -x.reshape(2, 6))


def test_gradients_reach_the_inputs_from_any_of_the_outputs_and_follow_updates():
    run, seed = onnxops.load(layers(outputs=["q", "t", "y"])), tensor(normal(3, 4, seed=2))

    def gradient(call, x, name):
        return (call([x])[name] * seed).sum().gradient(x)[0]

    replayed, x = TinyJit(lambda x: gradient(run.frozen, x, "t")), tensor(normal(3, 6))
    for name in "qy":
        assert_same(gradient(run.frozen, x, name).numpy(), gradient(run, x, name).numpy())
    for turn in range(4):
        w = normal(6, 4, seed=turn)
        run.update_weights({"w": w})
        slope = 1 - np.tanh(x.numpy() @ w + WEIGHTS["b"]) ** 2
        assert_same(replayed(x).numpy(), (seed.numpy() * slope) @ w.T, atol=1e-5)


def test_an_index_is_checked_in_a_call_and_in_a_replay():
    table = normal(5, 3)
    run = onnxops.load(make_model([node("Gather", "table i")], {"i": ints(0, 1)}, weights={"table": table}))
    with pytest.raises(onnxops.NodeError, match="index 7"):
        run.frozen([tensor(ints(0, 7))])
    step = TinyJit(lambda i: run.frozen([i])["y"])
    for _ in range(3):
        assert_same(step(tensor(ints(4, -2))).numpy(), table[[4, -2]])
    with pytest.raises(onnxops.NodeError, match="index 1000000000000"):
        step(tensor(ints(0, 10**12)))


def test_many_empty_unused_and_passed_on_values():
    feeds = {f"x{at}": normal(at % 4, 3, seed=at).astype(["f4", "i8"][at % 2]) for at in range(70)}
    nodes = [node("Neg", f"x{at}", f"y{at}") for at in range(68)] + [
        node("Shape", "x1", "s"),
        node("Identity", "x2", "z"),
    ]
    model = make_model(nodes, feeds, [*(f"y{at}" for at in range(68)), "s", "z"], dynamic=True)
    run = onnxops.load(model)
    results = run.frozen({name: tensor(x) if name != "x3" else x for name, x in feeds.items()})
    assert run.report().placement == {"compiled": 70}
    assert_same([x.numpy() for x in results.values()], by_onnxruntime(model, feeds))


def test_it_is_the_walk_where_a_size_depends_on_data():
    run = onnxops.load(make_model([node("NonZero", "x")], {"x": normal(4)}))
    assert run.frozen([tensor(np.float32([0, 2, 0, 1]))])["y"].tolist() == [[1, 3]]
    run = onnxops.load(make_model([node("Neg", "x", "n"), node("Reshape", "n s")], {"x": normal(4), "s": ints(2, 2)}))
    for shape, place in (tensor(ints(4, 1)), "walk"), (ints(4, 1), "compiled"):
        assert run.frozen([tensor(normal(4)), shape])["y"].shape == (4, 1) and place in run.report().placement


def test_the_example_trains_a_head_on_a_frozen_backbone(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/frozen_backbone.py"))
    first, *_, last = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert last < first / 3


@pytest.mark.skipif(sys.platform != "linux", reason="it forks and takes signals")
def test_a_long_loop_can_be_interrupted_and_does_not_hang_a_forked_child():
    in_new_process(
        """
        import signal, threading, time, onnx.parser, onnxops, pytest
        from tinygrad import Tensor, TinyJit

        run = onnxops.load(onnx.parser.parse_model('''<ir_version: 10, opset_import: ["": 21]>
            g (int64[1] n, float[4] x) => (float[4] y) {
                y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] s) => (bool c2, float[4] s2) {
                    c2 = Identity(c)  s2 = Sin(s)
                }>
            }'''))
        x, trips = Tensor(np.ones(4, np.float32)).realize(), lambda n: Tensor(np.int64([n])).realize()
        step = TinyJit(lambda n: run.frozen([n, x])["y"])
        expected = [step(trips(3)).tolist() for _ in range(3)][0]
        assert run.report().placement.keys() == {"compiled"}
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(100)
        for endless in run.frozen([trips(2**62), x])["y"].numpy, lambda: step(trips(2**62)):
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
                endless()

        threading.Thread(target=step, args=[trips(2**62)], daemon=True).start()
        time.sleep(0.2)
        if not (child := os.fork()):
            signal.alarm(30)
            os._exit(step(trips(3)).tolist() != expected)
        os._exit(os.waitpid(child, 0)[1] != 0)
        """,
        DEV="CPU",
    )
