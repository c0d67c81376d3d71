"""What a device is good at, and a product for OpenCL on a CPU, where tinygrad's kernels leave the vector units idle."""

from __future__ import annotations

import ctypes
import functools

import numpy as np
from tinygrad import Device, Tensor, UOp, dtypes, helpers
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo

from .tensors import to_tensor

PANEL, _ROWS = 16, 6  # a tile of sums: twelve of AVX2's sixteen registers
_NAME = "panel_product"
_WEIGHTS = {  # their type in OpenCL, and how a row of a panel is read
    dtypes.float32: ("float", "vload16(0, w)"),
    dtypes.float16: ("half", "vload_half16(0, w)"),
    dtypes.bfloat16: ("ushort", "as_float16(convert_uint16(vload16(0, w)) << 16)"),
}


@functools.cache
def is_processor(device: str) -> bool:
    """Whether it is OpenCL on a CPU, where a work item is a loop with vector registers, and not one lane of many."""
    if device.partition(":")[0] != "CL":
        return False
    from tinygrad.runtime.autogen import opencl as cl

    kind, handle = ctypes.c_uint64(), Device[device].cl_dev  # type: ignore[attr-defined]
    cl.clGetDeviceInfo(handle, cl.CL_DEVICE_TYPE, ctypes.sizeof(kind), ctypes.byref(kind), None)
    return bool(kind.value & cl.CL_DEVICE_TYPE_CPU)


def uses_images() -> bool:
    """Whether tinygrad stores the factors of each product by itself, as images."""
    return bool(helpers.IMAGE)


def has_tensor_cores(device: str, dtype: np.dtype) -> bool:
    """Whether it has any that multiply `dtype`, and sum in float32."""
    types = getattr(dtypes, dtype.name), dtypes.float32
    return any((cores.dtype_in, cores.dtype_out) == types for cores in Device[device].renderer.tensor_cores)


def panel_product(x: Tensor, w: Tensor, starts: np.ndarray, runs: np.ndarray) -> Tensor:
    """A matrix in float32 times `w`, which is [panels, inner, PANEL]. Row i of that matrix is runs of equal length in
    the flattened `x`, one at each of `starts[i] + runs`. The sizes are data, so one kernel serves every layer."""
    device, (panels, inner, _), rows = str(w.device), map(int, w.shape), len(starts)
    table = np.concatenate([[rows, panels, len(runs), inner // len(runs)], runs, starts]).astype(np.int64)
    y = UOp.new_buffer(device, rows * panels * PANEL, dtypes.float32)
    args = [y, *(value.contiguous().uop for value in (x, w, to_tensor(table, device)))]
    buffers = [UOp.placeholder((arg.max_numel(),), arg.dtype, slot, device=device) for slot, arg in enumerate(args)]
    sink, grid = UOp.sink(*buffers, arg=KernelInfo(_NAME)), (-(-rows // _ROWS), panels, 1)
    info = ProgramInfo(_NAME, grid, (1, 1, 1), (), (0, 1, 2, 3), (0,), (1, 2, 3), Device[device].renderer.target)
    parts = sink, UOp(Ops.LINEAR, src=(*buffers, sink)), UOp(Ops.SOURCE, arg=_source(*_WEIGHTS[w.dtype]))
    return Tensor(y.after(UOp(Ops.PROGRAM, src=parts, arg=info).call(*args))).reshape(rows, panels * PANEL)


def _source(weight: str, load: str) -> str:
    def each(line: str) -> str:
        return " ".join(line.replace("#", str(row)) for row in range(_ROWS))

    return f"""#pragma clang diagnostic ignored "-Wpsabi"
__kernel void {_NAME}(__global float *y, __global float *x, __global {weight} *w, __global long *table) {{
  long rows = table[0], panels = table[1], count = table[2], length = table[3];
  __global long *runs = table + 4, *starts = runs + count;
  long first = get_group_id(0) * {_ROWS}, panel = get_group_id(1);
  w += panel * count * length * {PANEL};
  {each("float16 sum# = 0; __global float *x# = x + starts[min(first + #, rows - 1)];")}
  for (long run = 0; run < count; run++)
    for (long k = runs[run], end = k + length; k < end; k++, w += {PANEL}) {{
      float16 weights = {load};
      {each("sum# += x#[k] * weights;")}
    }}
  {each("if (first + # < rows) vstore16(sum#, (first + #) * panels + panel, y);")}
}}"""
