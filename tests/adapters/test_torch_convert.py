"""`onnxops.torch.convert` gives a module that works as torch's own do."""

import copy
import io
import pickle
import warnings

import numpy as np
import onnx
import pytest
from support import assert_same, by_onnxruntime, ints, make_model, node, normal
from support.frameworks import in_torch
from support.texts import parsed

import onnxops

pytestmark = pytest.mark.embed


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    return torch


def exported(torch, module, inputs, axes, opset=17):
    """With every weight under its own name."""
    file, names = io.BytesIO(), [f"input{at}" for at in range(len(inputs))]
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            module.eval(),
            inputs,
            file,
            dynamo=False,
            do_constant_folding=False,
            opset_version=opset,
            input_names=names,
            dynamic_axes=dict.fromkeys(names, axes),
            training=torch.onnx.TrainingMode.PRESERVE,
        )
    return onnx.load_from_string(file.getvalue())


def randomised(torch, module):
    """The exporter merges weights that are equal."""
    with torch.no_grad():
        for tensor in module.state_dict().values():
            tensor += torch.rand_like(tensor) / 10 if tensor.is_floating_point() else 0
    return module


def image_model(torch):
    nn = torch.nn
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)
    original = randomised(torch, nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 4)))
    make = lambda batch=2, size=12: (torch.randn(batch, 3, size, size),)  # noqa: E731
    return original, exported(torch, original, make(), {0: "batch", 2: "size", 3: "size"}), make


def text_model(torch, opset=14):
    """Before opset 17, the norm and the GELU are spelled out."""
    nn = torch.nn

    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.places = nn.Embedding(50, 16), nn.Embedding(64, 16)
            self.heads, self.norm, self.last = nn.Linear(16, 48), nn.LayerNorm(16), nn.Linear(16, 4)

        def forward(self, tokens):
            batch, length = tokens.shape
            x = self.words(tokens) + self.places(torch.arange(length)).expand(batch, -1, -1)
            q, k, v = self.heads(x).reshape(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
            mask = (tokens == 0).float()[:, None, None] * torch.finfo(torch.float32).min + torch.zeros(length, length)
            mixed = ((q @ k.transpose(2, 3) + mask).softmax(-1) @ v).transpose(1, 2).reshape(batch, length, 16)
            return self.last(nn.functional.gelu(self.norm(x + mixed)))

    original = randomised(torch, Encoder())
    make = lambda batch=2, size=12: (torch.randint(1, 50, (batch, size)),)  # noqa: E731
    return original, exported(torch, original, make(), {0: "batch", 1: "size"}, opset), make


@pytest.fixture(params=[image_model, text_model])
def pair(request, torch):
    """torch's module, ours, and a maker of inputs."""
    original, model, make = request.param(torch)
    return original, onnxops.torch.convert(model), make


def losses(torch, module, batches):
    optimiser, found = torch.optim.SGD(module.parameters(), lr=0.1), []
    for inputs in batches:
        optimiser.zero_grad()
        found.append((module(*inputs) - 1).square().mean())
        found[-1].backward()
        optimiser.step()
    return found


@pytest.mark.parametrize("build", [image_model, text_model])
def test_training_gives_torchs_losses_and_a_model_for_onnxruntime(torch, build):
    original, model, make = build(torch)
    module, batches = onnxops.torch.convert(model), [make() for _ in range(5)]
    assert not module.training and dict(module.named_parameters()).keys() == dict(original.named_parameters()).keys()
    torch.testing.assert_close(losses(torch, module, batches), losses(torch, original, batches))
    run, (x,) = onnxops.load(model), make(3, 9)
    run.update_weights(module.weights)
    assert_same(by_onnxruntime(run.to_onnx(), {"input0": x.numpy()}), [original(x).detach().numpy()])


def test_copies_and_state_dicts_hold_the_current_weights(torch, pair):
    original, module, make = pair
    inputs = make()
    module.load_state_dict({name: randomised(torch, original).state_dict()[name] for name in module.state_dict()})
    module.load_state_dict({name: original.state_dict()[name] for name in module.state_dict()})
    copies = copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    randomised(torch, module)
    for other in copies:
        torch.testing.assert_close(other(*inputs), original(*inputs))


@pytest.mark.parametrize(("name", "tolerance"), [("float64", 1e-7), ("float16", 2e-2), ("bfloat16", 1e-1)])
def test_to_changes_the_type_of_everything(torch, pair, name, tolerance):
    original, module, make = pair
    dtype, (x,) = getattr(torch, name), make()
    y = module.to(dtype)(x.to(dtype) if x.is_floating_point() else x)
    want = original.double()(x.double() if x.is_floating_point() else x)
    assert y.dtype == dtype
    torch.testing.assert_close(y.double(), want, atol=tolerance, rtol=tolerance)


def test_half_keeps_a_large_constant_mask_finite(torch):
    fill = onnx.numpy_helper.from_array(np.full(99, np.finfo(np.float32).min))
    nodes = [node("Constant", [], ["fill"], value=fill), node("Mul", ["x", "fill"])]
    module = onnxops.torch.convert(make_model(nodes, {"x": normal(99)}))
    assert (module.half()(torch.zeros(99).half()) == 0).all()


def scaled_and_shifted():
    nodes = [node("Constant", [], ["c"], value=onnx.numpy_helper.from_array(normal(99))), node("Mul", "x c", "p")]
    return make_model([*nodes, node("Add", "p w")], {"x": normal(99)}, weights={"w": normal(99, seed=1)})


def test_a_large_constant_survives_to_empty(torch):
    module, other = (onnxops.torch.convert(scaled_and_shifted()) for _ in range(2))
    other.half().to("meta").to_empty(device="cpu").float().load_state_dict(module.state_dict())
    assert_same(other(torch.ones(99)).detach().numpy(), normal(99) + normal(99, seed=1))


def test_the_model_follows_weights_that_were_cast_outside_it(torch):
    module = onnxops.torch.convert(scaled_and_shifted())
    y = torch.func.functional_call(module, {"w": module.w.double()}, torch.ones(99).double())
    assert_same(y.detach().numpy(), np.float64(normal(99)) + normal(99, seed=1))


def test_autocast_works_as_on_torchs_module(torch, pair):
    original, module, make = pair
    inputs = make()
    with torch.autocast("cpu", torch.bfloat16):
        y, want = module(*inputs), original(*inputs)
    torch.testing.assert_close(y, want, atol=5e-2, rtol=5e-2)
    y.float().sum().backward()
    assert all(x.grad.dtype == torch.float32 for x in module.parameters())


def test_the_meta_device_gives_shapes(torch, pair):
    original, module, make = pair
    (x,) = make(5, 7)
    y = module.to("meta")(x.to("meta"))
    assert y.is_meta and y.shape == original(x).shape


def test_vmap_gives_gradients_for_each_sample(torch, pair):
    original, module, make = pair

    def per_sample(module):
        def loss(weights, x):
            return torch.func.functional_call(module, weights, (x[None],)).square().sum()

        return torch.vmap(torch.func.grad(loss), (None, 0))(dict(module.named_parameters()), *inputs)

    inputs = make(3)
    torch.testing.assert_close(per_sample(module), per_sample(original), atol=1e-4, rtol=1e-4)


def test_torch_compile_makes_one_graph_for_all_sizes(torch, pair):
    (original, module, make), graphs = pair, []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=counting)
    batches = [make(2, 12), make(5, 20), make(4, 33)]
    torch.testing.assert_close(losses(torch, compiled, batches), losses(torch, original, batches))
    assert len(graphs) == 1


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_keeps_sizes_open(torch, pair, strict):
    original, module, make = pair
    inputs, dynamic = make(), torch.export.Dim.DYNAMIC
    axes = {0: dynamic, 1: dynamic} if inputs[0].ndim == 2 else {0: dynamic, 2: dynamic, 3: dynamic}
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, inputs, dynamic_shapes=(axes,), strict=strict), file)
    inputs = make(5, 21)
    torch.testing.assert_close(torch.export.load(io.BytesIO(file.getvalue())).module()(*inputs), original(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export_takes_dynamic_shapes_by_the_inputs_names(torch, strict):
    model = parsed("(float[N] x, float[N] mask) => (float[] y)", "y = Sub(x, mask)")
    (a, b), axes = torch.randn(2, 5), {0: torch.export.Dim("n")}
    module, sample = copy.deepcopy(onnxops.torch.convert(model)), ((torch.ones(3),), {"mask": torch.ones(3)})
    program = torch.export.export(module, *sample, dynamic_shapes={"x": axes, "mask": axes}, strict=strict)
    torch.testing.assert_close(program.module()(a, mask=b), a - b)
    model.graph.input[1].name = model.graph.node[0].input[1] = "onnx::Sub_1"
    module = onnxops.torch.convert(model)
    program = torch.export.export(module, (torch.ones(3), torch.ones(3)), dynamic_shapes=(axes, axes), strict=strict)
    torch.testing.assert_close(program.module()(a, b), module(a, **{"onnx::Sub_1": b}))


def test_arithmetic_on_sizes_keeps_them_open(torch):
    body = "n = Shape(x)  less = Sub(n, two)  half = Div(less, two)  end = Mod(half, n)  y = Slice(x, two, end)"
    model, x = parsed("(float[N] x) => (float[] y)", body, "int64[1] two = {2}"), normal(21)
    axes = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(onnxops.torch.convert(model), (torch.ones(12),), dynamic_shapes=(axes,))
    assert_same([program.module()(torch.tensor(x)).numpy()], by_onnxruntime(model, {"x": x}))


def branching(otherwise):
    body = f"""n = Shape(x)  t = Transpose(x)  s = ReduceSum<keepdims=0>(x)  c = Greater(s, zero)
        y = If(c) <then_branch = a () => (float[] p) {{ m = Mul(t, w)  k = Constant<value_float=3.0>()  u = Add(m, k)
                                                        r = Transpose(u)  p = Reshape(r, n) }},
                   else_branch = b () => (float[] q) {{ {otherwise} }}>"""
    return onnxops.torch.convert(parsed("(float[N, 2] x) => (float[] y)", body, "float zero = {0}, float[1] w = {2}"))


@pytest.mark.parametrize("how", ["export", "strict export", "compile", "make_fx"])
def test_a_traced_if_keeps_both_branches(torch, how):
    module, axes = branching("q = Identity(x)"), {0: torch.export.Dim.DYNAMIC}
    if how == "compile":
        traced = torch.compile(module, fullgraph=True, backend="aot_eager")
    elif how == "make_fx":
        traced = torch.fx.experimental.proxy_tensor.make_fx(module)(torch.ones(5, 2))
    else:
        program = torch.export.export(module, (torch.ones(3, 2),), dynamic_shapes=(axes,), strict=how != "export")
        traced = program.module()
    for value, want, slope in (1.0, 5, 2), (-1.0, -1, 1):
        y = traced(x := torch.full((5, 2), value, requires_grad=True))
        assert y.shape == x.shape and (y == want).all() and (torch.autograd.grad(y.sum(), x)[0] == slope).all()


@pytest.mark.parametrize("otherwise", ["q = Concat<axis=0>(x, x)", "q = RandomNormalLike(x)", "q = MatMul(x, x)"])
def test_an_if_that_torch_cond_cannot_take_breaks_the_graph_or_names_its_node(torch, otherwise):
    module, x = branching(otherwise), torch.ones(3, 2)
    assert (torch.compile(module, backend="aot_eager")(x) == 5).all()
    with pytest.raises(onnxops.UnsupportedError, match=r"\(If\) needs the values"):
        torch.export.export(module, (x,))


@pytest.mark.parametrize("mode", ["reflect", "edge"])
def test_a_pad_keeps_sizes_open(torch, mode):
    body, pads = f'y = Pad<mode="{mode}">(x, pads)', "int64[6] pads = {0, 0, 2, 0, 0, 1}"
    model, x = parsed("(float[1, 2, N] x) => (float[] y)", body, pads), normal(1, 2, 9)
    axes = {2: torch.export.Dim.DYNAMIC}
    program = torch.export.export(onnxops.torch.convert(model), (torch.ones(1, 2, 5),), dynamic_shapes=(axes,))
    assert_same([program.module()(torch.tensor(x)).numpy()], by_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize(
    "body",
    ['y = Pad<mode="wrap">(x, pads)', 'y = Resize<coordinate_transformation_mode="tf_crop_and_resize">(x, r, "", n)'],
)
def test_an_op_that_needs_a_size_in_numpy_fixes_it(torch, body):
    constants = "int64[2] pads = {2, 1}, float[2] r = {0.25, 0.75}, int64[1] n = {3}"
    model, x = parsed("(float[N] x) => (float[] y)", body, constants), normal(9)
    run = in_torch(model, lambda module: torch.compile(module, fullgraph=True, dynamic=True, backend="eager"))
    assert_same(run([x]), by_onnxruntime(model, {"x": x}))


def test_a_recurrence_works_under_vmap_jvp_and_compile(torch):
    weights = {"w": normal(1, 8, 3), "r": normal(1, 8, 2)}
    model = parsed("(float[2, 1, 3] x) => (float[] y)", "y = LSTM<hidden_size=2>(x, w, r)", weights=weights)
    module, x = onnxops.torch.convert(model), torch.randn(2, 1, 3)
    torch.testing.assert_close(torch.vmap(module)(x[None])[0], module(x))
    torch.testing.assert_close(torch.func.jacfwd(module)(x), torch.autograd.functional.jacobian(module, x))
    torch.testing.assert_close(torch.compile(module, fullgraph=True, backend="aot_eager")(x), module(x))


def test_an_exponent_and_a_masks_fill_are_not_trained(torch):
    body = "m = Mul(x, k)  s = Pow(m, two)  c = Less(x, k)  f = Where(c, s, fill)  a = Add(f, mask)  y = Softmax(a)"
    values = {"k": 2, "two": 2, "fill": -np.inf, "mask": [0, 0, -np.inf]}
    weights = {name: np.array(value, np.float32) for name, value in values.items()}
    module = onnxops.torch.convert(parsed("(float[3] x) => (float[] y)", body, weights=weights))
    optimiser, x = torch.optim.SGD(module.parameters(), lr=0.1, weight_decay=0.1), torch.tensor([-1.0, 0.5, 3])
    module(x)[0].backward()
    optimiser.step()
    assert module(x).isfinite().all() and [name for name, _ in module.named_parameters()] == ["k"]


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
def test_writing_to_an_output_changes_nothing_else(torch, mode):
    signature = "(float[2] x) => (float[] a, float[] b, float[] c, float[] d)"
    body = "a = Neg(x)  b = Flatten(a)  c = Flatten(w)  d = Identity(x)"
    module, x = onnxops.torch.convert(parsed(signature, body, "float[2] w = {2, 2}")), torch.ones(2)
    with getattr(torch, mode)():
        outputs = [y.add_(1) for y in module(x)]
    assert [y.flatten()[0].item() for y in (*outputs, x, module.w)] == [0, 0, 3, 2, 1, 2]


@pytest.mark.filterwarnings("ignore")
def test_jit_trace_is_refused(torch):
    module = onnxops.torch.convert(parsed("(float[2] x) => (float[] y)", "y = ReduceMean(x)"))
    with pytest.raises(onnxops.OnnxError, match=r"use torch\.export"):
        torch.jit.trace(module, torch.ones(2))


def test_it_runs_torchs_own_ops_and_reads_no_values(torch):
    _, model, make = text_model(torch)
    graph = torch.export.export(onnxops.torch.convert(model), make()).graph
    used = {str(one.target).split(".")[1] for one in graph.nodes if str(one.target).startswith("aten.")}
    assert {"layer_norm", "gelu", "softmax", "linear"} <= used and not used & {"erf", "sqrt", "item"}


@pytest.mark.parametrize("mask_shape", [(2, 1, 3, 5), (5,), (4, 2, 2, 3, 5)])
def test_attention_as_torch_exports_it(torch, mask_shape):
    body = """a = Mul(q, root)  b = Mul(k, root)  p = MatMul(a, b)  s = Add(p, mask)  w = Softmax(s)  n = IsNaN(w)
        safe = Where(n, zero, w)  y = MatMul(safe, v)"""
    constants = "float zero = {0}, float root = {0.7}"
    model = parsed("(float[] q, float[] k, float[] v, float[] mask) => (float[] y)", body, constants)
    assert not list(onnxops.torch.convert(model).parameters())
    feeds = {"q": normal(2, 2, 3, 4), "k": normal(2, 2, 4, 5), "v": normal(2, 2, 5, 4), "mask": normal(*mask_shape)}
    feeds["mask"][0] = -np.inf
    assert_same(in_torch(model)(list(feeds.values())), by_onnxruntime(model, feeds))
    tensors = [torch.tensor(x, requires_grad=name == "q") for name, x in feeds.items()]
    fused = "scaled_dot_product" in str(torch.export.export(onnxops.torch.convert(model), tuple(tensors)).graph)
    assert fused == (len(mask_shape) == 4)
    if fused:
        (first,) = torch.autograd.grad(onnxops.torch.Module(model)(*tensors).sum(), tensors[0], create_graph=True)
        assert torch.autograd.grad(first.square().sum(), tensors[0])[0].abs().sum() > 0


def test_the_scale_of_attention_with_no_mask_is_not_trained(torch):
    body = "a = Mul(x, root)  t = Transpose(x)  b = Mul(t, root)  p = MatMul(a, b)  w = Softmax(p)  y = MatMul(w, x)"
    model, x = parsed("(float[3, 4] x) => (float[] y)", body, "float[1] root = {0.7}"), normal(3, 4)
    assert not list(onnxops.torch.convert(model).parameters())
    assert_same(in_torch(model)([x]), by_onnxruntime(model, {"x": x}))


@pytest.mark.parametrize("op", ["Div", "Mul"])
def test_inductor_compiles_scaled_attention(torch, op):
    body = f"""t = Transpose<perm=[0, 1, 3, 2]>(x)  p = MatMul(x, t)  s = {op}(p, scale)  m = Add(s, mask)
        w = Softmax(m)  y = MatMul(w, x)"""
    model = parsed("(float[] x, float[] mask) => (float[] y)", body, "float scale = {2.5}")
    feeds = {"x": normal(2, 2, 3, 4), "mask": normal(2, 1, 1, 3)}
    run = in_torch(model, lambda module: torch.compile(module.requires_grad_(False), fullgraph=True))
    assert_same(run(list(feeds.values())), by_onnxruntime(model, feeds))


def test_a_range_of_tensors_keeps_their_type():
    model = parsed("(int32 a, int32 b, int32 c) => (int32[] y)", "y = Range(a, b, c)")
    assert_same(in_torch(model)([np.array(x, np.int32) for x in (9, 3, -3)]), [np.int32([9, 6])])


def test_what_is_a_parameter(torch):
    body = """n = BatchNormalization(x, gamma, beta, mean, var)  r = Resize(n, "", scales)
        d = DequantizeLinear(codes, step)  s = Add(r, d)  m = Mul(s, training)  z = ReduceSum(m)  c = Less(z, limit)
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(m) },
                   else_branch = b () => (float[] q) { q = Abs(m) }>"""
    weights = {name: normal(2, seed=seed) ** 2 for seed, name in enumerate(["gamma", "beta", "mean", "var"])}
    weights |= {"scales": np.float32([1, 1, 2]), "codes": np.int8([3]), "step": np.array(0.5, np.float32)}
    weights |= {"training": normal(1), "limit": normal(1), "gamma.0": normal(1), "words": np.array(["a"], object)}
    model = parsed("(float[1, 2, 3] x) => (float[] y)", body, weights=weights)
    module = onnxops.torch.convert(model)
    trained = {name for name, value in module.weights.items() if isinstance(value, torch.nn.Parameter)}
    assert trained == {"gamma", "beta", "training", "limit", "gamma.0"} and len(list(module.parameters())) == 5
    assert {name for name, _ in module.named_buffers()} == {"mean", "var", "codes", "step"}
    assert module.weights.keys() == weights.keys() and isinstance(module.weights["words"], np.ndarray)
    assert_same(in_torch(model)([normal(1, 2, 3)]), by_onnxruntime(model, {"x": normal(1, 2, 3)}))


def test_an_initializer_may_be_named_weights(torch):
    module = onnxops.torch.convert(parsed("(float x) => (float y)", "y = Mul(x, weights)", "float weights = {3}"))
    assert module(torch.tensor(2.0)) == 6 and module.weights["weights"] is module.weights_


def test_inner_values_custom_ops_and_a_models_current_weights(torch):
    signature, body = "(float[2] x, float[2] k) => (float[2] y)", "h = my.Twice(x)  s = Mul(h, w)  y = Add(s, k)"
    model, x = parsed(signature, body, "float[2] w = {1, 2}"), torch.ones(2, requires_grad=True)
    native = onnxops.torch.convert(model, outputs=["s", "h"], ops={"Twice": lambda x: torch.mul(x, 2)})
    torch.testing.assert_close(native(x), (torch.tensor([2.0, 4]), 2 * x))
    run = onnxops.load(model, ops={"Twice": lambda x: x.mul(2).contiguous()})
    run.update_weights({"w": [3, 4]})
    onnxops.torch.convert(run)(x, k=np.zeros(2)).sum().backward()
    torch.testing.assert_close(x.grad, torch.tensor([6.0, 8]))
    with pytest.raises(onnxops.InputError, match="no value 'z'"):
        onnxops.torch.convert(run, outputs=["z"])


def test_the_debugger_sees_the_models_own_nodes(torch, monkeypatch, capsys):
    module = onnxops.torch.convert(parsed("(float[2, 2] x) => (float[] y)", "p = MatMul(x, x)  y = Add(p, x)"))
    monkeypatch.setenv("DEBUGONNX", "4")
    monkeypatch.setenv("ONNXLIMIT", "0")
    torch.testing.assert_close(module(torch.ones(2, 2)), torch.full((2, 2), 2.0))
    assert "0: MatMul 'p' (float32[2, 2], float32[2, 2])\n" in (text := capsys.readouterr().out) and "max 2" in text


def test_bad_inputs_and_indices_are_errors(torch):
    module = onnxops.torch.convert(parsed("(int32[N] i) => (float[] y)", "y = Gather(w, i)", "float[3] w = {1, 2, 3}"))
    torch.testing.assert_close(module(torch.tensor([-1, 0])), torch.tensor([3.0, 1]))
    with pytest.raises(onnxops.NodeError, match=r"\(Gather\).*index 3 is out of range"):
        module(torch.tensor([3]))
    for bad in torch.tensor([2**32]), torch.tensor([0.5]), torch.zeros(1, 1, dtype=torch.int32):
        with pytest.raises(onnxops.InputError, match="'i' must be int32"):
            module(bad)
    for wrapped in torch.compile(module, fullgraph=True, backend="aot_eager"), lambda i: torch.vmap(module)(i[None]):
        with pytest.raises(RuntimeError, match="out of range"):
            wrapped(torch.tensor([-4], dtype=torch.int32))


def test_a_size_that_depends_on_data_breaks_the_graph_or_names_its_node(torch):
    module = onnxops.torch.convert(parsed("(float[4] x) => (float[] y)", "c = Cast<to=9>(x)  y = Compress(x, c)"))
    compiled = torch.compile(module, backend="aot_eager")
    for x in torch.tensor([0.0, 1, 2, 0]), torch.tensor([5.0, 0, 0, 0]):
        torch.testing.assert_close(compiled(x), x[x != 0])
    with pytest.raises(onnxops.UnsupportedError, match=r"\(Compress\) needs the values"):
        torch.vmap(module)(torch.ones(2, 4))


def test_random_ops_follow_torchs_seed(torch):
    module, x = onnxops.torch.convert(parsed("(float[99] x) => (float[] y)", "y = RandomNormalLike(x)")), torch.ones(99)
    first, second = module(x), module(x)
    torch.manual_seed(0)
    assert (first != second).all() and torch.equal(module(x), first) and 0.5 < first.std() < 1.5


def test_a_node_with_a_seed_draws_the_series_that_load_gives(torch):
    model = parsed("(float[9] x) => (float[] y)", "y = RandomNormalLike<seed=3.0>(x)")
    module, run = in_torch(model), onnxops.load(model)
    for _ in range(3):
        assert_same(module([normal(9)])[0], run.arrays([normal(9)])["y"])


def test_a_check_that_is_made_on_the_host(torch):
    body = "y = ai.onnx.ml.OneHotEncoder<cats_int64s=[1, 4], zeros=0>(x)"
    module = onnxops.torch.convert(parsed("(int64[1] x) => (float[] y)", body))
    assert module(torch.tensor([4])).tolist() == [[0, 1]]
    with pytest.raises(onnxops.NodeError, match="3 is not one of the categories"):
        module(torch.tensor([3]))


def test_a_lost_gradient_raises_only_in_backward(torch):
    body = "q = QuantizeLinear(w, step)  d = DequantizeLinear(q, step)  y = Mul(x, d)"
    module = onnxops.torch.convert(parsed("(float[2] x) => (float[] y)", body, "float[2] w = {1, 2}, float step = {1}"))
    for run in module, torch.compile(module, fullgraph=True, backend="aot_eager"):
        y = run(torch.ones(2))
        with pytest.raises(onnxops.UnsupportedError, match=r"\(QuantizeLinear\)"):
            y.sum().backward()


IMAGE, SERIES = normal(2, 4, 7, 9), normal(5, 2, 3)
NATIVE = [
    ("ConvTranspose", [IMAGE, normal(4, 2, 3, 2), normal(4)], dict(strides=[2, 3], pads=[1, 1, 1, 0], group=2)),
    ("ConvTranspose", [IMAGE, normal(4, 2, 3, 3)], dict(strides=[2, 2], pads=[0, 1, 2, 1], output_padding=[0, 1])),
    ("Conv", [IMAGE, normal(6, 2, 2, 3), normal(6)], dict(pads=[0, 1, 1, 1], dilations=[2, 1], group=2)),
    ("MaxPool", [IMAGE], dict(kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1)),
    ("AveragePool", [IMAGE], dict(kernel_shape=[3, 3], strides=[3, 2], pads=[1, 1, 1, 1])),
    ("AveragePool", [SERIES], dict(kernel_shape=[2], pads=[0, 1])),
    *(
        ("Resize", [IMAGE, None, None, ints(2, 4, *size)], dict(mode=mode, coordinate_transformation_mode=grid))
        for mode in ("linear", "cubic")
        for grid in ("half_pixel", "align_corners")
        for size in [(4, 20), (1, 9)]
    ),
    (
        "Resize",
        [IMAGE, None, np.float32([1, 1, 3, 41])],
        dict(nearest_mode="floor", coordinate_transformation_mode="asymmetric"),
    ),
    ("Resize", [IMAGE, None, np.float32([1, 1, 1.5, 2])], dict(mode="linear")),
    *(
        (
            name,
            [SERIES, normal(2, 4 * gates, 3), normal(2, 4 * gates, 4), normal(2, 8 * gates), None, normal(2, 2, 4)],
            dict(direction="bidirectional", hidden_size=4, **more),
        )
        for name, gates, more in [("RNN", 1, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {})]
    ),
    ("Slice", [IMAGE, ints(-2, 1), ints(-99, 8), ints(2, 3), ints(-2, 3)], {}),
    ("InstanceNormalization", [IMAGE, normal(4), normal(4, seed=1)], {}),
]


def test_attention_keeps_a_nan_in_a_query():
    model, q = parsed("(float[1, 1, 2, 4] q) => (float[] y)", "y = Attention(q, k, k)", opset=23), normal(1, 1, 2, 4)
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(1, 1, 3, 4), "k"))
    q[0, 0, 0, 0] = np.nan
    assert_same(in_torch(model)([q]), by_onnxruntime(model, {"q": q}))


@pytest.mark.parametrize(("op", "inputs", "attrs"), NATIVE, ids=[case[0] for case in NATIVE])
def test_torchs_ops_mean_what_onnxs_do(op, inputs, attrs):
    names = ["" if x is None else f"input{at}" for at, x in enumerate(inputs)]
    weights = {name: x for name, x in zip(names[1:], inputs[1:]) if name}
    model = make_model([node(op, names, **attrs)], {"input0": inputs[0]}, weights=weights)
    assert_same(in_torch(model)(inputs[:1]), by_onnxruntime(model, {"input0": inputs[0]}))
