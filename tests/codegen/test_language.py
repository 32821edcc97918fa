"""The kernel language and the expressions that it emits, against float64 NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from lutjax.codegen.control import loop_over_vectors
from lutjax.codegen.kernel import Kernel, KernelUnavailableError, Stage
from lutjax.ops.common.conversion import convert_jaxpr
from lutjax.ops.common.emission import emit_expression
from lutjax.ops.common.expressions import INPUT
from tests.support.kernels import HOST, MACHINES, call_between_guards, requires_posix

pytestmark = requires_posix
MAGNITUDES = np.concatenate([np.geomspace(1e-37, 1e38, 500), np.linspace(0, 110, 2000), [np.inf]])
INPUTS = np.concatenate([MAGNITUDES, -MAGNITUDES, [np.nan]]).astype(np.float32)[None]


@dataclasses.dataclass(frozen=True)
class MapKernel(Kernel):
    function: object

    def list_stages(self, operands, results):
        def run_rows(rows):
            for row in rows:
                for [(offset, count)] in loop_over_vectors(operands.width, 1):
                    value = self.function(operands.at(row).load(offset, count))
                    results.at(row).store(offset, value, count)

        return [Stage(operands.shape[0], 1, run_rows)]


def map_values(function, x, machine=HOST, dtype=np.float32):
    result_type = jax.ShapeDtypeStruct(x.shape, dtype)
    return call_between_guards(machine, MapKernel(function), x, result_type)


def map_expression(function, x, machine=HOST):
    expression = convert_jaxpr(jax.make_jaxpr(function)(x.flat[0]), [INPUT])
    dtype = jax.eval_shape(function, x).dtype
    return map_values(lambda value: emit_expression(expression, value), x, machine, dtype)


FUNCTIONS = {
    **{name: (getattr(jnp, name), getattr(np, name)) for name in ("exp", "expm1", "tanh", "log")},
    **{name: (getattr(jnp, name), getattr(np, name)) for name in ("log1p", "sqrt", "sign", "abs")},
    "logistic": (jax.lax.logistic, scipy.special.expit),
    "erf": (jax.lax.erf, scipy.special.erf),
    "erfc": (jax.lax.erfc, scipy.special.erfc),
    "rsqrt": (jax.lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "power": (lambda x: x**3, lambda x: x**3),
    "relu6": (jax.nn.relu6, lambda x: np.clip(x, 0, 6)),
    "softplus": (jax.nn.softplus, lambda x: np.logaddexp(x, 0)),
    "elu": (jax.nn.elu, lambda x: np.where(x > 0, x, np.expm1(x))),
}


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function_matches_float64_over_all_magnitudes(name, machine):
    function, reference = FUNCTIONS[name]
    with np.errstate(all="ignore"):
        expected = reference(INPUTS.astype(np.float64)).astype(np.float32)
    actual = map_expression(function, INPUTS, MACHINES[machine])
    # The tail of erfc magnifies the rounding of its argument's square.
    np.testing.assert_allclose(actual, expected, 1e-5 if name == "erfc" else 6e-7, 2e-38)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(
    "dtype", ["bool", "int8", "uint8", "int16", "uint32", "float16", "bfloat16"]
)
def test_loads_convert_every_dtype(dtype, machine):
    x = np.random.default_rng(0).integers(-200, 200, (3, 37)).astype(jnp.dtype(dtype))
    actual = map_values(lambda value: value.astype(np.float32), x, MACHINES[machine])
    np.testing.assert_array_equal(actual, x.astype(np.float32))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda x: x + x.astype(np.int32), "Expected .* float32; got .* int32"),
        (lambda x: x // 2, "rejects float32"),
        (lambda x: x if x > 0 else -x, "known only at run time"),
    ],
)
def test_type_errors_are_reported(function, message):
    with pytest.raises(KernelUnavailableError, match=message):
        map_values(function, INPUTS)


@pytest.mark.parametrize("function", [jnp.sin, lambda x: x.astype(jnp.int32)])
def test_unsupported_operation_is_named(function):
    with pytest.raises(KernelUnavailableError, match=r"kernels have no `(sin|convert)"):
        map_expression(function, INPUTS)
