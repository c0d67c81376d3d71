"""What onnxops.tensors.tiny promises, and so what it assumes of tinygrad's internals."""

import ctypes
import os
import subprocess
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, ints, normal
from support.serving import in_new_process
from tinygrad import Context, GlobalCounters, Tensor, TinyJit, codegen
from tinygrad.helpers import ContextVar

from onnxops import OnnxError
from onnxops.parse import dtypes
from onnxops.system.compiler import clang
from onnxops.tensors import tiny
from onnxops.tensors.tiny import kernels

forks = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")


def tensor(*values):
    return tiny.to_tensor(np.float32(values), "CPU")


def computed(function, *arrays, cache=None):
    with tiny.session(cache):
        return tiny.to_numpy(function(*(tiny.to_tensor(array, "CPU") for array in arrays)))


@pytest.mark.parametrize("dtype", sorted(dtypes.NATIVE, key=str), ids=str)
def test_arrays_come_back_as_they_went(dtype):
    base = np.arange(12).reshape(3, 4).astype(dtype)
    for array in base, base.T[::-1], base[1, 1], base[:0], base[1], np.broadcast_to(base[0, 1], (2, 2)):
        value = tiny.to_tensor(array, "CPU")
        assert value.uop.has_buffer_identity() and tiny.numpy_dtype(value.dtype) == dtype
        assert_same(tiny.to_numpy(value), array, rtol=0, atol=0)


def test_big_endian_arrays_and_values_that_no_tensor_holds():
    assert tiny.to_tensor(np.array([1, 2], ">i4"), "CPU").tolist() == [1, 2]
    for value in None, {1: 2}, np.array(["a"], object), np.zeros(1, dtypes.BY_NAME["int4"]):
        assert tiny.to_tensor([value], "CPU")[0] is value and tiny.to_numpy(value) is value


def test_conversions_copy_and_adopt_does_not():
    array = np.zeros(1000, np.float32)
    copied, adopted, alive = tiny.to_tensor(array, "CPU"), tiny.adopt(array, "CPU"), weakref.ref(array)
    array[0] = 1
    tiny.to_numpy(copied)[0] = 2
    used = GlobalCounters.mem_used
    del array
    assert (copied.numpy()[0], adopted.numpy()[0]) == (0, 1)
    del adopted
    assert alive() is None and GlobalCounters.mem_used <= used - 4000


def test_a_misaligned_slice_does_not_crash():
    assert_same(computed(lambda x: x[1:9].contiguous() * 2, normal(16)), normal(16)[1:9] * 2)


def test_floats_follow_ieee():
    def cases(x):
        return [x - x, x / x, x * 0, x + 1e8 - 1e8, x / (1 + x), (-x).__neg__(), 1 - -x]

    x = np.float32([np.inf, np.nan, 0, 1e-10, 1.0001, 70000])
    with np.errstate(all="ignore"):
        assert_same(
            computed(lambda x: [*cases(x), x.half().float()], x),
            [*cases(x), x.astype(np.float16).astype(np.float32)],
            rtol=0,
            atol=0,
        )


def test_sums_of_products_lower_without_algebra():
    x = normal(5, 3)
    assert_same(computed(lambda x: (x * x[:, :1] / x[:, 1:2]).sum(1), x), (x * x[:, :1] / x[:, 1:2]).sum(1))
    assert_same(computed(lambda x: (x.abs() ** 2).sum(), x), (x * x).sum())


def test_bfloat16_constants_keep_their_values():
    x, fills = np.array([1.5, -3, 0], dtypes.BY_NAME["bfloat16"]), [0, -2.5, 1e-30, 3e38, -np.inf, np.inf, np.nan]
    got = computed(lambda x: Tensor.stack(*(x.pad((0, 1), value=fill) for fill in fills)), x)
    assert_same(got, np.array([[*x, fill] for fill in fills], dtypes.BY_NAME["bfloat16"]), rtol=0, atol=0)
    assert_same(computed(lambda x: x.cast("bfloat16"), ints(3, -1)), np.array([3, -1], dtypes.BY_NAME["bfloat16"]))


def test_a_session_leaves_tinygrads_settings_as_they_were():
    def settings():
        return {key: setting.value for key, setting in ContextVar._cache.items()}, dict(os.environ)

    with Context(DEFAULT_FLOAT="float16"):
        before, programs = settings(), len(codegen.to_program_cache)
        assert computed(lambda x: x * Tensor.ones(3), ints(1, 2, 3)).dtype == np.float32
        with pytest.raises(ZeroDivisionError), tiny.session(), tiny.session():
            raise ZeroDivisionError
        assert settings() == before and len(codegen.to_program_cache) == programs


def test_threads_compile_while_others_make_and_read_results():
    def work(size):
        if size % 2:
            return computed(lambda x: x * x, np.full(size, 3, np.float32), cache=False).tolist() == [9] * size
        return all(tiny.adopt(np.full(size, i), "CPU").numpy().tolist() == [i] * size for i in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(21, 29)))


def test_another_threads_recording_does_not_stop_a_read():
    result, read = tensor(1, 2), []
    reader = threading.Thread(target=lambda: read.append(result.tolist()))

    def record():
        reader.start()
        reader.join(0.1)
        return [result + 1]

    tiny.Replay(record, [result], "CPU")
    reader.join()
    assert read == [[1, 2]]


@forks
def test_a_fork_in_another_threads_session_shares_neither_lock_nor_memory():
    in_new_process(
        """
        import threading
        from tinygrad import helpers
        from onnxops.tensors import tiny
        with tiny.session():
            total = tiny.to_tensor(np.ones(4, "f"), "CPU") + 1
            tiny.realize([total])
        entered, forked = threading.Event(), threading.Event()
        def hold():
            with tiny.session():
                entered.set()
                forked.wait()
        threading.Thread(target=hold).start()
        entered.wait()
        if not (child := os.fork()):
            restored = helpers.CACHELEVEL.value == 2
            with tiny.session():
                tiny.realize([total.assign(total * 5)])
            os._exit(0 if restored and total.tolist() == [10] * 4 else 1)
        forked.set()
        assert os.waitpid(child, 0)[1] == 0 and total.tolist() == [2] * 4
        """,
        CACHELEVEL="2",
    )


def test_the_compiler_is_lent_to_a_tinygrad_with_none(tmp_path):
    (tmp_path / "file").touch()
    in_new_process(
        """
        from tinygrad import Device
        from onnxops.tensors import tiny
        before = dict(os.environ)
        x = tiny.adopt(np.arange(16, dtype="f"), "CPU")
        assert x.numpy()[3] == 3 and "CPU" not in Device._opened_devices
        assert (x[1:9].contiguous() * 2).contiguous().sum().item() == 72 and dict(os.environ) == before
        """,
        CC="gcc",
        DEV="CPU",
        XDG_CACHE_HOME=str(tmp_path / "file"),
        PARALLEL="2",
    )


def test_kernels_are_kept_on_disk_and_damage_costs_only_time(tmp_path):
    def lowerings():
        kernels.programs.clear()
        count = tiny.kernels_compiled()
        assert computed(lambda x: x * 7, ints(1, 2), cache=tmp_path).tolist() == [7, 14]
        return tiny.kernels_compiled() - count

    tiny.check_device("CPU")
    assert (lowerings(), lowerings()) == (1, 0)
    [path] = (tmp_path / "tinygrad").iterdir()
    path.write_bytes(path.read_bytes()[:-9] + bytes(9))
    assert (lowerings(), lowerings()) == (1, 0)


def test_a_failing_compiler_says_what_to_do(monkeypatch):
    monkeypatch.setenv("ONNXOPS_CC", "false")
    with pytest.raises(OnnxError, match="failed; install the `ziglang` package"):
        computed(lambda x: x * 12345, ints(1, 2))


def test_caches_in_memory_are_bounded(monkeypatch):
    caches = kernels.schedules, kernels.programs, kernels.loaded
    monkeypatch.setattr(kernels, "_MAX_SCHEDULES", 1)
    monkeypatch.setattr(kernels, "_MAX_KERNELS", 1)
    for size in 2, 3, 4:
        assert computed(lambda x: (x + 1).contiguous().sum(), np.ones(size, np.int32)) == 2 * size
    assert [len(cache) <= 3 for cache in caches] == [True] * 3


def test_reading_keeps_gradients_and_runs_an_assignment_once():
    x, counter = tensor(1, 2), tensor(0)
    with tiny.keeping_gradients():
        square = (x * x).contiguous().clone()
        counter.assign(counter + 1)
        assert [(square + counter).tolist() for _ in range(2)] == [[2, 5]] * 2
    assert square.sum().gradient(x)[0].tolist() == [2, 4] and counter.tolist() == [1]


def test_nothing_can_be_read_under_tinyjit():
    seen = []
    step = TinyJit(lambda x: seen.append((tiny.capturing(), tiny.can_read())) or x + 1)
    step(tensor(1))
    step(tensor(1))
    assert seen == [(False, True), (True, False)]


def run_rendered(rendered, inputs, folder):
    """Builds the kernels as one library, and calls them on memory that is aligned only to 4 bytes."""
    source = "".join(
        f"#define {kernel.name} k{i}\n{kernel.source}\n#undef {kernel.name}\n"
        for i, kernel in enumerate(rendered.kernels)
    )
    (folder / "k.c").write_text(source)
    subprocess.run(
        [
            *(part if part != "clang" else "cc" for part in clang()),
            "-shared",
            "-nostdlib",
            "-fPIC",
            "-O2",
            "-fno-math-errno",
            folder / "k.c",
            "-o",
            folder / "k.so",
        ],
        check=True,
    )
    library, memory = ctypes.CDLL(folder / "k.so"), [np.zeros(b.nbytes + 4, np.uint8)[4:] for b in rendered.buffers]
    for buffer, space in zip(rendered.buffers, memory):
        if buffer.input is not None or buffer.data is not None:
            space[:] = buffer.data if buffer.input is None else inputs[buffer.input].ravel().view(np.uint8)
    for i, kernel in enumerate(rendered.kernels):
        library[f"k{i}"](*(ctypes.c_void_p(memory[index].ctypes.data) for index in kernel.buffers))
    outputs = [
        memory[output.buffer].view(output.dtype).reshape(output.shape) if hasattr(output, "buffer") else output
        for output in rendered.outputs
    ]
    return outputs, [bool(memory[index][0]) for index in rendered.checks]


def test_rendered_kernels_compute_the_function(tmp_path):
    def function(a, b):
        assert not tiny.can_read()
        tiny.defer_check(a > 100)
        product = a[1:].contiguous() @ b + tensor(1, 2, 3, 4) + Tensor([1.0], device="CPU")
        return a, product, product, a.sum(), a[:0], None, Tensor([1, 2], device="CPU"), Tensor.ones(2)

    a, b = normal(3, 4), normal(4, 4)
    rendered = tiny.render(function, [(a.shape, a.dtype), (b.shape, b.dtype)])
    product = a[1:] @ b + np.float32([2, 3, 4, 5])
    outputs, failed = run_rendered(rendered, [a, b], tmp_path)
    assert_same(outputs, [a, product, product, a.sum(), a[:0], None, np.int32([1, 2]), np.ones(2, np.float32)])
    assert failed == [False] and run_rendered(rendered, [a * 1000, b], tmp_path)[1] == [True]


def test_rendering_leaves_the_callers_lazy_tensors_to_be_computed():
    table = Tensor(np.float32([1, 2, 3]), device="CPU")
    assert tiny.render(lambda x: (x + table,), [((3,), dtypes.FLOAT32)])
    assert tiny.render(lambda x: ((x + table).realize(),), [((3,), dtypes.FLOAT32)]) is None
    assert table.tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    "function",
    [lambda x: NotImplemented, lambda x: (x.numpy(),), lambda x: (tiny.to_numpy(x),), lambda x: ((x + 1).realize(),)],
)
def test_a_function_that_needs_values_is_not_rendered(function):
    assert tiny.render(function, [((3,), dtypes.FLOAT32)]) is None
