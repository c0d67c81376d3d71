"""Models whose calls are short, or made of many short steps: mobile nets, loops and tabular pipelines.

    python zoo_small.py OUT [NAME...]

The layout is that of zoo.py, and neural weights are seeded. Data set 0 is the benchmark shape, so a tree model comes
twice: with 1,000 rows first, and as *_row with one row first.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import torch
from torch import nn
from torch.nn import functional as F
from zoo import TEXT, Feeds, Model, classifier, export, main, normal, photos

IMAGE = {0: "batch", 2: "height", 3: "width"}


def settle(net: nn.Module, *example: np.ndarray) -> nn.Module:
    """Seeded weights; batch-norm statistics measured on the example keep activations near 1."""
    for module in net.modules():
        if isinstance(module, (nn.Conv2d, nn.Conv3d, nn.Linear)):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.momentum = 1.0
            nn.init.ones_(module.weight)
            nn.init.normal_(module.bias, 0.5, 0.25)
    with torch.no_grad():
        net.train()(*map(torch.from_numpy, example))
    return net.eval()


def conv(a: int, b: int, k: int = 1, stride: int = 1, groups: int = 1, act: Any = nn.SiLU) -> nn.Module:
    return nn.Sequential(nn.Conv2d(a, b, k, stride, k // 2, groups=groups, bias=False), nn.BatchNorm2d(b), act())


class Residual(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + super().forward(x)


def images(net: nn.Module, path: Path, shapes: list[tuple[int, ...]], axes: dict[int, str], **how: Any) -> list[Feeds]:
    sets = [{"pixel_values": photos(*shape)} for shape in shapes]
    export(net, path, sets[1], ["logits"], {"pixel_values": axes}, **how)
    return sets


class Excite(nn.Sequential):
    def __init__(self, c: int) -> None:
        super().__init__(
            nn.AdaptiveAvgPool2d(1), nn.Conv2d(c, c // 4, 1), nn.ReLU(), nn.Conv2d(c // 4, c, 1), nn.Hardsigmoid()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * super().forward(x)


def mobilenetv3(path: Path) -> list[Feeds]:
    """The layers of the small one."""
    layers, a = [conv(3, 16, 3, 2, act=nn.Hardswish)], 16
    for n, (k, wide, b, stride) in enumerate(
        [
            (3, 16, 16, 2),
            (3, 72, 24, 2),
            (3, 88, 24, 1),
            (5, 96, 40, 2),
            (5, 240, 40, 1),
            (5, 240, 40, 1),
            (5, 120, 48, 1),
            (5, 144, 48, 1),
            (5, 288, 96, 2),
            (5, 576, 96, 1),
            (5, 576, 96, 1),
        ]
    ):
        act = nn.ReLU if n < 3 else nn.Hardswish
        block = [conv(a, wide, act=act)] * (wide != a) + [conv(wide, wide, k, stride, wide, act)]
        block += [Excite(wide)] * (n not in (1, 2)) + [conv(wide, b, act=nn.Identity)]
        layers.append((Residual if stride == 1 and a == b else nn.Sequential)(*block))
        a = b
    net = settle(
        nn.Sequential(
            *layers,
            conv(a, 576, act=nn.Hardswish),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(576, 1024),
            nn.Hardswish(),
            nn.Linear(1024, 1000),
        ),
        photos(8),
    )
    return images(net, path, [(1, 224, 224), (2, 160, 192)], IMAGE, dynamo=True, opset=18, call=net)


class Attend(nn.Module):
    def __init__(self, c: int, context: int) -> None:
        super().__init__()
        self.norm, self.q, self.out = nn.LayerNorm(c), nn.Linear(c, c, bias=False), nn.Linear(c, c)
        self.k, self.v = nn.Linear(context, c, bias=False), nn.Linear(context, c, bias=False)

    def forward(self, x: torch.Tensor, text: torch.Tensor | None = None) -> torch.Tensor:
        y = self.norm(x)
        source = y if text is None else text
        heads = (
            t.view(t.shape[0], t.shape[1], 8, -1).transpose(1, 2) for t in (self.q(y), self.k(source), self.v(source))
        )
        return x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Driver(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [conv(24, 32, 3, 2, act=nn.GELU)]
        for a, b in [(32, 64), (64, 128), (128, 256)]:
            layers += [conv(a, b, 7, 2, a, nn.GELU)] + [
                Residual(conv(b, b, 7, 1, b, nn.Identity), conv(b, 3 * b, act=nn.GELU), conv(3 * b, b, act=nn.Identity))
                for _ in range(2)
            ]
        self.vision = nn.Sequential(*layers, Excite(256), conv(256, 32, act=nn.ELU), nn.Flatten(), nn.Linear(4096, 256))
        self.extra, self.history, self.cell = nn.Linear(802, 256), Attend(256, 256), nn.GRUCell(512, 512)
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, n)) for n in (4955, 528, 102, 12)
        )

    def forward(self, img: Any, big_img: Any, desire: Any, traffic: Any, features: Any, state: Any) -> Any:
        seen = self.vision(torch.cat([img, big_img], 1).to(state.dtype) / 127.5 - 1)
        features = torch.cat([features[:, 1:], seen[:, None]], 1)
        extra = self.extra(torch.cat([desire.flatten(1), traffic], 1))
        state = self.cell(torch.cat([self.history(features)[:, -1], extra], 1), state)
        return torch.cat([head(state) for head in self.heads], 1), features, state


def driver_fp16(path: Path) -> list[Feeds]:
    """Like openpilot's model: float16 throughout, uint8 frames, static shapes, and state that is fed back."""
    frames = (photos(16, 128, 256) * 50 + 120).clip(0, 255).astype(np.uint8).reshape(2, 2, 1, 12, 128, 256)
    rest = {
        "desire": normal(1, 100, 8),
        "traffic": normal(1, 2),
        "features": normal(1, 99, 256),
        "state": normal(1, 512),
    }
    net = settle(Driver(), *frames[0], *rest.values()).half()
    sets = [{"img": a, "big_img": b} | {k: v.astype(np.float16) for k, v in rest.items()} for a, b in frames]
    export(net, path, sets[0], ["outputs", "next_features", "next_state"], dynamo=False, opset=17, call=net)
    return sets


class Steps(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read, self.keep = nn.Linear(16, 32), nn.Linear(32, 32)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h, rows = torch.zeros(x.size(1), 32), []
        for t in range(x.size(0)):
            h = torch.tanh(self.read(x[t]) + self.keep(h))
            rows.append(h)
        return torch.stack(rows)


def scripted(net: nn.Module, path: Path, shapes: list[tuple[int, int]], axes: dict[int, str]) -> list[Feeds]:
    sets = [{"x": normal(*shape, 16)} for shape in shapes]
    torch.onnx.export(
        torch.jit.script(net.eval()),
        (torch.from_numpy(sets[1]["x"]),),
        str(path),
        input_names=["x"],
        output_names=["y"],
        dynamic_axes={"x": axes, "y": {0: "count"}},
        opset_version=17,
        dynamo=False,
    )
    return sets


def script_loop(path: Path) -> list[Feeds]:
    """A Loop of many short trips that appends to a list."""
    return scripted(Steps(), path, [(500, 1), (17, 3)], {0: "length", 1: "batch"})


class Kept(Steps):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        h = torch.zeros(x.size(1), 32)
        kept = h[:0]
        for t in range(x.size(0)):
            h = torch.tanh(self.read(x[t]) + self.keep(h))
            if x[t].sum() > 0:
                kept = torch.cat([kept, h])
        return kept


def script_append(path: Path) -> list[Feeds]:
    """A Loop that appends to a tensor under an If, in about half of its trips."""
    return scripted(Kept(), path, [(500, 1), (17, 3)], {0: "length", 1: "batch"})


class Attending(Steps):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        seen = self.read(x[0]).unsqueeze(1)
        for t in range(1, x.size(0)):
            query = self.read(x[t]).unsqueeze(1)
            new = torch.tanh(query + self.keep((query @ seen.transpose(1, 2)).softmax(-1) @ seen))
            seen = torch.cat([seen, new], 1)
        return seen.transpose(0, 1)


def script_decoder(path: Path) -> list[Feeds]:
    """A Loop that attends to all that it has made so far."""
    return scripted(Attending(), path, [(200, 4), (17, 1)], {0: "length", 1: "batch"})


class Chunks(Steps):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        pieces = []
        for start in range(0, x.size(0), 8):
            piece = self.read(x[start : start + 8])
            pieces.append(self.keep(piece - piece.mean(0)))
        return torch.cat(pieces)


def script_chunks(path: Path) -> list[Feeds]:
    """A Loop over chunks, of which the last is short."""
    return scripted(Chunks(), path, [(803, 1), (17, 3)], {0: "length", 1: "batch"})


def growing_trips(path: Path) -> list[Feeds]:
    """The state grows by one element in each trip, and the body reads all of it."""
    source = """<ir_version: 10, opset_import: ["": 23]>
    g (int64 n, float[k] x) => (float[length] y, float[trips, 1] ys) <bool yes = {1}> {
        y, ys = Loop(n, yes, x) <body = b (int64 i, bool c, float[k] s) => (bool c2, float[k] s2, float[1] o) {
            c2 = Less(i, n) t = ReduceMax(s) s2 = Concat<axis = 0>(s, t) o = Neg(t)
        }>
    }"""
    onnx.save(onnx.parser.parse_model(source), path)
    return [{"n": np.array(trips), "x": normal(4)} for trips in (2000, 20000)]


def keras_lstm(path: Path) -> list[Feeds]:
    """An embedding, a masked bidirectional LSTM and a GRU from Keras, which tf2onnx 1.17 leaves as Loops.

    Exporting it takes TensorFlow, so its graph is kept beside this file, with no data in its matrices.
    """
    model, rng = onnx.load(Path(__file__).with_name("keras_lstm.graph.onnx")), np.random.default_rng(0)
    for tensor in empty_tensors(model.graph):
        tensor.raw_data = rng.uniform(-0.15, 0.15, tensor.dims).astype(np.float32).tobytes()
    onnx.save(model, path)
    return [{"x": rng.integers(1, 1000, shape, np.int32)} for shape in [(1, 100), (4, 23)]]


def empty_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from (tensor for tensor in graph.initializer if len(tensor.dims) == 2 and not tensor.raw_data)
    for node in graph.node:
        for attribute in node.attribute:
            yield from empty_tensors(attribute.g)


def table(rows: int = 5000) -> tuple[np.ndarray, np.ndarray]:
    """30 features, of which the first is a category; a twentieth of the values are missing."""
    from sklearn.datasets import make_classification

    x, y = make_classification(rows, 30, n_informative=15, n_classes=3, random_state=0)
    x[:, 0] = np.abs(x[:, 0] * 4).astype(int)
    x[np.random.default_rng(0).random(x.shape) < 0.05] = np.nan
    return x.astype(np.float32), y


def lightgbm(path: Path, rows: tuple[int, ...] = (1000, 1, 7)) -> list[Feeds]:
    """600 trees, with a categorical feature."""
    from lightgbm import LGBMClassifier
    from onnxmltools import convert_lightgbm
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = table()
    trees = LGBMClassifier(n_estimators=200, n_jobs=1, verbose=-1).fit(x[:4000], y[:4000], categorical_feature=[0])
    onnx.save(convert_lightgbm(trees, initial_types=[("X", FloatTensorType([None, 30]))], zipmap=False), path)
    return [{"X": x[-n:]} for n in rows]


def lightgbm_row(path: Path) -> list[Feeds]:
    return lightgbm(path, rows=(1, 1000))


def columns(path: Path, rows: tuple[int, ...] = (1000, 1, 7)) -> list[Feeds]:
    """A ColumnTransformer over numbers and strings, one input for each column, then gradient boosting."""
    import pandas as pd
    from skl2onnx import to_onnx
    from sklearn.compose import make_column_transformer
    from sklearn.ensemble import GradientBoostingClassifier
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

    x, y = table(3000)
    numbers, words = [f"n{i}" for i in range(6)], [f"s{i}" for i in range(6)]
    data = {k: x[:, 1 + i] for i, k in enumerate(numbers)}
    data |= {k: np.array([f"café {v:.0f}" for v in x[:, 10 + i] * (1 + i)], object) for i, k in enumerate(words)}
    frame, head = (
        pd.DataFrame(data).astype(dict.fromkeys(words, object)),
        GradientBoostingClassifier(n_estimators=50, random_state=0),
    )
    pipeline = make_pipeline(
        make_column_transformer(
            (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numbers),
            (OneHotEncoder(handle_unknown="ignore", sparse_output=False), words[1:]),
            (OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1), words[:1]),
        ),
        head,
    )
    pipeline.fit(frame[:2000], np.array(["low", "middle", "high"])[y[:2000]])
    onnx.save(to_onnx(pipeline, frame[:1], options={id(head): {"zipmap": False}}), path)
    return [{k: v[-n:, None] for k, v in data.items()} for n in rows]


def columns_row(path: Path) -> list[Feeds]:
    return columns(path, rows=(1, 1000))


def knn(path: Path) -> list[Feeds]:
    """Distances come from a Scan over the 1,400 training rows."""
    from sklearn.neighbors import KNeighborsClassifier

    return classifier(path, KNeighborsClassifier(5, weights="distance"))


def regressor64(path: Path, estimator: Any, **options: Any) -> list[Feeds]:
    from skl2onnx import to_onnx
    from sklearn.datasets import make_friedman1
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    x, y = make_friedman1(1500, 20, random_state=0)
    onnx.save(to_onnx(make_pipeline(StandardScaler(), estimator).fit(x[:500], y[:500]), x[:1], **options), path)
    return [{"X": x[-n:]} for n in (1000, 1, 7)]


def mlp_float64(path: Path) -> list[Feeds]:
    from sklearn.neural_network import MLPRegressor

    return regressor64(
        path, MLPRegressor(hidden_layer_sizes=(256, 256), activation="tanh", max_iter=30, random_state=0)
    )


def mobilenet_same(path: Path) -> list[Feeds]:
    """MobileNetV1, padded as TensorFlow pads: a Pad node before each convolution, its amounts computed from shapes."""
    import transformers as hf

    net = settle(hf.MobileNetV1ForImageClassification(hf.MobileNetV1Config(num_labels=1000)), photos(8))
    return images(net, path, [(1, 224, 224), (2, 224, 224)], {0: "batch"}, dynamo=False, opset=14)


def words(path: Path) -> list[Feeds]:
    """Word counts and naive Bayes."""
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import StringTensorType
    from sklearn.feature_extraction.text import CountVectorizer
    from sklearn.naive_bayes import MultinomialNB
    from sklearn.pipeline import make_pipeline

    counts, head = CountVectorizer(), MultinomialNB()
    pipeline = make_pipeline(counts, head).fit(TEXT, [0, 1, 2, 0, 2, 1, 2, 1])
    options = {id(counts): {"locale": "C.utf8"}, id(head): {"zipmap": False}}
    onnx.save(to_onnx(pipeline, initial_types=[("text", StringTensorType([None, 1]))], options=options), path)
    return [{"text": np.array(rows, object)[:, None]} for rows in (TEXT * 4, TEXT[1:2])]


MODELS = {
    m.build.__name__: m
    for m in [
        Model(mobilenetv3, 1e-5, 1e-4),
        Model(mobilenet_same, 1e-5, 1e-4),
        Model(driver_fp16, 1e-2, 5e-2),
        Model(script_loop, 1e-5, 1e-5),
        Model(script_append, 1e-5, 1e-5),
        Model(script_decoder, 1e-5, 1e-5),
        Model(script_chunks, 1e-5, 1e-5),
        Model(growing_trips, 1e-5, 1e-5),
        Model(keras_lstm, 1e-5, 1e-5),
        Model(lightgbm, 1e-5, 1e-5),
        Model(lightgbm_row, 1e-5, 1e-5),
        Model(columns, 1e-5, 1e-5),
        Model(columns_row, 1e-5, 1e-5),
        Model(knn, 1e-5, 1e-5),
        Model(mlp_float64, 1e-10, 1e-10),
        Model(words, 1e-5, 1e-6),
    ]
}

if __name__ == "__main__":
    main(MODELS)
