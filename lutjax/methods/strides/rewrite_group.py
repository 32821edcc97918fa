"""The packed weights and the rewrites of layers that are applied together."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lutjax.graph.fingerprint import compute_fingerprint
from lutjax.graph.nodes import Value
from lutjax.graph.patterns.axes import find_weight_axes
from lutjax.graph.patterns.broadcasts import UnbroadcastValue
from lutjax.graph.replay import Replacement, Rewrite, evaluate_values
from lutjax.methods.strides.autotuner import ConvAutotuner
from lutjax.methods.strides.chains import find_chains
from lutjax.methods.strides.layer_op import bind_layer, build_replacements
from lutjax.methods.strides.match import ConvMatch
from lutjax.ops.common.target import get_default_target
from lutjax.ops.conv.base import DIRECT, KERNEL_FORMS, ConvSpec
from lutjax.ops.conv.chain import ConvChain
from lutjax.ops.conv.convolution import FORMS
from lutjax.ops.conv.forward import ForwardConvSpec, Packing
from lutjax.planning.rules import Match, RejectionError, RewriteGroup
from lutjax.sharding.arrays import find_filter_sharding

# At another input shape, the estimated speedup above which a different form replaces the plan's.
_MIN_SPEEDUP_TO_SWITCH_FORM = 1.4
# Larger weights keep an array of their own, since concatenating them takes as much memory again.
_MAX_MERGED_SIZE = 2**19
# A timing of one layer omits a cost of XLA's operation beside a kernel: the threads of each must be
# woken for the other. That outweighs these losses, of which a small layer's is microseconds.
_MIN_SPEEDUP_BETWEEN_KERNELS, _MIN_SMALL_LAYER_SPEEDUP, _MAX_SMALL_SIZE = 0.85, 0.5, 2**17


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class StridesMatch(Match):
    """A layer that `SplitStrides` can rewrite.

    `node` is the layer's node, or the outermost enclosing node that cannot be rebuilt.
    """

    layer: ConvMatch
    spec: ConvSpec
    has_packed_weights: bool
    has_adjacent_layer: bool

    def list_forms(self, weights: Mapping[str, Any]) -> list[str]:
        """Returns the forms to time, the best first. Raises `RejectionError` if there is none."""
        kernel = self.layer.kernel if self.has_packed_weights else None
        if (
            kernel
            and find_filter_sharding(weights, find_weight_axes(kernel, range(len(kernel.shape))))[1]
            > 1
        ):
            raise RejectionError(
                "its kernel is sharded, and XLA's own operation then moves the least data"
            )
        if forms := self.spec.list_forms(
            get_default_target(), (*KERNEL_FORMS, *FORMS) if kernel else ()
        ):
            return forms
        raise RejectionError("no block of it fits in a kernel's scratch memory")


def list_kernel_forms(match: StridesMatch, weights: Mapping[str, Any]) -> list[str]:
    """Returns those of `match.list_forms` that are CPU kernels, which may be none."""
    if not get_default_target().has_cpu_kernels:
        return []
    try:
        return [form for form in match.list_forms(weights) if form in KERNEL_FORMS]
    except RejectionError:
        return []


def _list_vectors(layer: ConvMatch) -> Iterator[tuple[int, UnbroadcastValue]]:
    """Yields each epilogue operand that can be packed with the weights, after its index."""
    spec = layer.spec
    assert isinstance(spec, ForwardConvSpec)
    axis = spec.output_axes[-1] if spec.geometry.axes else -1
    has_channel_axis = bool(spec.geometry.axes) or spec.output_axes == (0, 1)
    for index, operand in enumerate(
        layer.epilogue.operands if layer.epilogue and has_channel_axis else ()
    ):
        is_vector = math.prod(operand.shape) == operand.shape[axis] in (1, spec.geometry.channels)
        is_float = operand.value.dtype in (np.float32, jnp.bfloat16, np.float16)
        if is_vector and is_float and operand.source.is_input_independent:
            yield index, operand


def count_packed_bytes(layer: ConvMatch, form: str) -> int:
    spec = layer.spec
    assert isinstance(spec, ForwardConvSpec) and layer.kernel
    if form in KERNEL_FORMS:
        return 4 * spec.count_packed_elements(form, len(list(_list_vectors(layer))))
    return _count_plain_bytes(spec, form, layer.kernel.shape, layer.kernel.dtype)


@functools.lru_cache(1024)
def _count_plain_bytes(
    spec: ForwardConvSpec, form: str, shape: tuple[int, ...], dtype: np.dtype
) -> int:
    packed = jax.eval_shape(
        functools.partial(spec.pack_weights, form), jax.ShapeDtypeStruct(shape, dtype)
    )
    return int(packed.size * packed.dtype.itemsize)


def _identify_vector(operand: UnbroadcastValue) -> str:
    return compute_fingerprint([operand.source]) + repr(
        [node.outputs[0].dtype for node in operand.nodes if node.name == "convert_element_type"]
    )


class _PackedLayer(NamedTuple):
    """One layer's part of the precomputed array. `vectors` are by their fingerprints."""

    match: StridesMatch
    form: str
    offset: int
    vectors: Mapping[str, UnbroadcastValue]


class ConvRewriteGroup(RewriteGroup):
    """One layer, one chain, or the layers of one loop. All calls of a layer share its weights.

    The weights for kernels are concatenated. Those for a plain JAX form keep their shape, so they
    are packed only if the group has one layer.

    Args:
        name: the name of the group's form.
        forms: the form of each distinct layer, in the order of `matches`.
    """

    has_kernels = reads_sources = is_overridable = True

    def __init__(
        self, matches: Sequence[StridesMatch], name: str, forms: Sequence[str], force: bool
    ) -> None:
        self._name, self._is_forced, self.config = name, force, {"forms": tuple(forms)}
        self.forms_by_key = dict(
            zip(dict.fromkeys(match.key for match in matches), forms, strict=True)
        )
        self._specs = frozenset(match.spec for match in matches)
        self._packed: dict[str, _PackedLayer] = {}
        sources, offset = list[Value](), 0
        for match in matches:
            form, kernel = self.forms_by_key[match.key], match.layer.kernel
            if (
                kernel
                and match.has_packed_weights
                and match.key not in self._packed
                and (form in KERNEL_FORMS or len(forms) == 1)
            ):
                vectors = [
                    vector for _, vector in _list_vectors(match.layer) if form in KERNEL_FORMS
                ]
                by_fingerprint = {_identify_vector(x): x for x in vectors}
                self._packed[match.key] = _PackedLayer(match, form, offset, by_fingerprint)
                sources += [kernel, *(vector.source for vector in by_fingerprint.values())]
                offset += self.count_bytes(match) // 4
        if all(match.has_adjacent_layer for match in matches) and set(forms) <= set(KERNEL_FORMS):
            is_small = all(
                math.prod(x.shape) <= _MAX_SMALL_SIZE
                for m in matches
                for x in (*m.layer.inputs, m.layer.output)
            )
            self.min_speedup = (
                _MIN_SMALL_LAYER_SPEEDUP if is_small else _MIN_SPEEDUP_BETWEEN_KERNELS
            )
        self.is_mergeable = set(forms) <= set(KERNEL_FORMS) and 0 < offset <= _MAX_MERGED_SIZE
        self.sources = list(dict.fromkeys(sources))
        self.signature = [(layer.form, *layer.vectors) for layer in self._packed.values()]

    @classmethod
    def from_forms(cls, forms: Mapping[StridesMatch, str]) -> "ConvRewriteGroup":
        """Returns the group of these matches. The calls of one layer have the first one's form."""
        forms_by_key: dict[str, str] = {}
        for match, form in forms.items():
            forms_by_key.setdefault(match.key, form)
        return cls(list(forms), "by size", list(forms_by_key.values()), force=False)

    def precompute(self, *sources: Array) -> Array | tuple[()]:
        arrays, parts = dict(zip(self.sources, sources, strict=True)), []
        for match, form, _, vectors in self._packed.values():
            assert isinstance(match.spec, ForwardConvSpec) and match.layer.kernel
            vector_arrays = [vector.read_array(arrays) for vector in vectors.values()]
            parts.append(
                match.spec.pack_weights(
                    form, jnp.asarray(arrays[match.layer.kernel]), vector_arrays
                )
            )
        return jnp.concatenate(parts) if parts else ()

    def count_bytes(self, match: Match) -> int:
        if not (layer := self._packed.get(match.key)):
            return 0
        spec = layer.match.spec
        assert isinstance(spec, ForwardConvSpec)
        if layer.form in KERNEL_FORMS:
            return 4 * spec.count_packed_elements(layer.form, len(layer.vectors))
        return count_packed_bytes(layer.match.layer, layer.form)

    def build_forms(
        self, matches: Sequence[StridesMatch]
    ) -> dict[str, list[Rewrite | Replacement]]:
        chooser = ConvAutotuner(
            self._is_forced, is_timed=False, planned=frozenset(match.spec for match in matches)
        )
        nested = [match for match in matches if match.layer.node is not match.node]
        layers_by_node = {match.layer.node: match.layer for match in nested}
        rewrites: list[Rewrite | Replacement] = [
            *build_replacements(dict.fromkeys(m.node for m in nested), chooser, layers_by_node.get)
        ]
        specs = {
            match.layer: self.get_planned_spec(match) for match in matches if match not in nested
        }
        packed_layers = [
            layer
            for layer, spec in specs.items()
            if isinstance(spec, ForwardConvSpec) and spec.packing and spec.packing.form == DIRECT
        ]
        chains = {chain[-1]: chain for chain in find_chains(packed_layers)}
        inner_layers = {layer for chain in chains.values() for layer in chain[:-1]}
        for layer, spec in specs.items():
            if spec is None:
                rewrites.append(
                    Replacement(
                        layer.inputs,
                        (layer.output,),
                        functools.partial(bind_layer, layer, chooser, False),
                    )
                )
            elif layer not in inner_layers:
                rewrites.append(
                    _build_rewrite({x: specs[x] for x in chains.get(layer, [layer])}, chooser)
                )
        return {self._name: rewrites}

    def get_planned_spec(self, match: StridesMatch) -> ConvSpec | None:
        """Returns the op with its form and packing, or None if another form is far faster."""
        if match.key not in self.forms_by_key:
            return None
        spec, form, packed = match.spec, self.forms_by_key[match.key], self._packed.get(match.key)
        if spec not in self._specs:
            usable_forms = {form, DIRECT} if packed and form in KERNEL_FORMS else {form}
            # The estimates of the other forms include the packing of their weights.
            target = get_default_target()._replace(is_export=form not in KERNEL_FORMS)
            costs = spec.estimate_costs(target, usable_forms if packed else ())
            best_form = min(usable_forms, key=lambda name: (costs.get(name, math.inf), name))
            if costs and costs.get(best_form, math.inf) > _MIN_SPEEDUP_TO_SWITCH_FORM * min(
                costs.values()
            ):
                return None
            form = best_form
        if not (packed and isinstance(spec, ForwardConvSpec)):
            return dataclasses.replace(spec, form=form)
        operand_count = len(match.layer.epilogue.operands) if match.layer.epilogue else 0
        indices = dict(zip(packed.vectors, range(len(packed.vectors)), strict=True))
        vector_indices = {
            index: indices.get(_identify_vector(x)) for index, x in _list_vectors(match.layer)
        }
        packing = Packing(
            packed.form, packed.offset, tuple(map(vector_indices.get, range(operand_count)))
        )
        return dataclasses.replace(spec, form=form, packing=packing)


def read_packed_operands(
    layer: ConvMatch,
    spec: ConvSpec,
    packed: Any,
    arrays: Mapping[Value, Array],
    has_inputs: bool = True,
) -> tuple[Any, ...]:
    """Like `layer.read_operands`, with `packed` in place of the arrays that `spec` finds in it."""
    operands = layer.read_operands(list(map(arrays.get, layer.inputs)), has_inputs)
    if not (isinstance(spec, ForwardConvSpec) and spec.packing):
        return operands
    pairs = zip(operands[0].epilogue_operands, spec.packing.vector_indices, strict=True)
    others = [array if index is None else None for array, index in pairs]
    return (operands[0]._replace(epilogue_operands=others, packed=packed),)


def _build_rewrite(specs: Mapping[ConvMatch, Any], chooser: ConvAutotuner) -> Rewrite:
    """Returns the rewrite of one layer, or of a chain."""
    layers = list(specs)
    intermediates, output = {layer.output for layer in layers[:-1]}, layers[-1].output
    inputs = tuple(
        dict.fromkeys(x for layer in layers for x in layer.inputs if x not in intermediates)
    )

    def emit(packed: Array, arrays: dict[Value, Array]) -> list[Array]:
        operands: list[Any] = []
        for layer, spec in specs.items():
            operands += read_packed_operands(layer, spec, packed, arrays, layer is layers[0])
        op = ConvChain(layers=tuple(specs.values())) if intermediates else specs[layers[0]]
        return [op(*operands)[0].reshape(output.shape)]

    def run_differentiable(*arrays: Array) -> list[Array]:
        replacements = [
            Replacement(x.inputs, (x.output,), functools.partial(bind_layer, x, chooser, False))
            for x in layers
        ]
        return evaluate_values([output], dict(zip(inputs, arrays, strict=True)), replacements)

    return Rewrite(inputs, (output,), emit, run_differentiable)
