import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cudarun import DeviceError, RequestError, ops
from cudarun.cpu.blocks.attention import attend, round_to_int8
from cudarun.cpu.blocks.base import softmax
from cudarun.model.formats.int8 import round_to_rotated_int8
from cudarun.model.formats.q8_0 import round_to_q8_0
from cudarun.ops import call

pytestmark = pytest.mark.usefixtures("ops_device")
FORMATS = ("q8_0", "bf16")


def normal(*shape, seed=0, std=1.0):
    return np.random.default_rng([seed, *shape]).normal(0, std, shape).astype(np.float32)


def assert_rounded(actual, expected, extra=0.0):
    """Either format is within 1/254 of the largest magnitude in a row."""
    assert actual.shape == expected.shape
    assert actual.dtype == np.float32
    rows = expected.reshape(len(expected), -1)
    error = np.abs(actual - expected).reshape(rows.shape)
    assert (error <= np.abs(rows).max(1, keepdims=True) * (1 / 250 + extra)).all()


def norm_of(x, weights):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weights


def test_quantize_has_llama_cpps_bits_and_bf16_rounds_to_nearest():
    matrix = normal(37, 300)
    assert_array_equal(ops.dequantize(ops.quantize(matrix)), round_to_q8_0(matrix))
    packed = ops.quantize(matrix, "bf16")
    assert_array_equal(ops.dequantize(packed), matrix.astype(ml_dtypes.bfloat16).astype(np.float32))
    assert (packed.shape, packed.format) == ((37, 300), "bf16")


def test_activations_round_to_int8_in_blocks_or_to_bf16():
    x = normal(2, 3, 320)
    expected = round_to_int8(x.reshape(-1, 32)).reshape(x.shape)
    assert_allclose(ops.round_activations(x), expected, rtol=1e-6)
    assert_array_equal(ops.round_activations(x, "bf16"), x.astype(ml_dtypes.bfloat16).astype(np.float32))


@pytest.mark.parametrize(("format", "kernels"), [("q8_0", ["dp4a", "mma", "mma_tiled"]), ("bf16", ["mma"])])
def test_every_matmul_kernel_gives_the_same_product_of_rounded_operands(format, kernels, monkeypatch):
    x, matrix = normal(35, 300), ops.quantize(normal(37, 300), format)
    product = ops.matmul(x, matrix)
    assert_allclose(product, ops.round_activations(x, format) @ ops.dequantize(matrix).T, atol=1e-4)

    launched, launch = [], call.current_kernels().launch
    monkeypatch.setattr(
        call.current_kernels(), "launch", lambda name, *a, **k: (launched.append(name), launch(name, *a, **k))
    )
    for kernel in kernels:
        assert_array_equal(ops.matmul(x, matrix, kernel), product)
        assert launched[-1] == {"dp4a": "gemv_dp4a", "mma": "gemm_split_k", "mma_tiled": "gemm_tiled"}[kernel]


def test_int8_rounds_as_the_cpu_runner_does_and_loses_less_than_q8_0_beside_outliers():
    matrix = normal(37, 384)
    matrix[:, ::40] *= 30
    rounded = ops.dequantize(ops.quantize(matrix, "int8"))
    assert (np.abs(rounded - round_to_rotated_int8(matrix)) < 1e-4).mean() > 0.95
    for int8, q8_0 in [
        (rounded, ops.dequantize(ops.quantize(matrix))),
        (ops.round_activations(matrix, "int8"), ops.round_activations(matrix)),
    ]:
        assert np.std(int8 - matrix) < 0.8 * np.std(q8_0 - matrix)


def test_every_int8_kernel_gives_the_same_product_of_rounded_operands(monkeypatch):
    x, matrix, kernels = normal(35, 384), ops.quantize(normal(37, 384), "int8"), call.current_kernels()
    product = ops.matmul(x, matrix)
    assert_allclose(product, ops.round_activations(x, "int8") @ ops.dequantize(matrix).T, atol=1e-4)

    launched, launch = [], kernels.launch
    monkeypatch.setattr(
        kernels, "launch", lambda name, *a, **k: (launched.append(name), launch(name, *a, **k))
    )
    names = {"dp4a": "gemv_dp4a", "mma": "gemm_split_k", "mma_tiled": "gemm_tiled"}
    for choice, name in (
        names | ({"wgmma": "gemm_wgmma"} if kernels.device.architecture.has_wgmma else {})
    ).items():
        assert_array_equal(ops.matmul(x, matrix, choice), product)
        assert launched[-1] == name
    with pytest.raises(RequestError, match="cannot multiply a q8_0 matrix"):
        ops.matmul(x, ops.quantize(normal(37, 384)), "wgmma")


@pytest.mark.parametrize("tokens", [1, 7, 300])
def test_an_int8_layer_of_experts_is_the_other_ops_put_together(tokens):
    gate, up = normal(4, 128, 256, std=0.1), normal(4, 128, 256, seed=1, std=0.1)
    x, router, down = normal(tokens, 256), normal(4, 256, std=0.1), normal(4, 256, 128, std=0.1)
    experts, gates = ops.route(x, router, 2)
    normalized, expected = ops.rms_norm(x, format="int8"), x.copy()
    for expert in range(4):
        hidden = ops.swiglu(normalized, gate[expert], up[expert], format="int8")
        output = ops.matmul(hidden, ops.quantize(down[expert], "int8"))
        expected += (gates * (experts == expert)).sum(1, keepdims=True) * output
    # The layer rounds each expert's output to bf16.
    assert_allclose(
        ops.moe(x, router, gate, up, down, 2, format="int8"), expected, atol=np.abs(expected).max() / 256
    )


def test_a_plain_matrix_is_multiplied_in_float32_whatever_the_strides_and_types():
    x, matrix = normal(300, 5).T.astype(np.float64), normal(37, 600).astype(np.float16)[:, ::2]
    assert_allclose(ops.matmul(x, matrix), x @ matrix.T, atol=1e-4)
    assert_array_equal(ops.matmul(x[3], matrix), ops.matmul(x, matrix)[3])


@pytest.mark.parametrize("format", FORMATS)
def test_rms_norm_is_right_to_its_format(format):
    x, weights = normal(5, 300, std=1e3), normal(300)
    assert_rounded(ops.rms_norm(x, weights, format=format), norm_of(x, weights))
    assert_rounded(ops.rms_norm(x, format=format), norm_of(x, 1))


def test_softmax_takes_large_and_masked_scores_and_leaves_its_argument_alone():
    x = normal(2, 3, 1001, std=3) + 1e3
    x[0, :, 500:] = -np.inf
    before = x.copy()
    assert_allclose(ops.softmax(x), softmax(x.astype(np.float64)), rtol=1e-5)
    assert_array_equal(x, before)


def test_swiglu_gates_one_product_by_the_other():
    x, gate, up = normal(5, 300), normal(70, 300, std=0.1), normal(70, 300, seed=1, std=0.1)
    gated, plain = (ops.round_activations(x) @ round_to_q8_0(matrix).T for matrix in (gate, up))
    assert_rounded(ops.swiglu(x, gate, up), gated / (1 + np.exp(-gated)) * plain)


@pytest.mark.parametrize(
    ("pairing", "first", "second"),
    [("half", slice(0, 20), slice(20, 40)), ("adjacent", slice(0, 40, 2), slice(1, 40, 2))],
)
def test_rope_turns_each_pair(pairing, first, second):
    x, positions = normal(70, 2, 40), np.arange(70)[::-1] * 3
    turns = np.exp(1j * positions[:, None, None] / 500 ** (np.arange(20) / 20))
    expected = (x[..., first] + 1j * x[..., second]) * turns
    turned = ops.rope(x, positions, theta=500, pairing=pairing)
    assert turned.dtype == np.float16
    assert_allclose(turned[..., first], expected.real, rtol=1e-3, atol=1e-4)
    assert_allclose(turned[..., second], expected.imag, rtol=1e-3, atol=1e-4)
    assert_array_equal(ops.rope(x, pairing=pairing), ops.rope(x, np.arange(70), pairing=pairing))


@pytest.mark.parametrize(("kv_cache", "format", "extra"), [("f16", "q8_0", 2e-3), ("int8", "bf16", 3e-2)])
def test_prefill_attention_is_causal_and_decode_gives_its_bits(kv_cache, format, extra):
    q, k, v = normal(60, 6, 40), normal(300, 2, 40), normal(300, 2, 40, seed=1)
    options = {"kv_cache": kv_cache, "format": format}
    prefilled = ops.prefill_attention(q, k, v, **options)
    assert_rounded(prefilled, attend(q * 40**-0.5, k.swapaxes(0, 1), v.swapaxes(0, 1)), extra)

    rows, signs = np.r_[0, 10:17, 59], np.array([1, -1] * 5, np.float32)[:9, None, None]
    keys, values = np.stack([k] * 9), np.stack([v] * 9) * signs[:, None]
    keys[0, 241:] = values[0, 241:] = np.nan  # beyond its length
    decoded = ops.decode_attention(q[rows], keys, values, rows + 241, **options)
    assert_array_equal(decoded, prefilled[rows] * signs)


@pytest.mark.parametrize("renormalize", [True, False])
def test_route_picks_the_best_experts_with_ties_to_the_lower(renormalize):
    x, router, weights = normal(7, 300), normal(6, 300, std=0.1), normal(300)
    router[4] = router[1]
    probabilities = softmax(norm_of(x, weights) @ router.T)
    probabilities[:, 4] = probabilities[:, 1]
    best = np.argsort(-probabilities, kind="stable")[:, :3]
    expected = np.take_along_axis(probabilities, best, 1)
    experts, gates = ops.route(x, router, 3, norm=weights, renormalize=renormalize)
    assert_array_equal(experts, best)
    assert_allclose(gates, expected / expected.sum(1, keepdims=True) if renormalize else expected, rtol=1e-4)


def layer():
    gate, up = normal(6, 70, 300, std=0.1), normal(6, 70, 300, seed=1, std=0.1)
    return normal(7, 300), normal(6, 300, std=0.1), gate, up, normal(6, 300, 70, std=0.1)


def test_moe_is_the_other_ops_put_together():
    (x, router, gate, up, down), weights = layer(), normal(300)
    experts, gates = ops.route(x, router, 3, norm=weights)
    normalized, expected = ops.rms_norm(x, weights), x.copy()
    for expert in range(6):
        output = ops.matmul(ops.swiglu(normalized, gate[expert], up[expert]), ops.quantize(down[expert]))
        expected += (gates * (experts == expert)).sum(1, keepdims=True) * output
    assert_allclose(ops.moe(x, router, gate, up, down, 3, norm=weights), expected, atol=1e-4)


X, HEADS = np.ones((4, 300), np.float32), np.ones((4, 2, 40), np.float32)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ops.softmax([1.0]), "x must be a NumPy or CuPy array, not a list"),
        (lambda: ops.softmax(np.ones(3, int)), "x must hold floats, not int64"),
        (lambda: ops.softmax(np.array(1.0)), r"x must be \[tokens, classes\], not \[\]"),
        (lambda: ops.softmax(X[:0]), "tokens from 1 to 16,384"),
        (lambda: ops.quantize(X[0]), r"matrix must be \[rows, columns\], not \[300\]"),
        (lambda: ops.quantize(X, "q4"), "format must be 'int8' or 'q8_0' or 'bf16'"),
        (lambda: ops.dequantize(X), "a result of quantize"),
        (lambda: ops.matmul(X, X.T), r"columns = 300 as in x, not \[300, 4\]"),
        (lambda: ops.matmul(X[:, :290], ops.quantize(X)), "columns = 290 as in x"),
        (lambda: ops.matmul(X, X, "mma"), "needs a matrix from quantize"),
        (lambda: ops.matmul(X, ops.quantize(X, "bf16"), "dp4a"), "cannot multiply a bf16 matrix"),
        (lambda: ops.matmul(np.ones((16384, 1)), np.ones((200_000, 1))), "the limit is 8 GiB"),
        (lambda: ops.rms_norm(np.ones(8193)), "hidden from 1 to 8,192"),
        (lambda: ops.rms_norm(X, epsilon=-1), "epsilon must be a number"),
        (lambda: ops.swiglu(X, X, X[:2]), "width = 4 as in gate"),
        (lambda: ops.route(X, X, 5), "top_k must be an integer from 1 to 4"),
        (lambda: ops.moe(*layer()[:4], layer()[3], 3), r"down must be \[experts, hidden, width\]"),
        (lambda: ops.rope(HEADS[..., :12]), "multiple of 8"),
        (lambda: ops.rope(HEADS, X[:, 0]), "positions must hold integers"),
        (lambda: ops.rope(np.zeros((1, 1, 192))), "head_size must be 256, or at most 128, not 192"),
        (lambda: ops.rope(HEADS, pairing="odd"), "'half' or 'adjacent'"),
        (lambda: ops.prefill_attention(HEADS, HEADS[:2], HEADS[:2]), "q has 4 tokens and k only 2"),
        (lambda: ops.prefill_attention(HEADS[:, :1], HEADS, HEADS), "kv_heads must divide"),
        (lambda: ops.prefill_attention(HEADS, HEADS, HEADS, scale=-1), "scale must be a number above 0"),
        (lambda: ops.decode_attention(HEADS[:1], HEADS[None], HEADS[None], np.array([5])), "from 1 to 4"),
        (lambda: ops.kernel_source("../README.md"), "'route.cu'"),
    ],
)
def test_a_mistake_is_named(mistake, message):
    with pytest.raises(RequestError, match=message):
        mistake()


def test_running_out_of_memory_is_a_device_error(device, monkeypatch):
    def refuse(nbytes):
        raise MemoryError("none is free")

    monkeypatch.setattr(device, "allocate", refuse)
    with pytest.raises(DeviceError, match="out of memory"):
        ops.softmax(X)


@pytest.mark.gpu
def test_cupy_arrays_give_cupy_arrays_with_the_bits_of_numpy(device):
    cupy = device.cupy
    q, k, v = normal(60, 6, 40), normal(300, 2, 40), normal(300, 2, 40, seed=1)
    x, router, gate, up, _ = layer()
    cases = [
        (lambda matrix: ops.dequantize(ops.quantize(matrix)), router),
        (lambda x, matrix: ops.matmul(x, ops.quantize(matrix)), x, router),
        (lambda x: ops.matmul(x[::2], router), x),
        (ops.rms_norm, x, router[0]),
        (lambda x: ops.softmax(x.T), x),
        (ops.swiglu, x, gate[0], up[0]),
        (lambda k, positions: ops.rope(k, positions, pairing="adjacent"), k, np.arange(300)),
        (ops.prefill_attention, q, k, v),
        (ops.decode_attention, q[:1], k[None], v[None], np.array([99])),
        (lambda x, router: ops.route(x, router, 3)[0], x, router),
        (lambda *arrays: ops.moe(*arrays, 3), *layer()),
    ]
    for function, *arrays in cases:
        result = function(*map(cupy.asarray, arrays))
        assert isinstance(result, cupy.ndarray)
        assert_array_equal(result.get(), function(*arrays), strict=True)


@pytest.mark.gpu
def test_an_op_waits_for_the_callers_stream(device):
    cupy = device.cupy
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros((4096, 8192), np.float32)
        ops.softmax(x[:1])  # compiles, so that the next call comes at once
        for _ in range(300):
            x[:, ::2] += np.float32(1 / 128)
        result = ops.softmax(x[-1]).get()
    assert_allclose(result[0] / result[1], np.exp(300 / 128), rtol=1e-5)
