"""Finds the users of a head's logits whose result could depend on an estimated logit.

Passing this analysis proves nothing: a calibrated rule still evaluates the function's results. No
sample covers a mask or an id that is passed at run time, so the analysis makes each a demand on the
head, or rejects it. Without calibration a result may depend only on the largest logit.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp

from lutjax.graph import jaxprs
from lutjax.graph.nodes import Node, Value, get_backward_slice
from lutjax.graph.patterns.axes import match_axes
from lutjax.graph.patterns.broadcasts import is_zero, strip_broadcasts
from lutjax.methods.head.demands import Demands, Step, StepKind
from lutjax.methods.head.pattern import Head
from lutjax.methods.head.provenance import (
    find_random_bits,
    find_switch,
    is_available_to,
    is_gumbel_noise,
    is_one_hot,
)
from lutjax.methods.head.uses import DefUseGraph, find_reachable

_COMPARISON_PRIMITIVES = ("lt", "le", "gt", "ge", "eq", "ne")
_CAST_PRIMITIVES = ("convert_element_type", "reduce_precision")
_BOOLEAN_PRIMITIVES = ("and", "or", "not", "is_finite")
_MONOTONIC_PRIMITIVES = frozenset(
    """add add_any max min clamp convert_element_type reduce_precision select_n exp exp2 expm1 log
    log2 log1p tanh logistic sqrt""".split()  # noqa: SIM905
)
_DATA_MOVEMENT_PRIMITIVES = (
    "transpose",
    "broadcast_in_dim",
    "concatenate",
    "split",
    "stack",
    "unstack",
)
# The slope at which each reduction selects the largest logit. 0 accepts any slope.
_REDUCTION_SLOPES = {"argmax": 1, "reduce_max": 1, "argmin": -1, "reduce_min": -1, "reduce_sum": 0}
# The `LogitState.curve` after a primitive, by the one before it.
_CURVE_CHANGES: dict[Any, str] = {("linear", "exp"): "exp", ("exp", "log"): "linear"}
_MAX_READ_SLICE_SIZE = 256


@dataclasses.dataclass(frozen=True)
class LogitState:
    """The abstract value of an array that has an element for each of several outputs of the head.

    Attributes:
        axis: the axis that indexes those outputs.
        row_key: equal for arrays whose other axes correspond.
        slope: 1 if an element increases with its logit, -1 if it decreases, and 0 otherwise.
        max_index: if the array is sorted, the index of the largest logit's element: 0 or -1.
        has_ids: whether the elements are output ids.
        is_cumulative: whether they derive from a cumulative sum, as in top-p sampling.
        is_filtered: whether a comparison among the logits has replaced some elements, or a sigmoid
            has made each one an independent result.
        curve: whether an element is a linear function of its logit, the exponential of one, or
            neither.
        movements: the data movement since the head, or None if it cannot be inverted.
        steps: the steps since the head that change the order of the outputs, or their scale.
    """

    axis: int
    row_key: Value
    slope: int = 1
    max_index: int | None = None
    has_ids: bool = False
    is_cumulative: bool = False
    is_filtered: bool = False
    curve: Literal["linear", "exp"] | None = "linear"
    movements: tuple[Node, ...] | None = ()
    steps: tuple[Step, ...] = ()

    @property
    def is_sorted(self) -> bool:
        return self.max_index is not None

    def replace(self, **changes: object) -> "LogitState":
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]


class _UnsafeUseError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _UnsafeUseError


class LogitAnalysis:
    """A forward dataflow analysis from one head's output.

    Each `_visit_*` handler takes a node and the state of its first tracked input. It returns the
    states of the node's outputs, or raises `_UnsafeUseError`.

    Attributes:
        states: the state of each value that still has the head's output axis.
        unsafe_user: the first node that could select an estimated logit, or None.
        demands: what the other nodes need to be exact.
        softmax_sums: the sums of exponentials over all outputs.
    """

    def __init__(self, uses: DefUseGraph, head: Head, is_calibrated: bool) -> None:
        self._uses, self._head, self._is_calibrated = uses, head, is_calibrated
        self.states: dict[Value, LogitState] = {}
        self.softmax_sums: set[Value] = set()
        self._exact_ids: set[Value] = set()  # each holds ids of a row's largest logits
        self._reordered: set[Value] = set()  # derived from a sort, in an unknown order
        self._unsafe_loops: list[Node] = []
        self._top_k, self._relies_on_sample = 1, False
        self._orders: dict[tuple[object, ...], tuple[Step, ...]] = {}
        self._reads: dict[Node, Step] = {}
        self._track_value(head.output, LogitState(head.axis, head.output))
        # Iterate to a fixed point, since a loop carry can reach a node that precedes the head.
        tracked_count, unsafe_users = 0, list[Node]()
        while tracked_count < len(self.states) + len(self._reordered):
            tracked_count = len(self.states) + len(self._reordered)
            unsafe_users = [node for node in uses.nodes if not self._visit_node(node)]
        self.unsafe_user = next(iter([*unsafe_users, *self._unsafe_loops]), None)
        if self._relies_on_sample and not self.unsafe_user:
            self.unsafe_user = find_switch(uses, head.output)
        self.demands = Demands(self._top_k, (*self._orders.values(),), (*self._reads.values(),))

    def _rely_on_sample(self) -> None:
        """Marks a use that may depend on estimates, which only calibration can vouch for."""
        _require(self._is_calibrated)
        self._relies_on_sample = True

    def _track_value(self, value: Value, state: LogitState) -> None:
        """Records the state of `value` and of its aliases."""
        if value in self.states:
            return
        if value.shape[state.axis] == 1:
            if state.has_ids and state.is_sorted:
                self._exact_ids.add(value)
            return
        self.states[value] = state
        for alias in self._uses.aliases[value]:
            axis = state.axis + len(alias.shape) - len(value.shape)  # a scan adds or drops axis 0
            if axis < 0:
                self._unsafe_loops += filter(None, [alias.parent_node])
            elif alias.shape[axis] == value.shape[state.axis]:
                row_key = state.row_key if alias.shape == value.shape else alias
                # Only a later call, such as a softmax, returns its body's array as it is.
                is_call = alias.node and alias.node.is_call
                is_same = is_call and alias.node not in self._head.node.enclosing_nodes
                movements = state.movements if is_same else None
                alias_state = state.replace(axis=axis, row_key=row_key, movements=movements)
                self._track_value(alias, alias_state)

    def _visit_node(self, node: Node) -> bool:
        """Tracks the node's outputs, and returns whether the node is safe."""
        state = next((self.states[value] for value in node.inputs if value in self.states), None)
        is_reordered = not self._reordered.isdisjoint(node.inputs)
        if state is None and not is_reordered:
            self._exact_ids.update(node.outputs if self._is_id_forwarded(node) else ())
            return True
        handlers: dict[str, Callable[[Node, LogitState], Sequence[LogitState]]] = {
            **dict.fromkeys(_REDUCTION_SLOPES, self._visit_reduction),
            **dict.fromkeys(("top_k", "approx_top_k"), self._visit_top_k),
            **dict.fromkeys(("slice", "dynamic_slice"), self._visit_slice),
            "dynamic_update_slice": self._visit_update,
            "sort": self._visit_sort,
            "gather": self._visit_gather,
        }
        handler = handlers.get(node.name, self._visit_data_movement)
        handler = self._visit_update if node.name.startswith("scatter") else handler
        handler = self._visit_elementwise if node.is_elementwise else handler
        if state:
            with contextlib.suppress(_UnsafeUseError):
                for output, output_state in zip(node.outputs, handler(node, state), strict=False):
                    self._track_value(output, output_state)
                return True
        is_ranked = any(self.states[x].is_sorted for x in node.inputs if x in self.states)
        return self._is_calibrated and (is_ranked or is_reordered) and self._visit_reordered(node)

    def _visit_reordered(self, node: Node) -> bool:
        """Accepts any use of sorted outputs that has no mask or id from the arguments."""

        def is_per_output(shape: tuple[int, ...]) -> bool:
            return 2 * max(shape, default=0) >= self._head.output_count

        for value in set(node.inputs) - self.states.keys() - self._reordered:
            is_known = value.is_input_independent or self._depends_on_logits(value)
            is_mask = is_per_output(strip_broadcasts(value, 0).shape) and not is_known
            if self._depends_on_input_ids(value) or (is_mask and not is_gumbel_noise(value)):
                return False
        self._rely_on_sample()
        self._exact_ids.update(node.outputs if node.name == "argmax" else ())
        values = [output for output in node.outputs if is_per_output(output.shape)]
        self._reordered |= find_reachable(values, self._uses.aliases.__getitem__)
        return True

    def _is_id_forwarded(self, node: Node) -> bool:
        """Returns whether the node only selects among exact ids, or makes indices of them."""
        if self._exact_ids.isdisjoint(node.inputs):
            return False
        if node.name in ("gather", "slice", "dynamic_slice"):
            return node.inputs[0] in self._exact_ids
        if node.name == "select_n":  # wraps negative indices, and an argmax is never negative
            predicate, index = node.inputs[0].node, node.inputs[1]
            if not (predicate and predicate.name == "lt" and predicate.inputs[0] is index):
                return False
            return is_zero(predicate.inputs[1]) and index in self._exact_ids
        is_copy = node.name in ("broadcast_in_dim", "convert_element_type", "concatenate")
        return (is_copy or node.is_reshape) and all(
            value in self._exact_ids or value.is_input_independent for value in node.inputs
        )

    def _visit_data_movement(self, node: Node, state: LogitState) -> list[LogitState]:
        """Also handles `cumsum` and effects, and rejects any primitive that has no handler."""
        if not node.outputs:
            _require(jaxprs.has_external_effects(node.equation))
            return []
        params, axis = node.params, state.axis
        if node.name == "rev" and set(params["dimensions"]) == {axis}:
            max_index = None if state.max_index is None else ~state.max_index
            return [state.replace(max_index=max_index, movements=None)]
        if node.name == "cumsum" and params["axis"] == axis:
            self._rely_on_sample()
            return [state.replace(slope=0, is_cumulative=True, movements=None)]
        if node.name == "rev":
            return [state.replace(row_key=node.outputs[0], movements=None)]
        if node.is_reshape and self._is_calibrated and _merges_rows(node, state):
            [output] = node.outputs  # as in beam search, where each row's largest compete
            return [state.replace(axis=len(output.shape) - 1, row_key=output, movements=None)]
        _require(node.is_reshape or node.name in _DATA_MOVEMENT_PRIMITIVES)
        if node.is_reshape:
            return [self._move_state(node, index, index) for index in range(len(node.outputs))]
        index = next(index for index, value in enumerate(node.inputs) if value in self.states)
        return [self._move_state(node, index, output) for output in range(len(node.outputs))]

    def _move_state(self, node: Node, operand_index: int, output_index: int = 0) -> LogitState:
        """Returns the state of an output that keeps the whole output axis of an operand."""
        _require(node.inputs[operand_index] in self.states)
        state = self.states[node.inputs[operand_index]]
        axes = dict(match_axes(node, operand_index, output_index))
        _require(state.axis in axes)
        has_same_rows = node.is_reshape or node.name == "transpose"
        row_key = state.row_key if has_same_rows else node.outputs[output_index]
        is_invertible = has_same_rows and len(node.inputs) == 1
        movements = self._extend_movements(node, state) if is_invertible else None
        return state.replace(axis=axes[state.axis], row_key=row_key, movements=movements)

    def _extend_movements(self, node: Node, state: LogitState) -> tuple[Node, ...] | None:
        if state.movements is None or not all(map(self._is_available, node.inputs[1:])):
            return None
        return state.movements if node.is_sharding_annotation else (*state.movements, node)

    def _is_available(self, value: Value) -> bool:
        return is_available_to(self._head, value) and not self._depends_on_logits(value)

    def _make_step(self, kind: StepKind, node: Node, state: LogitState) -> Step:
        """Returns a step whose operands the head can read."""
        [index, *others] = [i for i, value in enumerate(node.inputs) if value in self.states]
        _require(self._is_calibrated and not others and not state.is_sorted)
        _require(state.movements is not None)
        step = Step(kind, node, index, state.movements or ())
        _require(all(self._is_available(operand.source) for operand in step.operands))
        return step

    def _demand_order(self, kind: StepKind, node: Node, state: LogitState) -> LogitState:
        """Demands the largest outputs after `node`."""
        step = self._make_step(kind, node, state)
        if step.key in (other.key for other in state.steps):
            return state
        steps = *state.steps, step
        self._orders[tuple(step.key for step in steps)] = steps
        return state.replace(steps=steps)

    def _visit_elementwise(self, node: Node, state: LogitState) -> list[LogitState]:
        rank = len(node.outputs[0].shape)
        input_states = [self.states[value] for value in node.inputs if value in self.states]
        untracked = [value for value in node.inputs if value not in self.states]
        _require(len({(other.row_key, other.axis) for other in input_states}) == 1)
        if node.name in ("add", "sub", "mul", "div"):  # two orders would combine into a third
            orders = ([x.key for x in other.steps if x.kind != "scale"] for other in input_states)
            _require(len(set(map(tuple, orders))) == 1)
        if state.has_ids:
            _require(all(self._is_calibrated and x.is_input_independent for x in untracked))
        is_cumulative = any(other.is_cumulative for other in input_states)
        if node.name in _COMPARISON_PRIMITIVES and not state.has_ids:
            # A comparison with an absolute threshold, as in a tagger, depends on every logit.
            _require(is_cumulative or all(map(self._depends_on_logits, untracked)))
            self._rely_on_sample()
        is_filter = node.name == "select_n" and self._depends_on_logits(node.inputs[0])
        per_output = [x for x in untracked if strip_broadcasts(x, rank).shape[state.axis] != 1]
        if node.name == "mul" and state.curve == "linear" and any(map(is_one_hot, per_output)):
            return self._demand_read(node, state)
        next_state = self._apply_operand(node, per_output, is_filter)
        is_filter = is_filter and node.inputs[0] in {*self.states, *per_output}
        return [
            next_state.replace(
                slope=self._compute_slope(node, next_state),
                has_ids=any(other.has_ids for other in input_states),
                is_cumulative=is_cumulative,
                is_filtered=is_filter
                or node.name == "logistic"
                or any(other.is_filtered for other in input_states),
            )
        ]

    def _apply_operand(self, node: Node, per_output: list[Value], is_filter: bool) -> LogitState:
        """Returns the state with the `curve` and `steps` after an element-wise node.

        Args:
            node: the node.
            per_output: its untracked operands that differ between outputs.
            is_filter: whether it selects by a condition that depends on the logits.
        """
        name, cases = node.name, node.inputs[1:] if node.name == "select_n" else node.inputs
        tracked = [self.states[value] for value in cases if value in self.states]
        state, has_one_case = (tracked or [self.states[node.inputs[0]]])[0], len(tracked) == 1
        if name == "select_n" and has_one_case and self._is_calibrated:
            if is_filter and per_output:
                _require(not any(map(self._depends_on_input_ids, per_output)))
                _require(per_output == [node.inputs[0]])
                self._rely_on_sample()
            elif node.inputs[0] in per_output:
                _require(state.slope > 0 and len(cases) == 2)
                return self._demand_order("select", node, state)
            return state
        if per_output:
            is_offset = name == "add" or (name == "sub" and cases[0] in self.states)
            kinds: dict[Any, StepKind] = {("linear", True): "offset", ("exp", False): "weight"}
            with contextlib.suppress(_UnsafeUseError):
                _require(state.slope > 0 and (state.curve, is_offset) in kinds)
                _require(is_offset or name == "mul")
                return self._demand_order(kinds[state.curve, is_offset], node, state)
            _require(name == "add" and is_gumbel_noise(per_output[0]))
            self._rely_on_sample()
            return state.replace(movements=None)
        if name in ("mul", "div") and has_one_case and state.curve == "linear":
            with contextlib.suppress(_UnsafeUseError):
                return state.replace(steps=(*state.steps, self._make_step("scale", node, state)))
        kept_curves = {"linear": ("add", "sub", "neg"), "exp": ("mul", "div"), None: ()}
        if has_one_case and name in (*kept_curves[state.curve], *_CAST_PRIMITIVES):
            return state
        return state.replace(curve=_CURVE_CHANGES.get((state.curve, name)))

    def _compute_slope(self, node: Node, state: LogitState) -> int:
        """Returns the `LogitState.slope` of an element-wise node's output."""
        if node.name in (*_COMPARISON_PRIMITIVES, *_BOOLEAN_PRIMITIVES) or state.has_ids:
            return 0
        operands = node.inputs[1:] if node.name == "select_n" else node.inputs
        signs = [1] * len(operands)
        if node.name in ("neg", "sub"):
            signs[-1] = -1
        elif node.name in ("mul", "div"):
            factor = next((value for value in operands if value not in self.states), None)
            if factor is None or (node.name == "div" and operands[1] in self.states):
                return 0
            # A run-time temperature is assumed to be positive only if calibration will verify it.
            constant = strip_broadcasts(factor, 0).scalar
            is_sign_known = constant is not None or self._depends_on_logits(factor)
            if not (is_sign_known or self._is_calibrated):
                return 0
            signs = [-1 if constant is not None and constant < 0 else 1] * 2
        else:
            _require(node.name in _MONOTONIC_PRIMITIVES)
        pairs = zip(operands, signs, strict=True)
        slopes = {self.states[value].slope * sign for value, sign in pairs if value in self.states}
        return slopes.pop() if len(slopes) == 1 else 0

    def _visit_reduction(self, node: Node, state: LogitState) -> list[LogitState]:
        required_slope = _REDUCTION_SLOPES[node.name]
        _require(state.axis in node.params["axes"])
        _require(required_slope in (0, state.slope))
        if not required_slope and state.curve == "exp":
            self.softmax_sums.add(node.outputs[0])
        if node.name.startswith("arg") and required_slope == state.slope:
            self._exact_ids.add(node.outputs[0])
        return []

    def _visit_sort(self, node: Node, state: LogitState) -> list[LogitState]:
        _require(node.inputs[0] in self.states and state.slope)
        _require(node.params["dimension"] == state.axis)
        state = state.replace(movements=None)
        _require(all(value in self.states or value.is_input_independent for value in node.inputs))
        id_state = state.replace(slope=0, has_ids=True)
        max_index = -1 if state.slope > 0 else 0
        input_states = (self.states.get(value, id_state) for value in node.inputs)
        return [other.replace(max_index=max_index, movements=None) for other in input_states]

    def _visit_top_k(self, node: Node, state: LogitState) -> list[LogitState]:
        params, rank = node.params, len(node.inputs[0].shape)
        _require(params.get("reduction_dimension", params.get("axis", -1)) % rank == state.axis)
        _require(state.slope == (1 if params.get("is_max_k", True) else -1))
        _require(params.get("aggregate_to_topk", True))
        if self._demand_top(node.outputs[0].shape[state.axis], node.outputs[1]):
            return []
        sorted_state = state.replace(max_index=0, row_key=node.outputs[0], movements=None)
        return [sorted_state, sorted_state.replace(slope=0, has_ids=True)]

    def _demand_top(self, count: int, ids: Value | None) -> bool:
        """Demands the `count` largest outputs, if they are few. Any use of them is then safe."""
        if is_few := self._is_calibrated and 2 * count < self._head.output_count:
            self._top_k = max(self._top_k, count)
            self._exact_ids.update([ids] if ids else [])
        return is_few

    def _visit_slice(self, node: Node, state: LogitState) -> list[LogitState]:
        axis, (operand, *starts) = state.axis, node.inputs
        [output] = node.outputs
        if output.shape[axis] == operand.shape[axis]:
            return [state.replace(row_key=output, movements=self._extend_movements(node, state))]
        if starts or not state.is_sorted:
            _require(output.shape[axis] <= _MAX_READ_SLICE_SIZE)
            is_exact = starts and starts[axis] in self._exact_ids and output.shape[axis] == 1
            return [] if is_exact else self._demand_read(node, state)
        start, limit = (node.params[name][axis] for name in ("start_indices", "limit_indices"))
        count = limit if state.max_index == 0 else operand.shape[axis] - start
        ids = output if state.has_ids else None
        if not state.is_cumulative and self._demand_top(count, ids):
            return []
        _require(count == limit - start)  # it has the largest
        return [state.replace(row_key=output)]

    def _demand_read(self, node: Node, state: LogitState) -> list[LogitState]:
        self._reads[node] = self._make_step("read", node, state)
        return []

    def _visit_gather(self, node: Node, state: LogitState) -> list[LogitState]:
        operand, indices = node.inputs
        if indices in self.states:
            # A function argument that is indexed with ranked ids acts as a run-time mask.
            id_state = self._move_state(node, 1)
            _require(id_state.has_ids and (operand.is_input_independent or operand in self.states))
            if operand.is_input_independent:
                return [id_state]
            sorted_state = state.replace(max_index=id_state.max_index)
            return [
                sorted_state.replace(axis=id_state.axis, row_key=id_state.row_key, movements=None)
            ]
        if node.params["slice_sizes"][state.axis] != operand.shape[state.axis]:
            return [] if indices in self._exact_ids else self._demand_read(node, state)
        return [self._move_state(node, 0)]

    def _visit_update(self, node: Node, state: LogitState) -> list[LogitState]:
        """Accepts writes of whole rows into a buffer, and updates of given outputs."""
        is_set = node.params.get("update_jaxpr") is None
        update_index = 1 if node.name == "dynamic_update_slice" else 2
        if node.inputs[update_index] in self.states or update_index == 1:
            _require(is_set)
            return [self._move_state(node, update_index)]
        _require(node.inputs[0] in self.states and state.slope > 0)
        if not is_set:  # the new value depends on the old one
            self._reads[node] = self._make_step("update", node, state)
        return [self._demand_order("update", node, state)]

    def _depends_on_logits(self, value: Value) -> bool:
        return any(source in self.states for source in get_backward_slice([value], self.states))

    def _depends_on_input_ids(self, value: Value) -> bool:
        """Returns whether it depends on integer or boolean arguments, except through the logits."""
        boundary = {*self.states, *find_random_bits(value)}
        return any(
            source.node is None
            and not (
                source.is_input_independent
                or source in boundary
                or jnp.issubdtype(source.dtype, jnp.floating)
            )
            for source in get_backward_slice([value], boundary)
        )


def _merges_rows(reshape: Node, state: LogitState) -> bool:
    """Returns whether a reshape joins several rows of outputs, which are on the last axis."""
    old_shape, new_shape = reshape.inputs[0].shape, reshape.outputs[0].shape
    is_last = state.axis == len(old_shape) - 1 and not state.is_sorted
    return is_last and new_shape[-1] > old_shape[-1] and new_shape[-1] % old_shape[-1] == 0
