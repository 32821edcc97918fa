"""Counts XLA compilations."""

import jax


def count_compilations(function):
    """Calls `function`, and returns the number of programs that XLA compiled meanwhile."""
    events = []

    def record_event(name, *_, **__):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    try:
        jax.block_until_ready(function())
    finally:
        jax.monitoring.unregister_event_duration_listener(record_event)
    return events.count("/jax/core/compile/backend_compile_duration")
