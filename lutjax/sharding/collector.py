"""Collects arrays on the host from inside a compiled program."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax._src.debugging import debug_effect  # allowed in every kind of control flow
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from lutjax.sharding.arrays import is_on_mesh, replicate_array

# Marks lutjax's callbacks, which still run when the user's effects are dropped.
COLLECTOR_SCOPE = "lutjax_collector"


def _call_host(*arrays: Any, callback: Callable[..., None]) -> tuple[()]:
    callback(*arrays)
    return ()


def _lower_send(context: mlir.LoweringRuleContext, *values: Any, callback: Any) -> Any:
    function = functools.partial(_call_host, callback=callback)
    arguments: Any = context, function, None, values, context.avals_in, ()
    return mlir.emit_python_callback(*arguments, has_side_effect=True)[0]


# JAX's own callbacks move their arguments to a CPU device, which `JAX_PLATFORMS=cuda` rules out.
_SEND = Primitive("lutjax_send")
_SEND.multiple_results = True
_SEND.def_impl(_call_host)
_SEND.def_effectful_abstract_eval(lambda *avals, callback: ([], {debug_effect}))
mlir.register_lowering(_SEND, _lower_send, cacheable=False)


class HostCallbackCollector:
    """Copies arrays to the host from anywhere in a program, in every process."""

    def __init__(self) -> None:
        self._records_by_device = defaultdict[int, list[tuple[Any, ...]]](list)

    def send(self, label: object, *arrays: Array) -> None:
        """Emits a host callback that records `(label, *arrays)` each time that it runs."""

        def record_arrays(device_index: Array, *arrays: Array) -> None:
            self._records_by_device[int(device_index)].append((label, *map(np.array, arrays)))

        callback = functools.partial(_SEND.bind, callback=record_arrays)
        call_host = jax.named_scope(COLLECTOR_SCOPE)(callback)
        if not (mesh_arrays := [array for array in arrays if is_on_mesh(array)]):
            call_host(0, *arrays)
            return
        # A plain callback would run on one device, and so in one process.
        mesh = jax.typeof(mesh_arrays[0]).sharding.mesh
        call_on_each_device = jax.shard_map(
            lambda *replicas: call_host(lax.axis_index(mesh.axis_names), *replicas),
            mesh=mesh,
            in_specs=PartitionSpec(),
            out_specs=[],
        )
        call_on_each_device(*map(replicate_array, arrays))

    def take(self, results: Any) -> list[tuple[Any, ...]]:
        """Waits for `results`, then returns and clears the `(label, *arrays)` records."""
        jax.block_until_ready(results)
        jax.effects_barrier()
        records = next(iter(self._records_by_device.values()), [])
        self._records_by_device.clear()
        return records
