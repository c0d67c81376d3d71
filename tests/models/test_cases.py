"""One small model for each kind of fault that ONNX runners are known to have: see tests/cases/README.md."""

import pytest
from support import DEVICE, PATHS, assert_same
from support.cases import KINDS, TOLERANCES, read_tensors

import onnxops


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)
def test_case(kind, path):
    run = onnxops.load(kind / "model.onnx", jit=PATHS[path], device=DEVICE)
    data_sets = sorted(kind.glob("test_data_set_*"), key=lambda folder: int(folder.name.rpartition("_")[2]))
    assert data_sets
    for folder in data_sets:
        got, want = run.arrays(read_tensors(folder, "input_*.pb")), read_tensors(folder, "output_*.pb")
        assert got.keys() == want.keys()
        for name, array in want.items():
            assert_same(got[name], array, *TOLERANCES.get(array.dtype.name, ()), what=f"{name} of {folder.name}")
