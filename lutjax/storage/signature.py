"""The canonical signature of a traced model: its operations, their parameters and its constants."""

import collections
import dataclasses
import enum
import functools
import hashlib
import numbers
import re
import types
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lutjax.graph import jaxprs
from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Graph, Node, Value
from lutjax.ops.common.hashing import compute_digest
from lutjax.sharding.arrays import copy_to_host

LAYER_PRIMITIVES = ("conv_general_dilated", "dot_general")
# They select names, devices, schedules or derivatives, and do not affect the values.
_IGNORED_PARAMS = frozenset(
    """name weak_type unroll inline keep_unused donated_invars compiler_options_kvs prevent_cse
    policy sharding out_sharding in_shardings out_shardings in_layouts out_layouts ctx_mesh mesh
    devices srcs copy_semantics computation jvp_jaxpr_fun fwd_jaxpr_thunk bwd out_trees
    symbolic_zeros debug_info name_and_src_info""".split()  # noqa: SIM905
)
_MAX_ULPS = 4
# Another JAX, device or x64 setting computes an array, such as of sinusoids, with other rounding.
_RECOMPUTED_TOLERANCE = 1e-4
# A smaller array in a different trace may have been created by JAX itself.
_MIN_USER_CONSTANT_SIZE = 16


@dataclasses.dataclass(frozen=True)
class Signature:
    """Identifies what a model computes from its weights and arguments.

    Attributes:
        digest: of the operations, their parameters, bodies and connections, and of all types.
        operations: the count of each primitive and shape, to name a difference.
        constants: flat, in the order in which `digest` visits them.
    """

    digest: str
    operations: Mapping[str, int]
    constants: Sequence[np.ndarray]

    def is_identical(self, other: "Signature") -> bool:
        pairs = zip(self.constants, other.constants, strict=False)
        return self.digest == other.digest and all(a.tobytes() == b.tobytes() for a, b in pairs)

    def find_changed_constant(self, other: "Signature", is_same_environment: bool) -> str | None:
        """Describes a constant that differs by more than the rounding of its computation."""
        if self.digest == other.digest:
            pairs = list(zip(self.constants, other.constants, strict=True))
        else:
            # Only the arrays that neither trace shares with the other can be paired, by their size.
            saved = _find_unmatched_constants(self, other)
            actual = _find_unmatched_constants(other, self)
            pairs = [(a, b) for a in saved for b in actual if a.size == b.size]
        for expected, constant in pairs:
            tolerance = 0 if is_same_environment or expected.size == 1 else _RECOMPUTED_TOLERANCE
            if (index := _find_mismatch(expected, constant, tolerance)) is not None:
                element = f"element {index:,} of a constant array" if expected.size > 1 else ""
                return f"{element or 'a constant'} is {constant[index]}, not {expected[index]}"
        return None


def compute_signature(graph: Graph) -> Signature:
    constants: list[np.ndarray] = []
    return Signature(_digest_graph(graph, constants), count_operations(graph), constants)


def count_operations(graph: Graph) -> dict[str, int]:
    return collections.Counter(
        " ".join([node.name, *(str(list(value.shape)) for value in node.outputs)])
        for node in graph.walk_all()
        if not (node.is_reshape or node.bodies)
    )


def describe_changes(saved: Mapping[str, int], actual: Mapping[str, int]) -> str | None:
    """Names a few of the operations that were removed or added, layers first."""
    old, new = collections.Counter(saved), collections.Counter(actual)

    def format_names(names: Iterable[str]) -> str:
        return ", ".join(sorted(names, key=lambda name: not name.startswith(LAYER_PRIMITIVES))[:3])

    differences = [("lacks", old - new), ("adds", new - old)]
    changes = [f"it {verb} {format_names(names)}" for verb, names in differences if names]
    return ", and ".join(changes) or None


def _digest_graph(graph: Graph, constants: list[np.ndarray]) -> str:
    # What a ref holds depends on the order of its reads and writes, which no operand shows.
    ref_nodes = [n for n in graph.nodes if any(jaxprs.is_ref(value.aval) for value in n.inputs)]
    ref_order = {node: index for index, node in enumerate(ref_nodes)}

    @functools.cache
    def describe_node(node: Node) -> tuple[object, ...]:
        params = {name: param for name, param in node.params.items() if name not in _IGNORED_PARAMS}
        if jaxprs.has_external_effects(node.equation):
            params.pop("callback", None)
        described = ((name, _describe_param(params[name], constants)) for name in sorted(params))
        types = [_describe_type(value.aval) for value in node.outputs]
        return node.name, [pair for pair in described if pair[1]], types, ref_order.get(node)

    def describe_constant(value: Value) -> str:
        if jaxprs.is_ref(value.aval):
            return _describe_type(value.aval)
        constants.append(copy_to_host(value.constant).ravel())
        return f"constant {len(constants)} {constants[-1].dtype} {value.shape}"

    roots = [*graph.outputs, *(value for node in ref_nodes for value in node.inputs)]
    return compute_digest(
        compute_fingerprint(roots, graph.inputs, describe_node, describe_constant),
        [_describe_type(value.aval) for value in roots],
        list(map(describe_node, ref_nodes)),
    )


def _describe_type(aval: object) -> str:
    return f"{getattr(aval, 'dtype', type(aval).__name__)} {getattr(aval, 'shape', '')}"


def _describe_param(param: Any, constants: list[np.ndarray]) -> object:
    """Returns plain data that is equal in every process, and empty for an unset parameter."""
    describe_item = functools.partial(_describe_param, constants=constants)
    match param:
        case None:
            return None
        case jaxprs.Jaxpr():
            return _digest_graph(Graph(param), constants)
        case enum.Enum() | np.dtype():
            return param.name
        case numbers.Number() | np.generic() | str() | bytes():
            return str(param)
        case np.ndarray():
            return param.dtype.name, param.shape, hashlib.sha256(param.tobytes()).hexdigest()
        case tuple() | list():
            return list(map(describe_item, param))
        case Mapping():
            return sorted(
                ([str(key), describe_item(item)] for key, item in param.items()), key=repr
            )
        case frozenset() | set():
            return sorted(map(str, param))
        case functools.partial():
            return describe_item([param.func, param.args, param.keywords])
        case types.FunctionType():
            cells = (cell.cell_contents for cell in param.__closure__ or ())
            captured = [x for x in cells if isinstance(x, numbers.Number | str | np.ndarray)]
            return describe_item([param.__code__, param.__defaults__, captured])
        case types.CodeType():
            return describe_item([param.co_code, param.co_names, param.co_consts])
        case jax.core.ShapedArray():
            return _describe_type(param)
    if dataclasses.is_dataclass(param) and not isinstance(param, type):
        names = (field.name for field in dataclasses.fields(param))
        return describe_item(
            {name: getattr(param, name) for name in names if name not in _IGNORED_PARAMS}
        )
    if isinstance(getattr(param, "params", None), Mapping):  # a hijax operation
        return describe_item({name: getattr(p, "jaxpr", p) for name, p in param.params.items()})
    return re.sub(r"0x[0-9a-f]+", "", repr(param))


def _find_unmatched_constants(signature: Signature, other: Signature) -> list[np.ndarray]:
    return [
        constant
        for constant in signature.constants
        if constant.size >= _MIN_USER_CONSTANT_SIZE
        and not any(
            constant.size == candidate.size
            and _find_mismatch(constant, candidate, _RECOMPUTED_TOLERANCE) is None
            for candidate in other.constants
        )
    ]


def _find_mismatch(expected: np.ndarray, actual: np.ndarray, tolerance: float) -> int | None:
    """Returns the first index at which they differ by more than their last bits and `tolerance`."""
    if expected.tobytes() == actual.tobytes():
        return None
    is_equal = expected == actual
    if jnp.issubdtype(expected.dtype, jnp.inexact):
        ulps = _MAX_ULPS if expected.itemsize > 2 else 1
        relative = max(ulps * float(jnp.finfo(expected.dtype).eps), tolerance)
        expected, actual = (
            x if np.iscomplexobj(x) else x.astype(float) for x in (expected, actual)
        )
        # A float64 computation leaves its rounding error where the exact result is 0, as sin(pi).
        magnitudes = abs(expected[np.isfinite(expected) & (expected != 0)])
        scale = np.median(magnitudes) if len(magnitudes) > 1 else 0
        absolute = scale * max(tolerance, 64 * np.finfo(np.float64).eps)
        is_equal = np.isclose(actual, expected, relative, absolute, equal_nan=True)
    return None if is_equal.all() else int(is_equal.argmin())
