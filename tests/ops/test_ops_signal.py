"""Fourier transforms against numpy's, and their windows."""

import numpy as np
import pytest
from support import assert_same, by_reference, check, check_op, make_model, node, normal

import onnxops


def parts(z, dtype=np.float32):
    return np.stack([z.real, z.imag], axis=-1).astype(dtype)


@pytest.mark.parametrize("length", [7, 400, 10007])  # a matmul, Cooley-Tukey, and Bluestein for a prime
def test_dft(length):
    x = normal(2, length, 2, dtype=np.float64)
    check_op("DFT", x, oracle=[parts(np.fft.fft(x @ [1, 1j]), np.float64)], atol=1e-9, place="host")


@pytest.mark.parametrize(("length", "place"), [(3, "compiled"), (10, "compiled"), (600, "host")])
def test_one_sided_dft_crops_or_pads_any_axis(length, place):
    x = normal(4, 3, 2)
    check_op(
        "DFT",
        x[..., :1],
        np.int64(length),
        opset=17,
        axis=0,
        onesided=1,
        oracle=[parts(np.fft.rfft(x[..., 0], length, axis=0))],
        place=place,
    )
    check_op(
        "DFT",
        x,
        np.int64(length),
        np.int64(-3),
        onesided=1,
        inverse=1,
        oracle=[np.fft.irfft(x @ [1, 1j], length, axis=0)[..., None].astype(np.float32)],
        place=place,
    )


@pytest.mark.parametrize(("inverse", "width"), [(0, 1), (0, 2), (1, 1), (1, 2)])
def test_a_short_dft_is_compiled(inverse, width):
    def by_numpy(model, feeds):
        z = feeds["x0"] @ [1, 1j][:width]
        return [parts((np.fft.ifft if inverse else np.fft.fft)(z, axis=1))]

    check_op("DFT", normal(2, 12, 50, width), opset=17, axis=1, inverse=inverse, oracle=by_numpy)


def test_a_plan_for_a_small_dft_serves_one_row_and_none():
    def by_numpy(model, feeds):
        return [parts(np.fft.fft(feeds["x"][..., 0], 6))]

    feeds = [{"x": normal(rows, taps, 1)} for rows, taps in [(3, 4), (1, 4), (0, 4), (3, 0)]]
    model = make_model([node("DFT", "x length")], feeds[0], weights={"length": np.array(6)}, dynamic=True)
    assert "host" not in check(model, *feeds, oracle=by_numpy, paths=["compiled"]).report().placement


def test_the_ends_of_a_real_signals_spectrum_have_no_imaginary_part():
    """Or their phase would be pi or -pi by chance."""
    x = normal(40, 96, 1)
    y = onnxops.load(make_model([node("DFT", "x", onesided=1)], {"x": x})).arrays([x])["y"]
    assert_same(y, parts(np.fft.rfft(x[..., 0].astype(float))), atol=1e-4)
    assert not y[:, [0, -1], 1].any()


@pytest.mark.thorough
def test_stft():
    check_op("STFT", normal(2, 40, 1), np.int64(7), normal(9))
    x = normal(2, 20, 2)
    frames = np.lib.stride_tricks.sliding_window_view(x @ [1, 1j], 6, axis=1)[:, ::5]
    check_op("STFT", x, np.int64(5), None, np.int64(6), onesided=0, oracle=[parts(np.fft.fft(frames))])


@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
@pytest.mark.parametrize("periodic", [0, 1])
def test_windows(op, periodic):
    check_op(op, np.int32(13), periodic=periodic, place="host")


@pytest.mark.parametrize("bands, length", [(80, 400), (5, 511), (20, 16)])
def test_mel_weight_matrix(bands, length):
    check_op(
        "MelWeightMatrix", *np.int64([bands, length, 16000]), *np.float32([20, 7600]), oracle=by_reference, place="host"
    )
