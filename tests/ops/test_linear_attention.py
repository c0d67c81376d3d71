"""LinearAttention's optional inputs and outputs, in onnxruntime's domain and in the standard one."""

import numpy as np
import pytest
from support import DEVICE, by_reference, check, make_model, node, normal
from support.linear_attention import attention, feeds
from support.older import needs_new_onnx

import onnxops


def test_no_past_a_scale_and_halves():
    given = {name: feeds(3, dtype=np.float16)[name] for name in "qkv"}
    check(attention(given, update_rule="linear", scale=0.5, chunk_size=2), given, paths=["compiled"])


@needs_new_onnx
def test_the_standard_op_has_the_kernel_and_keeps_a_wider_state():
    given = feeds(9, dtype=np.float16) | {"past": feeds(9)["past"]}
    report = check(attention(given, domain=""), given, oracle=by_reference, paths=["compiled"]).report()
    assert DEVICE or report.placement == {"compiled": 1}


@needs_new_onnx
def test_value_heads_and_the_state_after_each_token():
    given, outputs = feeds(3, (2, 2, 4)), ["y", "present", "states"]
    step = node("LinearAttention", list(given), outputs, q_num_heads=2, kv_num_heads=2, v_num_heads=4)
    check(make_model([step], given, outputs, opset=29), given, oracle=by_reference)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"past": normal(1, 2, 5, 19)}, "past_state must"),
        ({"decay": normal(2, 3, 4)}, "decay must"),
        ({"k": normal(2, 3, 15)}, "cannot match the heads"),
        ({"v": normal(2, 4, 38)}, "value must"),
        ({"beta": None}, "lacks its decay or beta"),
    ],
)
def test_what_does_not_fit_is_refused(change, message):
    given = {name: array for name, array in (feeds(3) | change).items() if array is not None}
    with pytest.raises(onnxops.NodeError, match=message):
        onnxops.load(attention(given), device=DEVICE).arrays(given)
