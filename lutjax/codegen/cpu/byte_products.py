"""Sums of four products of bytes, with the instruction that each processor has for them."""

from collections.abc import Set

import numpy as np
from llvmlite import ir

from lutjax.codegen.values import Value, call_function, get_builder, get_ir_type


def has_vnni(features: Set[str], lane_count: int) -> bool:
    return {8: "avxvnni", 16: "avx512vnni"}.get(lane_count) in features


def add_byte_products(features: Set[str], sums: Value, unsigned: Value, signed: Value) -> Value:
    """Adds to each int32 lane of `sums` the dot product of that lane's four bytes in two vectors.

    Args:
        features: those of the processor.
        sums: the accumulator.
        unsigned: int32 lanes whose bytes are from 0 to 127, or to 255 with VNNI.
        signed: int32 lanes whose bytes are from -128 to 127.
    """
    builder, lane_count = get_builder(), sums.lane_count
    sum_type, byte_type = sums.ir.type, get_ir_type(np.int8, 4 * lane_count)
    if has_vnni(features, lane_count):
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lane_count}"
        return Value(call_function(name, sum_type, sums.ir, unsigned.ir, signed.ir), np.int32)
    left, right = (builder.bitcast(vector.ir, byte_type) for vector in (unsigned, signed))
    if "dotprod" in features:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return Value(call_function(name, sum_type, sums.ir, left, right), np.int32)
    pair_type = get_ir_type(np.int16, 2 * lane_count)
    if lane_count > 4:
        names = {
            8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
            16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
        }[lane_count]
        pairs = call_function(f"llvm.x86.{names[0]}", pair_type, left, right)
        ones = ir.Constant(pair_type, [1] * 2 * lane_count)
        return sums + Value(call_function(f"llvm.x86.{names[1]}", sum_type, pairs, ones), np.int32)
    products = Value(left, np.int8).astype(np.int16) * Value(right, np.int8).astype(np.int16)
    return sums + _add_pairs(_add_pairs(products).astype(np.int32))


def _add_pairs(x: Value) -> Value:
    return x.take_lanes(range(0, x.lane_count, 2)) + x.take_lanes(range(1, x.lane_count, 2))
