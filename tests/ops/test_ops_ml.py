"""ai.onnx.ml, against onnxruntime."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import check, check_op, ints, make_model, node, normal
from support.ml import ML, floats, trees

import onnxops

TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"]
WORDS = np.array([["a", "b"], ["z", "a"]], object)


def check_ml(op, *inputs, version=3, **options):
    return check_op(op, *inputs, domain=ML, opset={"": 21, ML: version}, **options)


@pytest.mark.parametrize(
    "op, x, attrs",
    [
        ("Scaler", ints(1, 2, 3, 4).reshape(2, 2), {"offset": [0.5, 1.0], "scale": [2.0, 3.0]}),
        ("Binarizer", normal(2, 3), {"threshold": 0.3}),
        (
            "Imputer",
            np.float32([[np.nan, 1], [2, np.nan]]),
            {"imputed_value_floats": [7.0, 8.0], "replaced_value_float": np.nan},
        ),
        ("Imputer", ints(0, 1, -1), {"imputed_value_int64s": [9], "replaced_value_int64": -1}),
        *[("Normalizer", np.float32([[1, -2], [0, 0], [-3, -1]]), {"norm": norm}) for norm in ["MAX", "L1", "L2"]],
        ("OneHotEncoder", WORDS, {"cats_strings": ["b", "a"]}),
        ("OneHotEncoder", np.float32([1, 5]), {"cats_int64s": [5, 1, 2], "zeros": 0}),
        ("CategoryMapper", WORDS, {"cats_strings": ["b", "a"], "cats_int64s": [4, 2]}),
        ("CategoryMapper", ints(2, 3), {"cats_strings": ["b", "a"], "cats_int64s": [4, 2], "default_string": "?"}),
        (
            "LabelEncoder",
            np.float32([np.nan, 0.1, 2]),
            {"keys_floats": [0.1, np.nan], "values_int64s": [1, 2], "version": 4},
        ),
        ("LabelEncoder", WORDS, {"keys_strings": ["a"], "values_floats": [0.5], "default_float": 3.0}),
        ("LabelEncoder", ints(1, 2), {"classes_strings": ["a", "b"], "version": 1}),
        ("ZipMap", normal(3, 2), {"classlabels_int64s": [2, 7]}),
        ("LinearRegressor", normal(4, 3), {"coefficients": floats(6), "intercepts": floats(2), "targets": 2}),
    ],
)
def test_features(op, x, attrs):
    check_ml(op, x, second={0: x.repeat(2, 0)} if op == "Imputer" else None, **attrs)


@pytest.mark.thorough
def test_ops_with_several_inputs():
    check_ml("ArrayFeatureExtractor", normal(4), ints(3, 0).reshape(2, 1))
    check_ml("ArrayFeatureExtractor", WORDS, ints(1))
    check_ml("FeatureVectorizer", normal(2, 3), normal(2, 1), inputdimensions=[2, 2])


@pytest.mark.parametrize(
    "op, attrs, want",
    [
        ("DictVectorizer", {"int64_vocabulary": [3, 0, 1]}, np.float32([[2.5, 0, -1]])),
        ("CastMap", {}, np.float32([[-1, 2.5]])),
        ("CastMap", {"cast_to": "TO_INT64", "map_form": "SPARSE", "max_map": 4}, ints(0, -1, 0, 2)[None]),
    ],
)
def test_maps(op, attrs, want):
    model = make_model([node(op, "x", domain=ML, **attrs)], {})
    kind = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.input.append(helper.make_value_info("x", kind))
    check(model, {"x": {3: np.float32(2.5), 1: np.float32(-1)}}, oracle=[want])


@pytest.mark.parametrize("count, transform", [(1, "NONE"), (1, "LOGISTIC"), (2, "LOGISTIC"), (3, "SOFTMAX")])
def test_linear_classifier(count, transform):
    labels = {"classlabels_strings": ["n", "y"]} if count == 2 else {"classlabels_ints": [4, 8, 6][: max(count, 2)]}
    check_ml(
        "LinearClassifier",
        normal(50, 5),
        outputs=2,
        coefficients=floats(5 * count),
        intercepts=floats(count),
        post_transform=transform,
        **labels,
    )


def test_many_support_vectors_and_infinite_features():
    x, count = normal(9, 3), 1100
    x[1, 0], x[2, 1:] = np.inf, -np.inf
    shared = {"kernel_type": "RBF", "kernel_params": [2.0, 0.0, 0.0], "support_vectors": floats(3 * count)}
    check_ml("SVMRegressor", x, n_supports=count, coefficients=floats(count, 1), rho=[0.2], **shared)
    classes = {"classlabels_ints": [1, 2, 3], "vectors_per_class": [600, 0, 500]}
    check_ml("SVMClassifier", x, outputs=2, coefficients=floats(2 * count, 1), rho=floats(3), **classes, **shared)


@pytest.mark.parametrize("kernel", ["LINEAR", "POLY", "RBF", "SIGMOID"])
@pytest.mark.parametrize("classes, probabilities", [(2, False), (2, True), (4, False), (4, True)])
def test_support_vectors(kernel, classes, probabilities):
    pairs, count = classes * (classes - 1) // 2, 2 * classes
    shared = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0], "support_vectors": floats(3 * count)}
    scaling = {"prob_a": floats(pairs, 1), "prob_b": floats(pairs, 2)} if probabilities else {}
    check_ml(
        "SVMClassifier",
        normal(9, 3),
        outputs=2,
        classlabels_ints=list(range(3, 3 + classes)),
        rho=floats(pairs),
        vectors_per_class=[2] * classes,
        coefficients=floats((classes - 1) * count),
        **scaling,
        **shared,
    )
    check_ml(
        "SVMRegressor",
        normal(9, 3),
        n_supports=count,
        coefficients=floats(count),
        rho=[0.2],
        one_class=int(probabilities),
        **shared,
    )


ROWS = np.where(normal(40, 4, seed=1) > 1, np.nan, normal(40, 4).round())


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
@pytest.mark.parametrize("targets, transform", [(1, "NONE"), (1, "LOGISTIC"), (3, "SOFTMAX")])
def test_tree_regressor(aggregate, targets, transform):
    check_ml(
        "TreeEnsembleRegressor",
        ROWS,
        n_targets=targets,
        aggregate_function=aggregate,
        post_transform=transform,
        base_values=floats(targets),
        **trees(targets, "target", targets),
    )


def test_probit():
    check_ml("TreeEnsembleRegressor", ROWS, n_targets=1, post_transform="PROBIT", atol=1e-3, **trees(0, "target", 1, 0))


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("scores, low, base", [(1, 0, None), (1, -1, None), (1, -1, [0.1]), (3, -1, [0.1, 0.0, 0.2])])
def test_tree_classifier(transform, scores, low, base):
    labels = {"classlabels_strings": ["a", "b"]} if low == 0 else {"classlabels_int64s": [4, 8, 6][: max(scores, 2)]}
    check_ml(
        "TreeEnsembleClassifier",
        ROWS,
        outputs=2,
        post_transform=transform,
        base_values=base,
        **labels,
        **trees(scores, "class", scores, low),
    )


def test_tree_ensemble_with_sets():
    tensors = {
        "nodes_modes": np.uint8([6, 0, 6]),
        "nodes_splits": np.zeros(3),
        "leaf_weights": np.arange(1.0, 5),
        "membership_values": np.array([1, -1, np.nan, 0, np.nan]),
    }
    check_ml(
        "TreeEnsemble",
        ROWS.astype(np.float64),
        version=5,
        n_targets=2,
        tree_roots=[0],
        nodes_featureids=[0, 1, 2],
        nodes_truenodeids=[1, 0, 2],
        nodes_trueleafs=[0, 1, 1],
        nodes_falsenodeids=[2, 1, 3],
        nodes_falseleafs=[0, 1, 1],
        leaf_targetids=[0, 1, 0, 1],
        **{name: numpy_helper.from_array(value) for name, value in tensors.items()},
    )


@pytest.mark.parametrize(
    "name, value, message",
    [
        ("nodes_truenodeids", 0, "cycle"),
        ("nodes_falsenodeids", 99, "node 99, which tree 0 lacks"),
        ("nodes_featureids", 4, "read 5 features"),
        ("nodes_featureids", -1, "out of range"),
        ("target_ids", 1, "out of range"),
        ("nodes_modes", "BRANCH", "unknown"),
        ("nodes_nodeids", 0, "id of its own"),
    ],
)
def test_a_bad_tree_is_an_error(name, value, message):
    attrs = trees(0, "target", 1)
    attrs[name][1] = value
    with pytest.raises(onnxops.OnnxError, match=message):
        check_ml("TreeEnsembleRegressor", ROWS, n_targets=1, oracle=[], **attrs)
