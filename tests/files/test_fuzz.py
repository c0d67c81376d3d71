"""A brief run of the fuzzer. `make fuzz` runs it at length."""

import pytest

from devtools.fuzz import fuzz


@pytest.mark.slow
@pytest.mark.parametrize(("target", "count"), [("load", 1000), ("walk", 60), ("compiled", 30), ("container", 8)])
def test_mutants_give_a_result_or_an_onnx_error(target, count):
    outcomes = fuzz(range(count), [target])
    assert not outcomes["fault"]
    assert outcomes["ModelError"]
    assert outcomes["result"] or target == "container"
