"""The set-up that a reply ran on: which parts of it decide the bits, and which are only noted."""

import platform
from collections.abc import Mapping
from typing import Any

import jax
import jaxlib.version
import numpy as np

from samesay.model import CausalLM
from samesay.model.parallel.sharding import first_device
from samesay.version import __version__

# Where one of these can change the bits, `numerics` holds it too.
_NOTED = "kernels", "device", "system", "jax", "jaxlib", "mesh"
_UNDEFINED = "before 0.2.0: "  # opens the numerics of a release that did not name its own


def describe(model: CausalLM) -> dict[str, Any]:
    setup: dict[str, Any] = {
        "kernels": model.kernels.name,
        "device": first_device(model.mesh).device_kind,
        "system": f"{platform.system()}-{platform.machine()}".lower(),
        "samesay": __version__,
        "jax": jax.__version__,
        "jaxlib": jaxlib.version.__version__,
    }
    if model.mesh is not None:
        setup["mesh"] = model.division.devices
    if not model.kernels.invariant:
        setup["invariant"] = False
    by_xla = "xla" in model.kernels.name or model.kernels.name == "reference"  # wholly, or for some part
    numerics = model.kernels.definition or _spelled_out(setup, by_xla=by_xla)
    if by_xla and setup["device"] == "cpu":  # XLA compiles for the processor that it finds
        extensions = np.show_config("dicts")["SIMD Extensions"]
        numerics += f", {[*extensions['baseline'], *extensions.get('found', ())][-1]}"
    return {"numerics": numerics, **setup}


def undefined_numerics(setup: Mapping[str, Any]) -> str:
    """The numerics of a set-up from before there was a definition, when any part of it could change the bits."""
    return _UNDEFINED + _spelled_out(setup, by_xla=True)


def is_undefined(setup: Mapping[str, Any]) -> bool:
    return str(setup.get("numerics")).startswith(_UNDEFINED)


def binding(setup: Mapping[str, Any]) -> dict[str, Any]:
    """All but the fields that are only noted. The release is among them, since it also turns text into tokens."""
    kept = {name: value for name, value in setup.items() if name not in _NOTED}
    return kept | {"mesh": setup.get("mesh", 1)} if setup.get("invariant") is False else kept


def deciding(setup: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that decide the bits of a record, whose prompt is already tokens."""
    return {name: value for name, value in binding(setup).items() if name != "samesay"}


def noted(setup: Mapping[str, Any], other: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Two set-ups, with only the fields that decide the bits of neither."""
    names = [name for name in {**setup, **other} if name not in deciding(setup) | deciding(other)]
    return {name: setup.get(name) for name in names}, {name: other.get(name) for name in names}


def other_arithmetic(recorded: Mapping[str, Any], here: Mapping[str, Any]) -> str:
    """Says what accounts for a record's giving other bits here, and what to do. Empty if the set-ups do not."""
    maker = f"samesay {recorded.get('samesay')} with JAX {recorded.get('jax')}"
    if is_undefined(recorded):
        mesh = f", on a mesh of {recorded['mesh']}" if "mesh" in recorded else ""
        return (
            f"it was made by {maker}, and the arithmetic changed in 0.2.0. To check it, install those two and use the "
            f"{recorded.get('kernels')} kernels{mesh}; or run the request again, and keep the new record"
        )
    changed = differences(deciding(recorded), deciding(here))
    return changed and f"{changed}. To check it, use the set-up that made it, which had {maker}"


def differences(recorded: Mapping[str, Any], here: Mapping[str, Any]) -> str:
    """Says which fields differ, and how. Empty if none does."""
    names = [name for name in {**recorded, **here} if recorded.get(name) != here.get(name)]
    return "; ".join(f"{name} was {recorded.get(name)} and is {here.get(name)} here" for name in names)


def _spelled_out(setup: Mapping[str, Any], *, by_xla: bool) -> str:
    """Names all that can change bits that no definition fixes. XLA's sums also follow the host and a shard's shape."""
    chip = f"{setup.get('kernels')} on {setup.get('device')}, jaxlib {setup.get('jaxlib')}"
    return f"{chip}, {setup.get('system')}, mesh {setup.get('mesh', 1)}" if by_xla else chip
