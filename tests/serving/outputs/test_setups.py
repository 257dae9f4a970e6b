import dataclasses

import jax
import jaxlib.version
import numpy as np
import pytest

from samesay.model import load
from samesay.serving.config import EngineConfig
from samesay.serving.core import Core
from samesay.serving.outputs import setups


def fingerprint(loaded):
    core = Core(loaded, EngineConfig(num_pages=64))
    try:
        return core.fingerprint
    finally:
        core.close()


def mesh():
    return jax.make_mesh((2,), ("model",))


def test_a_cpu_server_has_one_fingerprint_on_any_jax_instruction_set_and_mesh(folder, pretrained, monkeypatch):
    expected = fingerprint(pretrained())
    monkeypatch.setenv("SAMESAY_KERNELS", "portable")
    other = load(folder, mesh=mesh())
    monkeypatch.setattr(jax, "__version__", "0.1")
    monkeypatch.setattr(jaxlib.version, "__version__", "0.1")
    assert setups.describe(other.model).items() >= {"numerics": "cpu-1", "jaxlib": "0.1", "mesh": 2}.items()
    assert fingerprint(other) == expected


def test_without_invariance_the_mesh_decides(folder, pretrained):
    models = pretrained(), load(folder, invariant=False), load(folder, invariant=False, mesh=mesh())
    assert len(set(map(fingerprint, models))) == 3


def test_a_recipe_changes_no_fingerprint(pretrained):
    loaded = pretrained(quant="int8")
    other = loaded.provenance._replace(recipe={**loaded.recipe, "method": "another"})
    assert fingerprint(dataclasses.replace(loaded, provenance=other)) == fingerprint(loaded)


@pytest.mark.parametrize("backend", ["reference", pytest.param("xla", marks=pytest.mark.long)])
def test_kernels_without_a_definition_spell_out_what_can_change_their_bits(folder, monkeypatch, backend):
    monkeypatch.setenv("SAMESAY_KERNELS", backend)
    setup = setups.describe(load(folder, mesh=mesh()).model)
    numerics, _, instructions = setup["numerics"].rpartition(", ")
    assert numerics == f"{backend} on cpu, jaxlib {jaxlib.version.__version__}, {setup['system']}, mesh 2"
    assert instructions in str(np.show_config("dicts")["SIMD Extensions"]).split("'")
