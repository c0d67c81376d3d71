"""Scores images with Ray Data on a pool of actors, and compares the results with this process's."""

import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

import onnxops

HERE = Path(__file__).parent


class Scorer:
    """Each actor gets a pickled copy of the model, with the code that has been compiled so far."""

    def __init__(self, run: onnxops.Model) -> None:
        self.run = run

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return {"row": batch["row"], **self.run.arrays({"images": batch["images"]})}


def score(run: onnxops.Model, images: np.ndarray) -> np.ndarray:
    import ray

    rows = ray.data.from_items(
        [{"row": row, "images": image} for row, image in enumerate(images)], override_num_blocks=8
    )
    scored = rows.map_batches(
        Scorer, fn_constructor_args=(run,), batch_size=16, num_cpus=1, compute=ray.data.ActorPoolStrategy(size=2)
    )
    return np.stack([row["probabilities"] for row in sorted(scored.take_all(), key=lambda row: row["row"])])


@contextmanager
def local_ray() -> Iterator[None]:
    """A Ray that talks to loopback only. On a cluster, `ray.init()` takes the place of all this."""
    # Ray reads these when it is imported. Without cluster support, it takes loopback as its address.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    import ray

    with tempfile.TemporaryDirectory() as home:
        # Even with usage reporting off, Ray asks the clouds' metadata servers where it runs, unless it finds this file.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        with patch.dict(os.environ, HOME=home, USERPROFILE=home, PYTHONUSERBASE=site.getuserbase()):
            ray.init("local", num_cpus=3, resources={"TPU": 0}, include_dashboard=False, object_store_memory=200 << 20)
        try:
            yield
        finally:
            ray.shutdown()


def main() -> None:
    images = np.load(HERE / "digits.npz")["images"]
    run = onnxops.load(HERE / "digits.onnx", threads=1).compile({"images": images[:16]})
    with local_ray():
        probabilities = score(run, images)
    difference = np.abs(probabilities - run.arrays({"images": images})["probabilities"]).max()
    print(f"Ray scored {len(probabilities)} images. The largest difference from one process is {difference:g}")


if __name__ == "__main__":
    main()
