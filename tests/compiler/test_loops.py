"""Control flow inside a plan: what is native gives onnxruntime's answers, and the rest still runs from the host."""

import json
import subprocess
import sys

import numpy as np
import pytest
from onnx import parser
from support import assert_same, by_onnxruntime, check, ints, normal
from support.older import needs_new_onnx

import onnxops
from onnxops.system import limits
from onnxops.tools.cli import main


def model_of(text):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> test {text}')


def placed(text, *feeds, host=0, compiles=None, **how):
    """Checks the answers, and how many nodes the last call left to the host."""
    report = check(model_of(text), *feeds, paths=["compiled"], **how).report()
    assert report.placement.get("host", 0) == host and "walk" not in report.placement
    assert compiles is None or report.compiles <= compiles  # another test may have filled the cache
    return report


RECURRENT = """(float[T,B,4] x, float[B,4] h0, float[4,4] w) => (last, y) <int64 zero = {0}> {
    shape = Shape(x)  n = Gather(shape, zero)  none = SequenceEmpty()  yes = Constant<value = bool {1}>()
    last, all = Loop(n, yes, h0, none) <body = step(int64 i, bool c, h, s) => (more, next, longer) {
        more = Identity(c)  row = Gather(x, i)  turned = Tanh(w)  product = MatMul(h, turned)
        sum = Add(row, product)  next = Tanh(sum)  longer = SequenceInsert(s, next) }>
    y = ConcatFromSequence<axis = AXIS, new_axis = NEW>(all) }"""


def recurrent(axis=0, new=1):
    return RECURRENT.replace("AXIS", str(axis)).replace("NEW", str(new))


def steps(length, batch):
    return {"x": normal(length, batch, 4), "h0": normal(batch, 4), "w": normal(4, 4)}


@pytest.mark.parametrize("axis, new", [(0, 1), (-1, 1), (0, 0), (1, 0)])
def test_a_loop_that_appends_is_one_plan_for_all_sizes(axis, new):
    report = placed(recurrent(axis, new), steps(5, 2), steps(9, 3), steps(1, 1), compiles=1)
    kernels = [kernel.name if "turned" not in kernel.nodes else "invariant" for kernel in report.kernels]
    assert kernels.index("invariant") < kernels.index("enter_block")


def test_an_empty_sequence_cannot_be_joined():
    run = onnxops.load(model_of(recurrent()))
    run.arrays(steps(2, 2))
    with pytest.raises(onnxops.NodeError, match="the sequence is empty"):
        run.arrays(steps(0, 2))


UNTIL = """(int64 n, bool go, float[B] x, float top) => (last, pile, twice, list) {
    first = SequenceConstruct(x)
    last, list, pile = Loop(TRIPS, go, x, first) <body = step(int64 i, bool c, v, s) => (more, next, t, float[?] row) {
        one = Constant<value_float = 1.0>()  next = Add(v, one)  row = Neg(next)
        peak = ReduceMax<keepdims = 0>(next)  more = Less(peak, top)
        between = SequenceInsert(s, row)  t = SequenceInsert(between, v) }>
    twice = Add(pile, pile) }"""


@pytest.mark.parametrize("trips", ["n", '""'])
@needs_new_onnx
def test_piles_grow_until_a_loop_chooses_to_stop(trips):
    cases = [
        (9, True, 2, 5),
        (2**62, True, 3, 300),
        (2, True, 2, 50),
        (0, True, 2, 5),
        (9, False, 2, 5),
        (9, True, 4, 0),
    ]
    feeds = [
        {"n": np.array(n), "go": np.array(go), "x": normal(size), "top": np.array(top, np.float32)}
        for n, go, size, top in cases
    ]
    report = placed(UNTIL.replace("TRIPS", trips), *feeds, host=1)  # which makes the list that is an output
    assert "end_trip" in [kernel.name for kernel in report.kernels]


BREAKS = {
    "state": ("y = Loop(n, , x)", "next", "Add(v, x)", ""),
    "scan output": ("last, y = Loop(n, , x)", "next, row", "Add(v, x)", "row = Neg(next)"),
    "independent trips": ("last, y = Loop(n, , x)", "next, row", "Identity(v)", "f = CastLike(i, x)  row = Mul(x, f)"),
    "joined": ("y = Loop(n, , x)", "next", "Concat<axis = 0>(v, x)", ""),
    "sequence": ("e = SequenceEmpty()  y = Loop(n, , e)", "next", "SequenceInsert(v, x)", ""),
    "growing": ("y = Loop(n, , x)", "next", "Concat<axis = 0>(x, v)", ""),
    "on the host": ("y = Loop(n, , x)", "next", "Unique(v)", ""),
}


@pytest.mark.parametrize("kind", BREAKS)
def test_a_counted_loop_stops_when_its_body_says_so(kind):
    loop, outputs, following, others = BREAKS[kind]
    text = f"""(int64 n, int64 stop, float[B] x) => (y) {{
        {loop} <body = step(int64 i, bool c, v) => (more, {outputs}) {{
            more = Less(i, stop)  next = {following}  {others} }}> }}"""
    cases = [(5, 2), (2, 7), (2**40, 3), (4, 0)]
    check(model_of(text), *({"n": np.array(n), "stop": np.array(stop), "x": normal(2)} for n, stop in cases))


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize(
    "count, more, following",
    [
        ("Identity(n)", "Identity(c)", "Neg(v)"),
        ("Identity(n)", "Identity(go)", "Neg(v)"),
        ("Cast<to = 7>(size)", "Constant<value = bool {1}>()", "Neg(v)"),
        ("Identity(n)", "Identity(c)", "Concat<axis = 0>(x, v)"),
    ],
)
def test_a_loop_that_cannot_stop_early_is_refused_if_its_outputs_could_never_fit(count, more, following, jit):
    text = f"""(int64 n, bool go, float[B] x) => (y) {{
        size = Cast<to = 1>(n)  count = {count}
        last, y = Loop(count, , x) <body = step(int64 i, bool c, v) => (more, next, row) {{
            more = {more}  next = {following}  row = ReduceSum(v) }}> }}"""
    run, feeds = onnxops.load(model_of(text), jit=jit), {"go": np.array(True), "x": normal(2)}
    assert run.arrays(feeds | {"n": np.array(3)})["y"].shape == (3, 1)
    with pytest.raises(onnxops.NodeError, match="it needs .* of memory"):
        run.arrays(feeds | {"n": np.array(2**50)})


def test_a_condition_may_be_a_loop_variable():
    text = """(int64 n, float[B] x) => (y) <bool yes = {1}, int64 two = {2}> {
        last, y = Loop(n, yes, yes) <body = step(int64 i, bool c, bool flag) => (more, next, row) {
            more = Identity(flag)  next = Less(i, two)  row = Neg(x) }> }"""
    placed(text, {"n": np.array(9), "x": normal(2)})


def test_states_may_swap_and_repeat():
    text = """(int64 n, float[B] x, float[B] y) => (p, q, r) {
        p, q, r = Loop(n, , x, y, x) <body = step(int64 i, bool c, a, b, d) => (more, e, f, g) {
            more = Identity(c)  e = Identity(b)  f = Sub(a, d)  g = Identity(a) }> }"""
    feeds = [{"n": np.array(n), "x": normal(size), "y": normal(size, seed=1)} for n, size in [(5, 3), (0, 2), (-1, 9)]]
    placed(text, *feeds, compiles=1)


def test_loops_nest_and_hold_branches():
    text = """(int64 n, float[T,B] x, float[B] v0) => (last, pile) {
        last, pile = Loop(n, , v0) <body = outer(int64 i, bool c, v) => (more, next, rows) {
            more = Identity(c)
            total, rows = Scan(v, x) <num_scan_inputs = 1,
                body = inner(float[?] s, float[?] item) => (float[?] t, float[?] row) {
                sum = ReduceSum<keepdims = 0>(item)  zero = Constant<value_float = 0.0>()  up = Greater(sum, zero)
                t = If(up) <then_branch = a() => (p) { p = Add(s, item) }, else_branch = b() => (q) { q = Sin(s) }>
                row = Mul(t, v) }>
            next = Loop(i, , total) <body = again(int64 j, bool d, u) => (e, w) {
                e = Identity(d)  w = Cos(u) }> }> }"""
    feeds = [{"n": np.array(n), "x": normal(t, b), "v0": normal(b)} for n, t, b in [(3, 6, 2), (4, 5, 7)]]
    placed(text, *feeds, compiles=1)


BRANCHES = """(float[B] x, int64[K] at) => (y) {
    sum = ReduceSum<keepdims = 0>(x)  zero = Constant<value_float = 0.0>()  up = Greater(sum, zero)
    y = If(up) <then_branch = a() => (p) { p = Gather(x, at) }, else_branch = b() => (q) { q = Neg(x) }> }"""


def test_a_computed_condition_needs_no_plan_for_each_branch():
    feeds = [{"x": np.float32([1, 2]), "at": ints(1, 0)}, {"x": np.float32([-1, -2, 0]), "at": ints(7, 8, 9)}]
    placed(BRANCHES, *feeds, compiles=1)


def test_branches_may_differ_in_shape():
    placed(BRANCHES, *({"x": sign * np.float32([1, 2]), "at": ints(1, 0, 1)} for sign in (1, -1)))


@pytest.mark.parametrize("state", ["Identity(s)", "Add(s, a)"])
@pytest.mark.parametrize("axis, direction", [(0, 0), (1, 1), (-1, 1)])
def test_scan_axes_and_directions(state, axis, direction):
    text = f"""(float[B,3] s0, float[B,T,3] x, float[T] z) => (last, y) <float[3,2] w = {{1, 2, 3, 4, 5, 6}}> {{
        last, y = Scan(s0, x, z) <num_scan_inputs = 2,
            scan_input_axes = [-2, 0], scan_input_directions = [{direction}, 1],
            scan_output_axes = [{axis}], scan_output_directions = [{direction}], body = step(s, a, b) => (t, row) {{
            t = {state}  gap = Sub(t, a)  scaled = Mul(gap, b)  moved = Add(scaled, a)  row = MatMul(moved, w) }}> }}"""
    feeds = [{"s0": normal(b, 3), "x": normal(b, t, 3), "z": normal(t)} for b, t in [(2, 5), (4, 3), (1, 1)]]
    report = placed(text, *feeds, compiles=1)
    assert ("trips" in report.fusions) == (state == "Identity(s)")


@pytest.mark.parametrize("kind, dtype, width", [("float", "f4", 3), ("float", "f4", 70), ("double", "f8", 20)])
def test_distances_are_one_computation(kind, dtype, width):
    text = f"""({kind}[B,{width}] x, {kind}[N,{width}] points) => (y) {{
        same, y = Scan(x, points) <num_scan_inputs = 1, body = step(s, point) => (t, row) {{
            t = Identity(s)  gap = Sub(s, point)  row = ReduceSumSquare<axes = [1], keepdims = 0>(gap) }}> }}"""
    feeds = [
        {"x": normal(b, width, dtype=dtype), "points": normal(n, width, dtype=dtype)} for b, n in [(5, 90), (1, 7)]
    ]
    assert "end_trip" not in [kernel.name for kernel in placed(text, *feeds, compiles=1).kernels]


def test_halves_keep_float32_between_trips():
    text = """(float16[B] s0, float16[T,B] x) => (last, y) {
        last, y = Scan(s0, x) <num_scan_inputs = 1, body = step(s, a) => (t, row) { t = Add(s, a)  row = Neg(t) }> }"""
    feeds = {"s0": np.float16([2048, 1]), "x": np.ones((4, 2), np.float16)}
    sums = np.float16([[2049, 2], [2050, 3], [2051, 4], [2052, 5]])
    placed(text, feeds, oracle=[sums[-1], -sums], rtol=0, atol=0)


READING = """(int64 n, float[B,T] x, float[B] v0) => (y) <int64 one = {1}> {
    columns = SplitToSequence<axis = 1, keepdims = 0>(x, one)
    y = Loop(n, , v0) <body = step(int64 i, bool c, v) => (more, next) {
        more = Identity(c)  column = READ  half = Sin(v)  next = Add(half, column) }> }"""


@pytest.mark.parametrize(
    "read, message",
    [
        ("SequenceAt(columns, i)", "position 4 is out of range for a sequence of 4"),
        ("Gather<axis = 1>(x, i)", r"index 4 is out of range \[-4, 3\]"),
    ],
)
def test_the_first_trip_that_fails_is_reported(read, message):
    text, feeds = READING.replace("READ", read), {"n": np.array(4), "x": normal(2, 4), "v0": normal(2)}
    placed(text, feeds)
    run = onnxops.load(model_of(text))
    with pytest.raises(onnxops.NodeError, match=f"'column'.*{message}"):
        run.arrays(feeds | {"n": np.array(9)})
    assert_same(list(run.arrays(feeds).values()), by_onnxruntime(model_of(text), feeds))


def test_a_body_that_never_runs_cannot_fail():
    text = """(int64 n, float[2] x, float[K] z, int64[2] at) => (y) {
        y = Loop(n, , x) <body = step(int64 i, bool c, v) => (more, next) {
            more = Identity(c)  picked = Gather(x, at)  sum = Add(picked, z)  next = Add(v, sum) }> }"""
    run, feeds = onnxops.load(model_of(text)), {"n": np.array(0), "x": normal(2), "at": ints(5, 5)}
    for size in 2, 3:
        assert run.arrays(feeds | {"z": normal(size)})["y"].tolist() == normal(2).tolist()
        with pytest.raises(onnxops.NodeError, match="out of range|broadcast"):
            run.arrays(feeds | {"z": normal(size), "n": np.array(1)})


def test_a_state_that_changes_shape_stays_in_the_plan():
    text = """(int64 n, float[B] x) => (OUTPUTS) {
        y, pile = Loop(n, , x) <body = step(int64 i, bool c, v) => (more, next, row) {
            more = Identity(c)  next = Concat<axis = 0>(v, x)  row = ROW }> }"""
    feeds = {"n": np.array(3), "x": normal(2)}
    placed(text.replace("OUTPUTS", "y, pile").replace("ROW", "ReduceSum(v)"), feeds)
    with pytest.raises(onnxops.NodeError, match="Loop"):
        onnxops.load(model_of(text.replace("OUTPUTS", "pile").replace("ROW", "Neg(v)"))).arrays(feeds)


@pytest.mark.parametrize("more", ["Identity(c)", "Less(i, three)"])
@pytest.mark.parametrize("axis", [0, -2, 2])
def test_a_state_that_is_only_concatenated_to_is_piled_up(axis, more):
    text = f"""(int64 n, float[A,B,C] x) => (last, y) <int64 three = {{3}}, bool yes = {{1}}> {{
        last, y = Loop(n, yes, x, x) <body = step(int64 i, bool c, v, s) => (more, next, t) {{
            more = {more}  next = Sin(v)  t = Concat<axis = {axis}>(s, next, v) }}> }}"""
    feeds = [{"n": np.array(n), "x": normal(*shape)} for n, shape in [(0, (2, 2, 2)), (6, (2, 3, 4)), (2, (3, 1, 2))]]
    placed(text, *feeds)


@pytest.mark.parametrize("seen", "ts")
def test_a_state_is_not_overwritten_before_its_last_read(seen):
    text = f"""(int64 n, float[T,B] x) => (y, sums) <int64[2] shape = {{1, 1}}, int64[1] rows = {{0}}> {{
        y, sums = Loop(n, , x) <body = step(int64 i, bool c, s) => (more, t, sum) {{
            more = Identity(c)  at = Reshape(i, shape)  row = ReduceMax<axes = [0]>(s)  new = Sin(row)
            t = ScatterND(s, at, new)  sum = ReduceSum({seen}, rows) }}> }}"""
    feeds = [{"n": np.array(n), "x": normal(n + 1, 3)} for n in (3, 5)]
    placed(text, *feeds, compiles=1)


def test_a_body_may_read_the_last_item():
    text = """(int64 n, float[B] x) => (y) <int64 end = {-1}> {
        first = SequenceConstruct(x)
        all = Loop(n, , first) <body = step(int64 i, bool c, s) => (more, u) {
            more = Identity(c)  a = SequenceAt(s, end)  b = Cos(a)  t = SequenceInsert(s, b)
            d = SequenceAt(t, end)  e = Add(a, d)  u = SequenceInsert(t, e) }>
        y = ConcatFromSequence<axis = 0>(all) }"""
    placed(text, {"n": np.array(4), "x": normal(2)}, {"n": np.array(1), "x": normal(3)}, compiles=1)


@pytest.mark.parametrize(
    "start, inside", [("Identity(k)", 8), ("Mul(k, two)", 4), ("Sub(six, k)", 7), ("Sub(k, two)", 0), ("Mul(k, k)", 0)]
)
def test_a_slice_moves_with_the_trips_and_may_be_cut_short(start, inside):
    text = f"""(int64 n, float[B,T] x, float[1] v0) => (y)
        <int64[1] zero = {{0}}, int64[1] two = {{2}}, int64[1] six = {{6}}, int64[1] back = {{-1}}> {{
        y = Loop(n, , v0) <body = step(int64 i, bool c, v) => (more, next) {{
            more = Identity(c)  k = Unsqueeze(i, zero)  start = {start}  end = Add(start, two)
            starts = Concat<axis = 0>(zero, start)  ends = Concat<axis = 0>(back, end)
            part = Slice(x, starts, ends)  sum = ReduceSum<keepdims = 0>(part)
            old = Sin(v)  next = Add(old, sum) }}> }}"""
    feeds = {"x": normal(3, 9), "v0": normal(1)}
    if inside:
        assert "measure" not in [kernel.name for kernel in placed(text, feeds | {"n": np.array(inside)}).kernels]
    placed(text, *(feeds | {"n": np.array(n)} for n in (2, 0, max(inside + 1, 3))))


RAGGED = """(int64 n, float[B] x) => (all, first) {
    first = SequenceConstruct(x)
    last, all = Loop(n, , x, first) <body = step(int64 i, bool c, v, s) => (more, next, t) {
        more = Identity(c)  next = Concat<axis = 0>(v, x)  ITEM  t = SequenceInsert(s, item) }> }"""


@pytest.mark.parametrize("item", ["item = Neg(next)", "k = Constant<value_int = 0>()  item = SequenceAt(s, k)"])
def test_a_loop_on_the_host_appends_items_of_any_shape(item):
    check(model_of(RAGGED.replace("ITEM", item)), {"n": np.array(4), "x": normal(2)})


@pytest.mark.parametrize("state, on_host", [("Sin(v)", False), ("Concat<axis = 0>(x, v)", False), ("Unique(v)", True)])
def test_a_profile_lists_a_loop_and_its_nodes_once(state, on_host, tmp_path, capsys):
    text = f"""(float[2] x) => (y) <int64 n = {{7}}> {{
        y = Loop(n, , x) <body = step(int64 i, bool c, v) => (more, next) {{
            more = Identity(c)  next = {state} }}> }}"""
    (path := tmp_path / "model.onnx").write_bytes(model_of(text).SerializeToString())
    assert not main(["profile", str(path), "--device", "CPU", "--iterations", "1", "--json"])
    rows = json.loads(capsys.readouterr().out)["nodes"]
    assert sorted(name for row in rows for name in row["nodes"]) == ["next", "y"]
    assert next(row for row in rows if row["name"] == "next")["launches"] >= 7
    assert (next(row for row in rows if row["name"] == "y")["kernel"] == "host") == on_host


def test_watch_sees_each_trip():
    run, seen = onnxops.load(model_of(recurrent())), []
    want = run.arrays(steps(3, 2))["y"]
    run.arrays(steps(3, 2), watch=seen.append)
    assert_same(np.stack([step.outputs["next"] for step in seen if step.name == "next"]), want)


def test_a_saved_loop_is_not_traced_again(tmp_path):
    run = onnxops.load(model_of(UNTIL.replace("TRIPS", "n").replace("twice, list", "twice")))
    want = run.arrays({"n": np.array(9), "go": np.array(True), "x": np.zeros(2, "f4"), "top": np.array(5, "f4")})
    run.save(tmp_path / "saved")
    script = f"""import sys, numpy as np, onnxops
feeds = dict(n=np.array(9), go=np.array(True), x=np.zeros(2, "f4"), top=np.array(5, "f4"))
print(onnxops.load_compiled({str(tmp_path / "saved")!r}).arrays(feeds)["twice"].tolist())
assert not {{"tinygrad", "onnxops.compiler.compile"}} & set(sys.modules)"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", script])) == want["twice"].tolist()


@pytest.mark.parametrize("kept", ["Compress(x, up)", "Neg(x)"])
def test_a_branch_that_is_not_taken_needs_no_memory(kept):
    """Few survivors are compared in pairs. The pairs of many would take terabytes."""
    text = """(float[N] x, int64 few) => (y) <float zero = {0}, int64[1] one = {1}> {
        up = Greater(x, zero)  kept = KEPT  ones = Cast<to = 7>(up)  count = ReduceSum<keepdims = 0>(ones)
        pairwise = Less(count, few)
        y = If(pairwise) <then_branch = a() => (p) { column = Unsqueeze(kept, one)  gaps = Sub(column, kept)
                weights = Softmax(gaps)  p = ReduceMax<keepdims = 0>(weights) },
            else_branch = b() => (q) { q = ReduceMax<keepdims = 0>(kept) }> }"""
    short, long = ({"x": normal(n), "few": np.array(100)} for n in (20, 2_000_000))
    run = check(model_of(text.replace("KEPT", kept)), short, long, short, paths=["compiled"])
    with pytest.raises(onnxops.NodeError, match="GiB of memory"):
        run.arrays(long | {"few": np.array(10**9)})


def test_a_variable_that_grows_without_end_is_an_error(monkeypatch):
    text = """(float[N] x) => (y) <bool yes = {1}> {
        y = Loop(, yes, x) <body = step(int64 i, bool c, s) => (more, t) {
            more = Identity(c)  t = Concat<axis = 0>(s, s) }> }"""
    monkeypatch.setattr(limits, "memory", lambda: 16 << 20)
    with pytest.raises(onnxops.NodeError, match="outgrew the memory"):
        onnxops.load(model_of(text)).arrays({"x": normal(3)})
