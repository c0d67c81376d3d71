"""A host program's variables, which tinygrad would read as its own."""

import onnx
from support.serving import layer, python

SCRIPT = """
import os, sys, onnxops
getenv, x = os.getenv, [[1.0] * 8]
compiled, walked = (onnxops.load(sys.argv[1], jit=jit, cache=False)([x])["y"] for jit in (True, False))
assert abs(compiled.numpy() - (walked + 0.0).numpy()).max() < 1e-5 and os.getenv is getenv
from tinygrad.helpers import JIT_BATCH_SIZE
print(os.environ["DEBUG"], JIT_BATCH_SIZE.value)
"""


def test_variables_that_are_no_numbers_are_left_to_the_host(tmp_path):
    onnx.save(layer(), path := tmp_path / "m.onnx")
    at_import = {"DEBUG": "true", "IMAGE": "app:latest", "PROFILE": "prod", "TYPED": "yes", "JIT": "", "DEV": "true"}
    later = {"MV": "/bin/mv", "THREADS": "auto", "PYTHON": "/usr/bin/python3", "CPU": "x86"}
    assert python(SCRIPT, path, **at_import, **later, JIT_BATCH_SIZE="7") == "true 7"
