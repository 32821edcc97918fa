"""Every implementation of every op against float64 NumPy, and the rules that `Op` gives them all.

An implementation that is added to an op's list is tested here, on each case that it supports.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lutjax import ops
from lutjax.codegen.cuda import ptx
from lutjax.ops.common.arguments import build_geometry
from lutjax.ops.common.op import Op
from lutjax.ops.common.target import PORTABLE, get_default_target
from lutjax.ops.conv.base import ConvSpec
from lutjax.ops.conv.chain import ConvChain
from lutjax.ops.conv.convolution import FORMS
from lutjax.ops.conv.forward import ConvOperands, build_channels_last_spec
from lutjax.ops.head.steps import CodeProductOp, CutoffOp, RescoringOp
from lutjax.ops.lookup.descriptions import LookupOp
from lutjax.ops.zeros.repeats import SkipRepeatsOp
from tests.support.common import IS_CPU, assert_close, convolve, draw_ids, draw_normal
from tests.support.head import draw_hidden_states, make_clustered_head_params
from tests.support.reference import ReferenceConv
from tests.support.zeros import compute_reference_skip_mask

EMBEDDING, KERNEL, BIAS = draw_normal(23, 8), draw_normal(3, 8, 21), draw_normal(21)


def make_conv_case(rank, input_dilation, features, groups, filters=3):
    layer = ReferenceConv((1,) * rank, (1,) * rank, (input_dilation,) * rank, ((2, 2),) * rank)
    x = draw_normal(2, *[5] * rank, features * groups)
    kernel = draw_normal(*[2 * input_dilation] * rank, features, filters * groups)
    arguments = kernel, input_dilation, layer.padding
    function = lambda x: ops.conv_transpose(x, *arguments, groups=groups)  # noqa: E731
    return function, x, layer.convolve(x, kernel)


def make_kernel_gradient_case():
    layer = ReferenceConv((2,), (1,), (1,), ((1, 1),))
    x, cotangent = draw_normal(2, 9, 3), draw_normal(2, 5, 4)
    expected = layer.compute_gradients(x, np.zeros((3, 3, 4)), cotangent)[1]
    return lambda x: ops.conv_kernel_grad(x, cotangent, 3, 2, 1), x, expected


def make_pool_gradient_case():
    layer, cotangent = ReferenceConv((2,), (1,), (1,), ((0, 0),)), draw_normal(2, 4, 3)
    expected = layer.compute_gradients(np.zeros((2, 9, 3)), np.full((3, 1, 3), 1 / 3), cotangent)[0]
    return lambda y: ops.avg_pool_grad(y, (2, 9, 3), 3, 2), cotangent, expected


def make_lookup_case():
    table, ids = ops.build_table(EMBEDDING, KERNEL), draw_ids(2, 9)
    return functools.partial(ops.lookup_conv, table), ids, convolve(EMBEDDING[ids], KERNEL)


def make_pooled_lookup_case(pool):
    table, ids = ops.build_table(EMBEDDING, KERNEL), draw_ids(2, 9)
    expected = getattr(np.maximum(convolve(EMBEDDING[ids], KERNEL) + BIAS, 0), pool)(1)
    options = {"pool": pool, "bias": BIAS, "activation": jax.nn.relu}
    return functools.partial(ops.lookup_pool, table, **options), ids, expected


def make_head_case():
    params, hidden = make_clustered_head_params(), draw_hidden_states(2)
    head = ops.cluster_head(params["weights"], params["bias"], threshold=-np.inf)
    expected = hidden.astype(np.float64) @ np.asarray(params["weights"]).T + params["bias"]
    return functools.partial(ops.head_logits, head), hidden, expected


def make_zeros_case():
    x = draw_normal(2, 20, 8)
    y = convolve(x, KERNEL, padding=(1, 1))
    expected = np.where(compute_reference_skip_mask(y, ops.Sampling()), 0, np.maximum(y, 0))
    return lambda x: ops.skip_zeros_conv(x, KERNEL), x, expected


def make_constant_region_case():
    x = draw_normal(2, 80, 8)
    x[:, 20:] = 1
    geometry = build_geometry(x.shape, KERNEL.shape, 1, "VALID", 1, groups=1)
    op = SkipRepeatsOp(layer=build_channels_last_spec(geometry, np.float32, np.float32))
    return lambda x: jax.jit(op)(ConvOperands([[x]], KERNEL))[0], x, convolve(x, KERNEL)


# Each returns a function that calls one op, its argument, and the float64 result.
CASES = {
    "transposed": functools.partial(make_conv_case, 2, 2, 8, 1),
    "depthwise": functools.partial(make_conv_case, 1, 2, 1, 4, filters=1),
    "depth multiplier": functools.partial(make_conv_case, 1, 2, 1, 4),
    "3-D": functools.partial(make_conv_case, 3, 1, 4, 1),
    "kernel gradient": make_kernel_gradient_case,
    "pooling gradient": make_pool_gradient_case,
    "lookup": make_lookup_case,
    "lookup with maximum": functools.partial(make_pooled_lookup_case, "max"),
    "lookup with sum": functools.partial(make_pooled_lookup_case, "sum"),
    "head": make_head_case,
    "zeros": make_zeros_case,
    "constant regions": make_constant_region_case,
}
CUDA_CASES = {"depthwise", "pooling gradient", "head", *(x for x in CASES if "lookup" in x)}


def find_op(function, x):
    """Returns the op that `function` calls."""
    pending = [jax.make_jaxpr(function)(x)]
    for jaxpr in pending:
        for equation in jaxpr.eqns:
            if isinstance(equation.params.get("op"), Op):
                return equation.params["op"]
            pending += [param for param in equation.params.values() if hasattr(param, "eqns")]
    raise AssertionError("the function calls no op")


def list_all_forms(op):
    is_conv = isinstance(op, ConvSpec)
    if is_conv:
        has_kernels = IS_CPU or op.has_cuda_kernel(get_default_target())
        return [*op.list_kernel_forms() * has_kernels, *op.estimate_plain_costs(), "original"]
    return op.list_forms(get_default_target())


@pytest.mark.parametrize("name", CASES)
def test_every_implementation_matches_float64(name, monkeypatch):
    function, x, expected = CASES[name]()
    op = find_op(function, x)
    for form in list_all_forms(op):
        monkeypatch.setattr(type(op), "list_forms_for", lambda *_, form=form: [form])
        jax.clear_caches()
        assert_close(function(x), expected)
    jax.clear_caches()


def test_cases_cover_every_op_and_every_implementation():
    op_list = [find_op(*make_case()[:2]) for make_case in CASES.values()]
    bases = {Op, ConvSpec, LookupOp}
    op_types = {cls for base in bases for cls in base.__subclasses__()} - bases
    op_types = {t for t in op_types if t.__module__.startswith("lutjax.ops")}
    # test_conv_kernels.py and test_head_cuda.py have the ops that are parts of others.
    assert set(map(type, op_list)) == op_types - {ConvChain, CodeProductOp, CutoffOp, RescoringOp}
    assert {form for op in op_list for form in list_all_forms(op)} >= set(FORMS)
    for op in op_list:
        assert hash(op) == hash(dataclasses.replace(op)) and (
            isinstance(op, ConvSpec) or op.list_forms(PORTABLE)
        )


@pytest.mark.parametrize("name", CASES)
def test_vmap_matches_a_loop(name):
    function, x, expected = CASES[name]()
    actual = jax.jit(jax.vmap(function, 1))(np.stack([x, x[::-1]], 1))
    assert_close(actual, np.stack([expected, function(x[::-1])]))


@pytest.mark.parametrize("name", ["transposed", "kernel gradient", "pooling gradient"])
def test_linear_op_has_a_tangent_and_a_transpose(name):
    function, x, expected = CASES[name]()
    assert_close(jax.jvp(function, [2 * x], [x])[1], expected)
    [gradient] = jax.linear_transpose(function, x)(jnp.asarray(expected, x.dtype))
    np.testing.assert_allclose(np.vdot(gradient, x), np.vdot(expected, expected), 1e-5)


@pytest.mark.parametrize("name", CASES)
def test_target_is_chosen_at_lowering(name):
    function, x, _ = CASES[name]()
    traced = jax.jit(function).trace(x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "inlineable" not in text and "custom_call @lutjax_" not in text
    assert (ptx.LAUNCH_TARGET in text) == (name in CUDA_CASES)
    for platform in "rocm", "tpu":
        assert ptx.LAUNCH_TARGET not in traced.lower(lowering_platforms=(platform,)).as_text()
    exported = jax.export.export(jax.jit(function), platforms=["cuda"])(x)
    assert "custom_call" not in exported.mlir_module()
    if name == "transposed":
        assert "custom_call @lutjax_" in traced.lower(lowering_platforms=("cpu",)).as_text()
