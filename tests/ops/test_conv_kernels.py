"""The convolution kernels against float64 NumPy, between guard pages, for the host and for AVX2."""

import collections
import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lutjax import ops
from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.common.conversion import convert_jaxpr
from lutjax.ops.common.expressions import INPUT, Argument
from lutjax.ops.common.target import CPU
from lutjax.ops.conv.chain import ConvChain
from lutjax.ops.conv.forward import ConvInput, ConvOperands, ForwardConvSpec
from lutjax.ops.conv.gradient import KernelGradientSpec
from lutjax.ops.conv.kernels import calls, sharing, tiling
from lutjax.ops.conv.kernels.direct import Vectors
from tests.support.common import assert_close, draw_normal
from tests.support.kernels import MACHINES, call_between_guards, requires_cpu, requires_posix
from tests.support.reference import ReferenceConv

pytestmark = [requires_cpu, requires_posix]
FLOAT32 = np.dtype(np.float32)


@pytest.fixture
def use_guards(monkeypatch):
    """Returns a function that makes kernels run outside XLA, for one of `MACHINES`."""

    def use_machine(seed):
        machine = list(MACHINES.values())[seed % len(MACHINES)]
        monkeypatch.setattr(calls, "get_machine", lambda: machine)
        monkeypatch.setattr(
            calls,
            "call_kernel",
            lambda *a: jax.tree.map(jnp.array, call_between_guards(machine, *a)),
        )

    return use_machine


def make_spec(layer, x, kernel, input_axes=None, output_axes=None, **fields):
    """`x` has channels last, whatever `input_axes` are."""
    window = layer.strides, layer.padding, layer.dilation
    geometry = build_geometry(
        x.shape, kernel.shape, *window, x.shape[-1] // kernel.shape[-2], layer.input_dilation
    )
    axes, inputs = tuple(range(x.ndim)), (ConvInput(x.shape[-1], (1,) * (x.ndim - 2)),)
    layouts = {
        "input_axes": input_axes or axes,
        "kernel_axes": axes,
        "output_axes": output_axes or axes,
    }
    return ForwardConvSpec(
        geometry=geometry, inputs=inputs, dtype=FLOAT32, output_dtype=FLOAT32, **layouts, **fields
    )


def draw_case(rng, strides=(1, 1, 2, 3, 5), widths=None, kernel_sizes=(1, 2, 3, 4, 7)):
    """Returns a layer, its input and kernel, and the layouts of its input and its output."""
    rank = rng.choice((1, 2, 2, 3))
    groups, features, filters = rng.choice(
        widths
        or (
            (1, 3, 17),
            (1, 20, 100),
            (2, 8, 8),
            (1, 64, 1),
            (19, 1, 1),
            (64, 1, 1),
            (19, 4, 2),
            (1, 1, 48),
        )
    )

    def draw_per_axis(options):
        return tuple(rng.choices(options, k=rank))

    padding = tuple(zip(draw_per_axis(range(-1, 5)), draw_per_axis(range(5)), strict=True))
    layer = ReferenceConv(*map(draw_per_axis, (strides, (1, 1, 1, 2, 3), (1, 1, 2, 3))), padding)
    sizes, taps = (
        draw_per_axis({1: (1, 9, 300), 2: (1, 5, 14, 33), 3: (1, 4, 7)}[rank]),
        draw_per_axis(kernel_sizes),
    )
    if not all(layer.get_output_sizes(sizes, taps)):
        return draw_case(rng, strides, widths, kernel_sizes)
    x, kernel = (
        draw_normal(rng.choice((1, 3)), *sizes, groups * features),
        draw_normal(*taps, features, groups * filters),
    )
    axes = tuple(range(x.ndim))
    layouts = axes, axes, (0, *axes[2:], 1), tuple(rng.sample(axes, x.ndim))
    return layer, x, kernel, *rng.choices(layouts, k=2)


def to_layout(array, axes):
    return jnp.asarray(array.transpose(np.argsort(axes)))


def check_forward(form, layer, x, kernel, input_axes, output_axes):
    """Adds a residual and a ReLU, and compares with the reference."""
    residual = draw_normal(*(sums := layer.convolve(x, kernel)).shape, seed=2)
    epilogue = convert_jaxpr(
        jax.make_jaxpr(lambda y, z: jax.nn.relu(y + z))(1.0, 1.0), [INPUT, Argument(1)]
    )
    spec = make_spec(layer, x, kernel, input_axes, output_axes, epilogue=epilogue)
    operands = ConvOperands(
        [[to_layout(x, input_axes)]], jnp.asarray(kernel), [to_layout(residual, output_axes)]
    )
    assert_close(
        spec.run_form(form, CPU, operands)[0].transpose(output_axes), np.maximum(sums + residual, 0)
    )


@pytest.mark.parametrize("seed", range(16))
def test_direct_kernels(seed, use_guards, monkeypatch):
    layer, x, kernel, *layouts = draw_case(random.Random(seed))
    is_depthwise = kernel.shape[-2] == 1 and kernel.shape[-1] == x.shape[-1]
    use_guards(seed)

    monkeypatch.setattr(sharing, "_MAX_TIME_RATIO", -np.inf)

    def choose_tiling(layer, *arguments):  # a layer without weights packs them
        return tiling.choose_tiling(layer, *arguments, vectors if layer.weights else None)

    monkeypatch.setattr(calls, "choose_tiling", choose_tiling)
    for vectors in Vectors.POSITIONS, Vectors.CHANNELS if is_depthwise else Vectors.FILTERS:  # noqa: B007
        check_forward("direct", layer, x, kernel, *layouts)


@pytest.mark.parametrize("seed", range(12))
def test_winograd_kernel(seed, use_guards):
    rng, form = random.Random(seed), f"winograd{3 + seed // 2}"
    while True:
        case = draw_case(rng, [1], ((1, 8, 16), (2, 20, 24), (1, 9, 80)), (2, 3, 3, 4, 5, 9))
        if form in make_spec(*case[:3]).list_kernel_forms():
            break
    use_guards(seed)
    check_forward(form, *case)


@pytest.fixture
def templates(monkeypatch):
    """Makes every template that can run a layer serve it. Returns a function that counts them."""
    sharing.instantiate_kernel.cache_clear()
    monkeypatch.setattr(sharing, "_TEMPLATES", by_layers := collections.defaultdict(list))
    monkeypatch.setattr(sharing, "_MAX_TIME_RATIO", np.inf)
    yield lambda: sum(map(len, by_layers.values()))
    sharing.instantiate_kernel.cache_clear()


# Each is (form, strides, input dilation, dilation, kernel shape, channels, has channels first).
SHARED_LAYERS = [
    ("direct", 1, 1, 1, (1, 1, 20, 40), 20, False),
    ("direct", 2, 1, 1, (3, 3, 3, 17), 3, False),
    ("direct", 1, 1, 1, (3, 5, 1, 35), 35, False),
    ("direct", 1, 2, 1, (4, 4, 16, 2), 16, False),
    ("direct", 1, 1, 9, (3, 24, 24), 24, True),
    ("direct", 1, 1, 1, (3, 3, 1, 6), 6, True),
    ("winograd6", 1, 1, 1, (3, 3, 16, 24), 16, False),
    ("winograd4", 1, 1, 2, (3, 8, 32), 8, True),
]


@pytest.mark.parametrize("index", range(len(SHARED_LAYERS)))
def test_one_kernel_serves_other_shapes(index, use_guards, templates):
    form, *steps, shape, channels, has_channels_first = SHARED_LAYERS[index]
    rank, axes = len(shape) - 2, tuple(range(len(shape)))
    padding = tuple((size // 2 * steps[2],) * 2 for size in shape[:rank])
    layer = ReferenceConv(*((step,) * rank for step in steps), padding)
    layout, counts = (0, *axes[2:], 1) if has_channels_first else axes, set()
    use_guards(index)
    for batch_size, *sizes in (1, 23, 22), (3, 23, 22), (1, 11, 7), (2, 40, 37):
        x = draw_normal(batch_size, *sizes[:rank], channels)
        x[0, 3] *= 1e3 if form != "direct" else 1  # some tiles are then computed directly
        check_forward(form, layer, x, draw_normal(*shape), layout, layout)
        counts.add(templates())
    assert len(counts) == 1


@pytest.mark.parametrize("seed", range(16, 28))
def test_gradient_kernel(seed, use_guards):
    layer, x, kernel, (batch, *spatial, features), output_axes = draw_case(random.Random(seed))
    cotangent, axes = draw_normal(*layer.convolve(x, kernel).shape), tuple(range(x.ndim))
    spec = KernelGradientSpec(
        geometry=make_spec(layer, x, kernel).geometry,
        input_axes=(features, *spatial, batch),
        kernel_axes=(*output_axes[1:-1], output_axes[0], output_axes[-1]),
        output_axes=(axes[-2], *axes[:-2], axes[-1]),
        has_batch_groups=True,
        dtype=FLOAT32,
        output_dtype=FLOAT32,
    )
    use_guards(seed)
    operands = to_layout(x, (batch, *spatial, features)), to_layout(cotangent, output_axes)
    assert_close(
        spec.run_form("direct", CPU, *operands)[0], layer.compute_gradients(x, kernel, cotangent)[1]
    )


# Each layer is (kernel size, stride, channels, whether it is depthwise).
CHAINS = [
    [(1, 1, 72, False), (3, 2, 72, True), (1, 1, 24, False)],
    [(1, 1, 96, False), (5, 1, 96, True), (1, 1, 100, False)],
    [(3, 2, 40, False), (3, 1, 40, True)],
    [(3, 1, 20, True), (1, 1, 3, False)],
]


@pytest.mark.parametrize("index", range(2 * len(CHAINS)))
def test_fused_kernel(index, use_guards, templates):
    use_guards(index)
    check_chain(CHAINS[index // 2], (2, 21, 19))
    template_count = templates()
    check_chain(CHAINS[index // 2], (1, 9, 12) if index % 4 in (0, 3) else (3, 30, 26))
    assert templates() == template_count


def check_chain(chain, shape):
    def normalize(y, mean, scale):
        return jnp.clip((y - mean) * scale + 0.5, 0, 6)

    epilogue = convert_jaxpr(
        jax.make_jaxpr(normalize)(1.0, 1.0, 1.0), [INPUT, Argument(1), Argument(2)]
    )
    x = draw_normal(*shape, 20 if chain[0][3] else 3)
    specs, operands, inputs = [], [], [[jnp.asarray(x)]]
    for size, stride, channels, is_depthwise in chain:
        layer = ReferenceConv((stride,) * 2, (1, 1), (1, 1), ((size // 2,) * 2,) * 2)
        kernel = draw_normal(size, size, 1 if is_depthwise else x.shape[-1], channels) / 4
        vectors = jnp.asarray(draw_normal(2, 1, 1, 1, channels))
        specs.append(make_spec(layer, x, kernel, epilogue=epilogue))
        operands.append(ConvOperands(inputs, jnp.asarray(kernel), list(vectors)))
        x, inputs = (
            np.clip(
                (layer.convolve(x, kernel) - np.array(vectors[0])) * np.array(vectors[1]) + 0.5,
                0,
                6,
            ),
            [],
        )
    assert_close(ConvChain(layers=tuple(specs)).run_form("fused", CPU, *operands)[0], x)


SAME_CONV = ReferenceConv((1, 1), (1, 1), (1, 1), ((1, 1),) * 2)


def assert_winograd_error_is_local(x, kernel):
    """Each error is within 1e-4 of the magnitudes of its own terms, or of its typical filter's."""
    actual = np.asarray(ops.conv_transpose(x, kernel, 1, form="winograd6"))
    with np.errstate(invalid="ignore"):
        expected, scale = SAME_CONV.convolve(x, kernel), SAME_CONV.convolve(abs(x), abs(kernel))
    sizes = np.median(abs(kernel), (0, 1, 2))
    typical_scale = np.median(scale / sizes, -1, keepdims=True) * sizes
    is_finite, scale = np.isfinite(expected), np.maximum(scale, typical_scale)
    np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
    assert (abs(actual[is_finite] - expected[is_finite]) <= 1e-4 * scale[is_finite]).all()


@pytest.mark.parametrize("outlier", [30, 1e3, 1e6, 1e30, np.inf, np.nan])
def test_winograd_keeps_an_input_outlier_to_its_outputs(outlier):
    x = draw_normal(2, 13, 14, 16)
    x[0, 5, 6, 3] = x[1, 0, 0, 0] = x[1, 12, 7] = outlier
    assert_winograd_error_is_local(x, draw_normal(3, 3, 16, 32))


@pytest.mark.parametrize("outlier", [1e3, 1e6])
def test_winograd_keeps_kernel_outliers_to_their_outputs(outlier):
    kernel = draw_normal(3, 3, 16, 32)
    kernel[0, 0, 2, 5] = kernel[2, 1, 7, 6] = outlier
    assert_winograd_error_is_local(np.maximum(draw_normal(2, 13, 14, 16), 0), kernel)


def test_winograd_checks_a_small_filter_on_its_own_scale():
    x, kernel = draw_normal(2, 13, 14, 16), draw_normal(3, 3, 16, 32)
    kernel[..., 3] *= 1e-6
    kernel[0, 0, 1, 3] = 1
    assert_winograd_error_is_local(x, kernel)


@pytest.mark.parametrize("level", [1e-22, 1, 1e25])
def test_winograd_keeps_blank_and_faint_regions(level):
    x = draw_normal(2, 13, 14, 16) * level
    x[0, :, 6:], x[1, 7:] = 0, 1e-6 * x[1, 7:]
    assert_winograd_error_is_local(x, draw_normal(3, 3, 16, 32))


@pytest.mark.parametrize("precision, has_winograd", [("default", True), ("highest", False)])
def test_highest_precision_excludes_winograd(precision, has_winograd):
    spec = make_spec(SAME_CONV, np.empty((1, 56, 56, 64)), np.empty((3, 3, 64, 64)))
    geometry = dataclasses.replace(spec.geometry, precision=(jax.lax.Precision(precision),) * 2)
    [form, *_] = dataclasses.replace(spec, geometry=geometry).list_forms(
        CPU, spec.list_kernel_forms()
    )
    assert form.startswith("winograd") == has_winograd
