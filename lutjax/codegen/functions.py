"""Element-wise functions of values. The transcendental ones take float32, within a few ulps."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import scipy.special
from llvmlite import ir

from lutjax.codegen.kernel import KernelUnavailableError
from lutjax.codegen.values import (
    INDEX,
    Operand,
    Value,
    call_function,
    get_builder,
    get_type_suffix,
    select,
    unify,
)

# ln 2 in two parts. The first has few bits, so its product with an exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_MANTISSA_BITS, _EXPONENT_BIAS = 23, 127


def _call_intrinsic(name: str, *operands: Operand) -> Value:
    values = unify(*operands)
    ir_type = values[0].ir.type
    arguments = (value.ir for value in values)
    result = call_function(f"llvm.{name}.{get_type_suffix(ir_type)}", ir_type, *arguments)
    return Value(result, values[0].dtype)


multiply_add = functools.partial(_call_intrinsic, "fmuladd")
sqrt = functools.partial(_call_intrinsic, "sqrt")
_copy_sign = functools.partial(_call_intrinsic, "copysign")


def _unify_constant_first(first: Operand, second: Operand) -> list[Value]:
    """Puts a constant first, where `maximum` and `minimum` then need no test for NaN."""
    is_constant = not isinstance(second, Value) or isinstance(second.ir, ir.Constant)
    return unify(second, first) if is_constant else unify(first, second)


def maximum(first: Operand, second: Operand) -> Value:
    """Returns the larger operand, or NaN if either is NaN."""
    a, b = _unify_constant_first(first, second)
    larger = select(a > b, a, b)
    return select(a != a, a, larger) if a.dtype.kind == "f" else larger


def minimum(first: Operand, second: Operand) -> Value:
    """Returns the smaller operand, or NaN if either is NaN."""
    a, b = _unify_constant_first(first, second)
    smaller = select(a < b, a, b)
    return select(a != a, a, smaller) if a.dtype.kind == "f" else smaller


def clamp(low: Operand, x: Operand, high: Operand) -> Value:
    return minimum(high, maximum(low, x))


def absolute(x: Value) -> Value:
    return _call_intrinsic("fabs", x) if x.dtype.kind == "f" else select(x < 0, 0 - x, x)


def sign(x: Value) -> Value:
    return select(x > 0, 1, select(x < 0, -1, x))


def reduce_lanes(combine: Callable[[Value, Value], Value], x: Value) -> Value:
    """Returns the reduction of a vector's elements, in every lane."""
    for bit in range(x.lane_count.bit_length() - 1):
        x = combine(x, x.take_lanes([lane ^ (1 << bit) for lane in range(x.lane_count)]))
    return x


def count_true_lanes(mask: Value) -> Value:
    bits = get_builder().bitcast(mask.ir, ir.IntType(mask.lane_count))
    return _call_intrinsic("ctpop", Value(get_builder().zext(bits, ir.IntType(64)), INDEX))


def transpose_vectors(rows: Sequence[Value]) -> list[Value]:
    """Transposes a square matrix, by exchanging ever larger off-diagonal blocks."""
    rows, size = list(rows), len(rows)
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        low = [size + lane - distance if lane & distance else lane for lane in range(size)]
        high = [size + lane if lane & distance else lane + distance for lane in range(size)]
        for index in (index for index in range(size) if not index & distance):
            a, b = rows[index], rows[index + distance]
            rows[index], rows[index + distance] = a.take_lanes(low, b), a.take_lanes(high, b)
    return rows


def divide_up(dividend: Value, divisor: Operand) -> Value:
    return (dividend + divisor - 1) // divisor


def integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1 / integer_power(x, -exponent)
    if exponent == 0:
        return unify(x, 1)[1]
    half = integer_power(x * x, exponent // 2)
    return half * x if exponent % 2 else half


def _evaluate_polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """`coefficients` start with the constant term."""
    result: Operand = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = multiply_add(result, x, coefficient)
    return unify(result, x)[0]


@functools.cache
def _fit_polynomial(
    function: Callable[[float], float], degree: int, end: float, start: float = 0
) -> list[float]:
    """Returns the coefficients of the Chebyshev interpolant on `[start, end]`."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, [start, end])
    return series.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _check_float32(x: Value) -> None:
    if x.dtype != np.float32:
        raise KernelUnavailableError(f"kernels have no transcendental functions of {x.dtype}")


def _split_exponent(x: Value, sign: int = 1, bias: int = 0) -> tuple[Value, Value]:
    """Returns `(n + bias, r)` such that `exp(sign * x) = 2**n * exp(sign * r)`.

    The first is in the low bits of an int32.
    """
    _check_float32(x)
    # Adding 1.5 * 2**23 rounds to an integer, which is then in the low bits.
    shifted = multiply_add(x, sign / math.log(2), offset := 1.5 * 2**_MANTISSA_BITS + bias)
    count = shifted - offset
    return shifted.view(np.int32), multiply_add(
        count, -sign * _LN2_LOW, multiply_add(count, -sign * _LN2_HIGH, x)
    )


def _reduce_exponential(x: Value) -> tuple[Value, Value, Value]:
    """Returns `(a, b, p)` such that `exp(x) = a * b * (1 + p)`, and `a` and `b` are powers of 2."""
    count, remainder = _split_exponent(clamp(-105, x, 90))
    series = _evaluate_polynomial([1 / math.factorial(n) for n in range(1, 8)], remainder)
    biased_sum = (count + 2 * _EXPONENT_BIAS) & 0x1FF
    exponents = biased_sum >> 1, biased_sum - (biased_sum >> 1)
    first, second = ((exponent << _MANTISSA_BITS).view(np.float32) for exponent in exponents)
    return first, second, series * remainder


def exp(x: Value) -> Value:
    first, second, fraction = _reduce_exponential(x)
    return multiply_add(fraction, first, first) * second


def expm1(x: Value) -> Value:
    first, second, fraction = _reduce_exponential(x)
    scale = first * second
    return select(x > 1, exp(x) - 1, multiply_add(fraction, scale, scale - 1))


def tanh(x: Value) -> Value:
    fraction = expm1(-2 * absolute(x))
    return _copy_sign(fraction / (fraction + 2), x)


def _compute_decay(x: float) -> float:
    return math.exp(-x)


def logistic(x: Value) -> Value:
    # Shorter than `exp`, since one power of 2 suffices. At the lower bound it is infinite.
    exponent, remainder = _split_exponent(clamp(-89, x, 87), -1, _EXPONENT_BIAS)
    series = _evaluate_polynomial(_fit_polynomial(_compute_decay, 5, 0.35, -0.35), remainder)
    return 1 / multiply_add(series, (exponent << _MANTISSA_BITS).view(np.float32), 1)


def log(x: Value) -> Value:
    _check_float32(x)
    # Splits x into a power of 2, and a mantissa between sqrt(1 / 2) and sqrt(2).
    offset = int(np.float32(math.sqrt(0.5)).view(np.int32))
    bits = x.view(np.int32) + ((_EXPONENT_BIAS << _MANTISSA_BITS) - offset)
    exponent = ((bits >> _MANTISSA_BITS) - _EXPONENT_BIAS).astype(np.float32)
    mantissa = ((bits & (2**_MANTISSA_BITS - 1)) + offset).view(np.float32)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _evaluate_polynomial([2 / n for n in range(1, 11, 2)], ratio * ratio)
    result = select(x < math.inf, multiply_add(exponent, math.log(2), series), x)
    # As in XLA on CPU, a denormal counts as 0.
    is_zero = absolute(x) < np.finfo(np.float32).tiny
    return select(is_zero, -math.inf, select(x < 0, math.nan, result))


def log1p(x: Value) -> Value:
    # The quotient corrects the rounding of the sum.
    total = 1 + x
    return select((total == 1) | (x == math.inf), x, log(total) * (x / (total - 1)))


def _compute_erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _compute_erfc_ratio(t: float) -> float:
    """Returns `erfc(x) * exp(x * x) / t`, where `t = 2 / (2 + x)`."""
    return float(scipy.special.erfcx(2 / t - 2)) / t


def erfc(x: Value) -> Value:
    t = 2 / (2 + absolute(x))
    ratio = _evaluate_polynomial(_fit_polynomial(_compute_erfc_ratio, 9, 1), t)
    tail = t * ratio * exp(-x * x)
    return select(x < 0, 2 - tail, tail)


def erf(x: Value) -> Value:
    series = x * _evaluate_polynomial(_fit_polynomial(_compute_erf_ratio, 6, 1), x * x)
    return select(absolute(x) < 1, series, _copy_sign(1 - erfc(absolute(x)), x))
