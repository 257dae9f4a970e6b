import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """All that JAX traces, lowers or compiles meanwhile, on any thread."""
    events = []
    jax.monitoring.register_event_duration_secs_listener(listener := lambda event, *_, **__: events.append(event))
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
