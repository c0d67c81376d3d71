"""Whole tabular and text pipelines, against onnxruntime: one plan, with Python only where strings and maps cross."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support import assert_same, by_onnxruntime, check, ints, make_model, node, normal
from support.ml import ML, floats, trees
from support.serving import python

import onnxops

OPSET = {"": 21, ML: 3}
TOWNS = ["Oslo", "Lomé", "", "Quito"]


def strings(*values):
    return np.array(values, object)


def table(rows, seed=0):
    rng = np.random.default_rng([rows, seed])
    return {
        "town": rng.choice(strings(*TOWNS, "unknown"), (rows, 1)),
        "size": rng.choice(strings("S", "M", "Oslo"), (rows, 1)),
        "age": np.where(rng.random((rows, 1)) < 0.3, np.nan, normal(rows, 1, seed=seed)),
    }


def pipeline(zeros=1):
    """As skl2onnx writes one: a missing town is filled in, the columns are encoded, and trees pick a named class."""
    classes = {"classlabels_strings": ["Oslo", "high", "low"]}
    nodes = [
        node("Equal", "town empty", "missing"),
        node("Where", "missing usual town", "filled"),
        node("OneHotEncoder", "filled", "hot", domain=ML, cats_strings=TOWNS[:2], zeros=zeros, name="towns"),
        node("Flatten", "hot", "flat"),
        node("LabelEncoder", "size", "rank", domain=ML, keys_strings=["S", "M"], values_floats=[-1.0, 1.0]),
        node("Imputer", "age", "known", domain=ML, imputed_value_floats=[0.5], replaced_value_float=np.nan),
        node("Scaler", "known", "scaled", domain=ML, offset=[0.1], scale=[2.0]),
        node("Concat", "flat rank scaled", "x", axis=1),
        node("TreeEnsembleClassifier", "x", "label p", domain=ML, **classes, **trees(3, "class", 3)),
        node("ZipMap", "p", "maps", domain=ML, **classes),
    ]
    constants = {"empty": strings(""), "usual": strings("Lomé")}
    return make_model(nodes, table(1), ["label", "maps"], constants, OPSET, dynamic=True)


def warmed(model, feeds):
    """A model whose next call like this one takes the shortest way."""
    run = onnxops.load(model)
    for _ in range(2):
        run.arrays(feeds)
    return run


def assert_right(run, model, feeds, given=None):
    assert_same(list(run.arrays(given or feeds).values()), by_onnxruntime(model, feeds))


def test_a_pipeline_is_one_plan_for_any_number_of_rows():
    run = check(pipeline(), *(table(rows, seed) for rows in (30, 1, 7) for seed in range(3)))
    assert run.report().compiles <= 1
    assert dict(run.report().placement) == {"compiled": 9, "host": 1}
    assert run.arrays(table(0))["maps"] == []


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        lambda a: a.astype(str) if a.dtype == object else a.astype(np.float64),
        lambda a: np.vectorize(str.encode, [object])(a) if a.dtype == object else a,
        lambda a: np.repeat(a, 2, 1)[:, :1],
    ],
    ids=["lists", "converted", "bytes", "strided"],
)
def test_repeated_calls_still_convert_their_inputs(form):
    run = warmed(model := pipeline(), table(5))
    for seed, rows in enumerate([5, 5, 5, 2, 5]):
        feeds = table(rows, seed)
        assert_right(run, model, feeds, {name: form(value) for name, value in feeds.items()})


def test_repeated_calls_still_check_their_inputs():
    run = warmed(model := pipeline(), table(2))
    with pytest.raises(onnxops.InputError, match="'size'.*not strings"):
        run.arrays(table(2) | {"size": strings(["S"], [None])})
    run = warmed(model, lists := {name: value.tolist() for name, value in table(2).items()})
    with pytest.raises(onnxops.InputError, match="'age'"):
        run.arrays(lists | {"age": [1.0, 2.0]})
    with pytest.raises(onnxops.NodeError, match="Concat"):
        run.arrays(lists | {"age": [[1.0]]})
    assert_right(run, model, table(2), lists)


def test_each_call_gives_new_objects_and_only_the_outputs_asked_for():
    run, feeds = warmed(model := pipeline(), table(3)), table(3)
    want = dict(zip(["label", "maps"], by_onnxruntime(model, feeds)))
    for names in [["maps"], ["label"], ["maps", "label"], None] * 3:
        got = run.arrays(feeds, outputs=names)
        assert list(got) == (names or list(want))
        for name, value in got.items():
            assert_same(value, want[name])
            value[0].clear() if name == "maps" else value.fill("spoilt")


@pytest.mark.parametrize("jit", [False, True])
def test_an_unknown_category_is_named(jit):
    run = onnxops.load(pipeline(zeros=0), jit=jit)
    for _ in range(3):
        with pytest.raises(onnxops.NodeError, match="towns.*'Bern' is not one of the categories"):
            run.arrays(table(2) | {"town": strings(["Oslo"], ["Bern"])})
        run.arrays(table(2) | {"town": strings(["Oslo"], [""])})


def test_new_string_weights_take_effect():
    (model := pipeline()).graph.output.add(name="hot")
    run = warmed(model, feeds := table(30))
    before = run.arrays(feeds)["hot"]
    run.update_weights({"empty": strings("unknown")})
    model.graph.initializer[0].string_data[0] = b"unknown"
    for _ in range(3):
        assert_right(run, model, feeds)
    assert (run.arrays(feeds)["hot"] != before).any()


@pytest.mark.parametrize("start", ["load(folder + '/m.onnx', cache=folder)", "load_compiled(folder + '/saved')"])
def test_a_warm_start_compiles_nothing_and_imports_no_op(start, tmp_path):
    onnx.save(model := pipeline(), tmp_path / "m.onnx")
    run = onnxops.load(tmp_path / "m.onnx", cache=tmp_path)
    run.arrays(table(4))
    run.save(tmp_path / "saved")
    (file := tmp_path / "values").write_bytes(pickle.dumps(table(9)))
    printed = python(
        f"import pathlib, pickle, sys, onnxops; folder = sys.argv[1]; run = onnxops.{start}; "
        "file = pathlib.Path(folder, 'values'); "
        "file.write_bytes(pickle.dumps(run.arrays(pickle.loads(file.read_bytes())))); "
        "print(run.report().compiles, {'tinygrad', 'onnx', 'onnxops.ops'} & set(sys.modules))",
        tmp_path,
        ONNXOPS_CC="/no/compiler",
    )
    assert printed.split() == ["0", "set()"]
    assert_same(list(pickle.loads(file.read_bytes()).values()), by_onnxruntime(model, table(9)))


def test_strings_that_the_graph_does_not_list_stay_apart():
    nodes = [
        node("Equal", "a b", "same"),
        node("Concat", "a b", "both", axis=0),
        node("Where", "same a other", "chosen"),
        node("LabelEncoder", "both", "renamed", domain=ML, keys_strings=["x"], values_strings=["other"]),
        node("StringConcat", "renamed other", "joined"),
        node("LabelEncoder", "joined", "code", domain=ML, keys_strings=["otherother"], values_int64s=[7]),
    ]
    feeds = {"a": strings("p", "x", "q", "other"), "b": strings("r", "x", "q", "x")}
    outputs = ["same", "both", "chosen", "renamed", "code"]
    check(make_model(nodes, feeds, outputs, {"other": strings("other")}, OPSET), *[feeds] * 3)


def test_strings_in_a_branch():
    def branch(name, keys):
        look_up = node("LabelEncoder", "x", f"{name}_", domain=ML, keys_strings=keys, values_strings=[name, "b"])
        code = node("LabelEncoder", f"{name}_", name, domain=ML, keys_strings=["b", name], values_int64s=[1, 2])
        return helper.make_graph([look_up, code], name, [], [helper.make_tensor_value_info(name, 7, None)])

    nodes = [
        node("LabelEncoder", "x", "outer", domain=ML, keys_strings=["c", "a"], values_int64s=[10, 20]),
        node("If", "flag", "inner", then_branch=branch("yes", ["a", "b"]), else_branch=branch("no", ["c", "a"])),
        node("Add", "outer inner"),
    ]
    feeds = [{"x": strings("a", "b", "c", "d"), "flag": np.array(flag)} for flag in (True, True, False, True, False)]
    check(make_model(nodes, feeds[0], opset=OPSET), *feeds)


def test_texts_of_any_length_share_a_plan():
    grams = {"pool_strings": ["ab", "cd", "é", "ab", "cd"], "ngram_counts": [0, 3], "ngram_indexes": [2, 0, 3, 1]}
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    cutting = {"mark": 0, "mincharnum": 1, "pad_value": "#", "separators": [" ", ","]}
    nodes = [
        node("Tokenizer", "x", "words", domain="com.microsoft", **cutting),
        node("TfIdfVectorizer", "words", "counts", mode="TFIDF", weights=floats(4), **grams, **lengths),
        node("LinearRegressor", "counts", domain=ML, coefficients=floats(4, 1)),
    ]
    rng = np.random.default_rng(0)
    texts = [[" ".join(rng.choice(["ab", "cd", "é,", "x"], count)) for _ in range(3)] for count in (9, 5, 20, 9, 3)]
    feeds = [{"x": strings(*three)} for three in texts]
    assert check(make_model(nodes, feeds[0], opset=OPSET | {"com.microsoft": 1}), *feeds).report().compiles <= 1


def test_a_map_of_features():
    nodes = [
        node("DictVectorizer", "x", "row", domain=ML, string_vocabulary=["a", "b", "c"]),
        node("LinearRegressor", "row", domain=ML, coefficients=[1.0, 10.0, 100.0]),
    ]
    model = make_model(nodes, {}, opset=OPSET)
    kind = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    model.graph.input.append(helper.make_value_info("x", kind))
    run = check(model, *({"x": x} for x in [{"a": 1.0}, {"c": 2.0, "z": 5.0}, {"b": 3.0, "a": 4.0}]))
    with pytest.raises(onnxops.InputError):
        run.arrays({"x": {1: 1.0}})


def test_many_keys():
    keys = np.random.default_rng(0).permutation(np.append(np.arange(-900, 900, 3), [-(2**63), 2**63 - 1]))
    attrs = {"keys_int64s": keys.tolist(), "values_int64s": list(range(len(keys)))}
    feeds = [{"x": np.append(np.arange(-2500, 2501), keys)}, {"x": ints(3)}]
    check(make_model([node("LabelEncoder", "x", domain=ML, **attrs)], feeds[0], opset=OPSET, dynamic=True), *feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_trees_at_the_edges_of_their_tests(dtype):
    edges = np.float32([-np.inf, -1, -1e-45, -0.0, 0, 1e-45, 0.1, np.inf])
    attrs, rng = trees(1, "target", 2), np.random.default_rng(0)
    attrs["nodes_values"] = rng.choice(edges, 45).tolist()
    values = np.concatenate([edges, np.nextafter(edges.astype(dtype), 1), [np.nan, -np.nan, 0.1]]).astype(dtype)
    feeds = [{"x": rng.choice(values, (rows, 4))} for rows in (3001, 1, 8)]
    forest = node("TreeEnsembleRegressor", "x", domain=ML, n_targets=2, **attrs)
    run = check(make_model([forest], feeds[0], opset=OPSET, dynamic=True), *feeds)
    alone = [run.arrays({"x": row[None]})["y"][0] for row in feeds[0]["x"][:50]]
    np.testing.assert_array_equal(alone, run.arrays(feeds[0])["y"][:50])


def test_trees_on_constants_are_saved(tmp_path):
    nodes = [
        node("TreeEnsembleRegressor", "w", "base", domain=ML, n_targets=1, **trees(0, "target", 1)),
        node("Add", "base x"),
    ]
    model = make_model(nodes, feeds := {"x": normal(3, 1)}, weights={"w": normal(3, 4)}, opset=OPSET)
    check(model, feeds).save(tmp_path / "saved")
    assert_right(onnxops.load_compiled(tmp_path / "saved"), model, feeds)


def test_support_vectors_are_one_plan_for_any_number_of_rows():
    kernel = {"kernel_type": "RBF", "kernel_params": [0.3, 0.0, 0.0], "support_vectors": floats(18)}
    duels = {"coefficients": floats(12), "rho": floats(3), "prob_a": floats(3, 1), "prob_b": floats(3, 2)}
    classes = {"classlabels_strings": ["a", "b", "c"], "vectors_per_class": [3, 1, 2]}
    feeds = [{"x": normal(rows, 3)} for rows in (200, 1, 2, 9, 17)]
    svm = node("SVMClassifier", "x", "label p", domain=ML, **kernel, **duels, **classes)
    report = check(
        make_model([svm], feeds[0], ["label", "p"], opset=OPSET, dynamic=True), *feeds, paths=["compiled"]
    ).report()
    assert report.compiles <= 1 and report.placement == {"compiled": 1}
