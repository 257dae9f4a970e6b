"""How much memory a pool may take, when nothing else needs the device."""

import jax

from samesay import quotas
from samesay.model import CausalLM

_HOST_SHARE = 0.25  # other programs live there too
_DEVICE_SHARE, _DEVICE_RESERVE = 0.9, 2 << 30  # the rest is for a step's temporaries


def spare_bytes(model: CausalLM) -> int:
    """Over all the devices that share the model's cache."""
    devices = jax.local_devices()[:1] if model.mesh is None else model.mesh.local_devices
    if devices[0].platform == "cpu":
        each = _HOST_SHARE * free_on_host() / len(devices)
    else:
        free = min(stats["bytes_limit"] - stats["bytes_in_use"] for stats in (x.memory_stats() for x in devices))
        each = max(min(_DEVICE_SHARE * free, free - _DEVICE_RESERVE), free / 4)
    return int(each * model.division.devices)


def free_on_host() -> int:
    import psutil  # only the commands that own a device need it

    return int(min(psutil.virtual_memory().available, quotas.free_bytes()))
