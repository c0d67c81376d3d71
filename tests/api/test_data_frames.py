"""A data frame as a call's inputs."""

import numpy as np
import onnx.parser
import pytest

import onnxops

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
g (float[n, 1] age, float[n, 1] fare, string[n] name) => (float[n, 1] y, string[n] same) {
    y = Sub(fare, age)
    same = Identity(name)
}""")
COLUMNS = {"fare": [10.0, 20.0], "unused": [None, "b"], "age": [1, 2], "name": ["a", "b"]}


class Frame:
    """All that onnxops asks of one, for where pandas is not installed."""

    def __init__(self, columns):
        self.columns = columns

    def __getitem__(self, name):
        return self.columns[name]


@pytest.fixture(params=["plain", "pandas"])
def frame(request):
    return Frame if request.param == "plain" else pytest.importorskip("pandas").DataFrame


def test_each_kind_of_call_takes_columns_by_name(frame):
    run, table = onnxops.load(MODEL), frame(COLUMNS)
    for call in run, run.arrays, run.frozen, run.stream({}), onnxops.load(MODEL, jit=False).arrays:
        results = call(table)
        assert results["y"].tolist() == [[9], [18]] and results["same"].tolist() == ["a", "b"]
    assert run.compile(table).submit(table).result()["y"].tolist() == [[9], [18]]
    assert onnxops.validate(MODEL, table)


def test_a_missing_column_or_text_is_refused(frame):
    run = onnxops.load(MODEL)
    with pytest.raises(onnxops.InputError, match="missing input 'age'"):
        run.arrays(frame({"fare": [1.0], "name": ["a"]}))
    with pytest.raises(onnxops.InputError, match="'name'"):
        run.arrays(frame(COLUMNS | {"name": ["a", np.nan]}))
