"""What foreign.py checks first on another system: the demo, and files that were saved on this one."""

import os
import re
import runpy
from pathlib import Path

import pytest
from support import assert_same
from support.cases import CASES, SAVED, TOLERANCES, read_tensors

import onnxops

pytestmark = pytest.mark.skipif(not os.environ.get("TEST_SAVED"), reason="foreign.py runs it")


def test_the_demo(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/demo.py"), run_name="__main__")
    right, count = map(int, re.search(r"(\d+) of (\d+) digits are right", capsys.readouterr().out).groups())
    assert right >= 0.95 * count


@pytest.mark.parametrize("name", SAVED)
def test_a_file_that_was_saved_on_x86_linux(name):
    run = onnxops.load_compiled(Path(os.environ["TEST_SAVED"], name))
    got = run.arrays(read_tensors(CASES / name, "test_data_set_0/input_*.pb"))
    for output, want in read_tensors(CASES / name, "test_data_set_0/output_*.pb").items():
        assert_same(got[output], want, *TOLERANCES.get(want.dtype.name, ()))
    assert run.report().compiles
