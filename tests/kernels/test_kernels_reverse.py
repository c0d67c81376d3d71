"""ReverseSequence on the compiled path."""

import pytest
from support import check, ints, make_model, node, normal

import onnxops


@pytest.mark.parametrize("time_axis", [0, 1])
def test_one_plan_reverses_any_lengths(time_axis):
    feeds = [
        {"x": normal(steps, len(lengths), 7).swapaxes(0, time_axis), "n": ints(*lengths)}
        for steps, lengths in [(5, (5, 0, 2)), (9, (1, 9, 4, 8))]
    ]
    model = make_model(
        [node("ReverseSequence", "x n", time_axis=time_axis, batch_axis=1 - time_axis)], feeds[0], dynamic=True
    )
    run = check(model, *feeds, paths=["compiled"])
    assert run.report().compiles <= 1
    for length in -1, 6:
        with pytest.raises(onnxops.NodeError, match="out of range"):
            run.arrays(feeds[0] | {"n": ints(1, length, 2)})
