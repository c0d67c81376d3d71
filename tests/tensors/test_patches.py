"""What onnxops changes in tinygrad: that each change is still needed, and that it reaches no further than it must."""

import math
import mmap
import shlex
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import onnx
import pytest
from support import make_model, node, normal
from support.serving import in_new_process
from tinygrad import Context, Device, Tensor, UOp, codegen, dtypes, helpers, schedule
from tinygrad.device import Compiler
from tinygrad.engine import realize, worker
from tinygrad.renderer.wgsl import WGSLRenderer
from tinygrad.runtime.ops_cpu import CPUDevice
from tinygrad.uop.ops import KernelInfo

import onnxops
from onnxops.system.compiler import clang
from onnxops.tensors import tiny
from onnxops.tensors.tiny import kernels, patches
from onnxops.tensors.tiny.state import changed_state

FAULTS = {}  # by the name of a patch: whether tinygrad, in a session, shows the fault that it cures


def fault(*names, **settings):
    """`settings` are the caller's."""

    def register(function):
        FAULTS.update(dict.fromkeys(names, (function, settings)))

    return register


def name_of(patch):
    return patch.owner.key if patch.name == "__class__" else patch.name


def tensor(*values, dtype=np.float32):
    return tiny.to_tensor(np.array(values, dtype), "CPU")


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@fault("rewrite")
def infinity_less_itself_is_zero(_):
    x = tensor(math.inf)
    return (x - x).item() == 0


@fault("_min_max")
def a_cast_never_wraps(_):
    return not (tensor(200, dtype=np.uint8).cast("int8") < 0).item()


@fault("python_alu")
def nan_equals_itself(_):
    return not UOp.const(math.nan, dtypes.float32).ne(math.nan).ssimplify()


@fault("compile_cached")
def opencl_is_compiled_at_every_start(_):
    compiler = Compiler("compile_cl_test")
    with tempfile.TemporaryDirectory() as folder, changed_state(cache=folder), spy(Compiler, "compile") as builds:
        assert [compiler.compile_cached("source") for _ in range(2)] == [b"source"] * 2
    return builds.call_count == 2


@fault("lower_and_compile")
def sums_lose_their_brackets(_):
    return (tensor(1) + (tensor(1e8) + tensor(-1e8))).item() == 0


def for_webgpu(size, value):
    """The kernel that fills a buffer with `value(x, place)`."""
    out, x = (UOp.placeholder((size,), dtypes.float32, slot) for slot in range(2))
    place = UOp.range(size, 0)
    kernel = out[place].store(value(x, place)).end(place).sink(arg=KernelInfo())
    return kernels.program_for(kernel, WGSLRenderer(helpers.Target("WEBGPU"))).arg


@fault("apply_opts")
def a_long_prime_side_fits_no_grid(_):
    try:
        return max(for_webgpu(65537, lambda x, place: x[place]).global_size) > 65535
    except RuntimeError as error:
        return "cannot limit dim" in str(error)


@fault("full_rewrite_to_sink")
def an_unread_buffer_is_no_parameter(_):
    return for_webgpu(4, lambda x, place: (place < 0).where(x[place], 1.0)).globals == (0,)


@fault("do_to_program")
def each_opening_of_the_cpu_compiles(_):
    CPUDevice("CPU")
    with spy(codegen, "full_rewrite_to_sink") as lowering:
        CPUDevice("CPU")
    return lowering.called


@fault("runtime_cache", "SCACHE")
def its_caches_grow(name):
    def size():
        return len(schedule.schedule_cache if name == "SCACHE" else realize.runtime_cache)

    before = on_another_thread(size)
    (tensor(1) + before + len(name) / 64).realize()
    return on_another_thread(size) > before


@fault("pm_schedule")
def with_its_cache_off_nothing_is_kept(_):
    (tensor(1) + 1).realize()
    return not kernels.schedules


@fault("allocate")
def cpu_buffers_are_shared_mappings(_):
    return isinstance((tensor(1) + 1).realize().uop.buffer._buf.meta, mmap.mmap)


@fault("_apply_map_to_tensors")
def every_tensor_is_searched(_):
    weight = tensor(1)
    with spy(UOp, "topovisit") as search:
        (tensor(1) + 1).realize()
    return any(call.args[0] is weight.uop for call in search.call_args_list)


@fault("_buffer")
def a_read_ends_gradients(_):
    x = tensor(3)
    with tiny.keeping_gradients():
        square = (x * x).contiguous()
        square.item()
    return square.sum().gradient(x)[0].item() == 0


@fault("capturing")
def a_tinyjit_records_all_threads(_):
    recorder = mock.Mock()
    on_another_thread(lambda: realize.capturing.append(recorder))
    try:
        (tensor(1) + 1).realize()
    finally:
        on_another_thread(realize.capturing.clear)
    return recorder.add_linear.called


@fault("pm_simplify_add_image", DEV="NULL:OPENCL:cl_khr_fp16,IMAGE_PITCH_ALIGNMENT=64", IMAGE=2)
def a_float16_image_cannot_be_chosen_from(_):
    x = normal(1, 16, 16, 16, dtype=np.float16)
    try:
        onnxops.load(make_model([node("Relu", "x")], {"x": x}), device="NULL", cache=False).arrays([x])
    except RuntimeError as error:
        return "WHERE" in str(error)
    return False


@fault("jit_lower")
def a_replay_overwrites_the_last_result(_):
    x = tensor(1)
    replay = tiny.Replay(lambda: [x + 1], [x], "CPU")
    (first,) = replay.results()
    replay.run([tensor(5)])
    return first.item() != 2


@fault("contiguous_view")
def a_kernel_takes_a_view(_):
    return tiny.render(lambda x: (x[4:].contiguous() * 2,), [((8,), np.dtype(np.float32))]) is None


@fault("DEFAULT", DEV="")
def it_searches_for_a_device(_):
    with mock.patch.dict(vars(Device), _select_device="found"):
        return Device.DEFAULT == "found"


@fault("CACHELEVEL", CACHELEVEL=2)
def it_opens_sqlite(_):
    with mock.patch.object(helpers, "db_connection") as connection:
        helpers.diskcache_put("table", "key", 1)
    helpers._db_tables.discard("table")
    return connection.called


@fault("PARALLEL", PARALLEL=2)
def it_uses_workers(_):
    with mock.patch.object(worker, "worker_pool", "pool"), mock.patch("multiprocessing.current_process") as process:
        process().daemon = False
        return worker.get_worker_pool() == "pool"


@fault("NUM_CPU_THREADS", NUM_CPU_THREADS=4)
def it_splits_kernels(_):
    [call] = realize.compile_linear((Tensor.empty(1 << 22) + 1).schedule_linear()).src
    return call.src[0].arg.global_size[0] > 1


@fault("DEFAULT_FLOAT", "DEFAULT_INT", DEFAULT_FLOAT="float16", DEFAULT_INT="int16")
def the_callers_types_apply(name):
    return Tensor([1.0] if name == "DEFAULT_FLOAT" else [1]).dtype.itemsize == 2


@fault("ALLOW_DEVICE_USAGE", "JIT", "CAPTURING", "IMAGE", "FLOAT16", "NO_MEMORY_PLANNER")
def a_context_reaches_all_threads(name):
    with Context(**{name: 7}):
        return on_another_thread(lambda: getattr(helpers, name).value) == 7


@pytest.mark.parametrize("name", dict.fromkeys(map(name_of, patches.IN_SESSION)))
def test_tinygrad_still_needs_the_patch(name, monkeypatch):
    def shows():
        function, settings = FAULTS[name]
        with (
            Context(**settings),
            tiny.session(False),
            mock.patch.dict(kernels.schedules, clear=True),
            mock.patch.dict(kernels.programs, clear=True),
        ):
            return function(name)

    tiny.check_device("CPU")
    assert not shows(), "the patch does not work"
    monkeypatch.setattr(patches, "IN_SESSION", [patch for patch in patches.IN_SESSION if name_of(patch) != name])
    assert shows(), "tinygrad no longer needs this patch: remove it"


def test_another_thread_has_tinygrad_as_it_is_during_a_session():
    def observe():
        x = Tensor([math.inf], device="CPU", dtype="float32")
        difference = (x - x).contiguous().realize()
        return difference.item(), type(difference.uop.buffer._buf.meta), Tensor([1.0], device="CPU").dtype

    with Context(DEFAULT_FLOAT="float16", CACHELEVEL=0):
        with tiny.session():
            assert math.isnan(observe()[0])
            meanwhile = on_another_thread(observe)
        assert meanwhile == observe() == (0, mmap.mmap, dtypes.float16)


@pytest.fixture
def own_clang(tmp_path):
    """The environment of a user whose tinygrad has a clang of its own."""
    if sys.platform == "win32":
        pytest.skip("the stand-in for clang is a shell script")
    script = tmp_path / "clang"
    script.write_text(f'#!/bin/sh\nexec {shlex.join(clang())} "$@"\n')
    script.chmod(0o755)
    return {"CC": str(script), "DEV": "CPU", "CACHELEVEL": "0", "PARALLEL": "0", "FOLDER": str(tmp_path)}


SNAPSHOT = """
        import ctypes, sys, tinygrad.runtime.ops_cpu, tinygrad.runtime.support.compiler_cpu
        from inspect import getmembers_static
        from tinygrad import Tensor, TinyJit
        from tinygrad.helpers import ContextVar
        def snapshot():
            modules = [module for name, module in sys.modules.items() if name.startswith("tinygrad")]
            classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)
                       and not issubclass(value, ctypes.Structure)]  # tinygrad fills these in at their first use
            found = {(owner, name): value for owner in modules + classes for name, value in getmembers_static(owner)
                     if callable(value) or hasattr(value, "__get__") or isinstance(value, dict | list)}
            return found | {(part, key): value for key, setting in ContextVar._cache.items()
                            for part, value in enumerate([type(setting), setting.value])}
        def changed():
            now = snapshot()
            return sorted({name for (owner, name), value in before.items() if now[owner, name] is not value})
        before = snapshot()
        import onnxops
        os.chdir(os.environ["FOLDER"])
"""


def test_loading_and_running_leave_tinygrad_as_it_was(own_clang, tmp_path):
    """Det has no kernel of ours, so tinygrad generates one, and the Erf of a constant is folded by tinygrad."""
    nodes = [node("Erf", "w", "folded"), node("MatMul", "x folded", "product"), node("Det", "product")]
    onnx.save(make_model(nodes, {"x": normal(8, 2, 2)}, weights={"w": normal(2, 2)}), tmp_path / "model.onnx")
    in_new_process(
        SNAPSHOT
        + """
        import onnxops.ops, onnxops.tensors.tiny
        x = np.ones((8, 2, 2), "f")
        for jit in True, False:
            run = onnxops.load("model.onnx", jit=jit, cache=False)
            run.arrays([x])
            assert run([x])["y"].numpy().shape == (8,) and changed() == [], changed()
        run([Tensor(x)])
        assert changed() == ["_get_call_to_compile", "realize"], changed()
        """,
        **own_clang,
    )


@pytest.mark.parametrize("given", ["x", "Tensor(x).realize()"])
def test_a_slice_of_a_result_is_safe_and_the_callers_kernels_are_its_own(given, own_clang, tmp_path):
    onnx.save(make_model([node("Neg", "x")], {"x": normal(16)}), tmp_path / "model.onnx")
    in_new_process(
        SNAPSHOT
        + f"""
        from tinygrad import codegen
        def source(tensor):
            codegen.to_program_cache.clear()
            tensor.realize()
            return [program.src[2].arg for program in codegen.to_program_cache.values()]
        x = np.arange(16, dtype="f")
        own = source(Tensor(x).realize()[4:12].contiguous() * 2)
        assert "aligned(16)" in own[0], "tinygrad no longer assumes aligned vectors: remove that repair"
        y = onnxops.load("model.onnx")([{given}])["y"].realize()
        assert (y[1:9].contiguous() * 2).tolist() == (x[1:9] * -2).tolist()
        step = TinyJit(lambda y: y[1:9].contiguous() * 2)
        assert [step(y).tolist() for _ in range(3)] == [(x[1:9] * -2).tolist()] * 3
        assert source(Tensor(x).realize()[4:12].contiguous() * 2) == own
        """,
        **own_clang,
    )


def test_bfloat16_results_work_in_the_callers_kernels(own_clang):
    in_new_process(
        """
        import ml_dtypes
        from tinygrad import Device, Tensor, codegen
        from onnxops.tensors import tiny
        [call] = Tensor.empty(3, dtype="bfloat16").pad((0, 1)).contiguous().schedule_linear().src
        source = codegen.to_program(call.src[0], Device["CPU"].renderer).src[2].arg
        assert "__bf16" in source, "tinygrad no longer uses clang's bfloat16: remove that repair"
        x = tiny.adopt(np.array([1.5, -3, 0], ml_dtypes.bfloat16), "CPU")
        assert (x.pad((0, 1), value=2.5) * 2).tolist() == [3, -6, 0, 5]
        """,
        **own_clang,
    )


def test_a_load_lends_a_compiler_only_to_a_tinygrad_that_is_imported(tmp_path):
    onnx.save(make_model([node("Neg", "x")], {"x": normal(2)}), tmp_path / "model.onnx")
    environment = {"CC": "false", "DEV": "CPU", "CACHELEVEL": "0", "FOLDER": str(tmp_path)}
    in_new_process(
        SNAPSHOT
        + """
        onnxops.load("model.onnx", cache="cache").arrays([np.ones(2, "f")])
        assert changed() == ["_get_call_to_compile", "compile_cached", "get_worker_pool"], changed()
        """,
        **environment,
    )
    in_new_process(
        """
        import onnxops, pytest, subprocess
        os.chdir(os.environ["FOLDER"])
        onnxops.load("model.onnx", cache="cache")
        from tinygrad import Tensor
        with pytest.raises(subprocess.CalledProcessError):  # if not, tinygrad no longer needs our compiler
            (Tensor([1]) + 1).item()
        onnxops.load("model.onnx", cache="cache", device="CPU")
        assert (Tensor([1]) + 1).item() == 2
        """,
        **environment,
    )
