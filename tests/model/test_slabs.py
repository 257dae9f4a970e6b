import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from samesay import CheckpointError
from samesay.model import load, save
from samesay.model.checkpoints import slabs, stored
from samesay.model.checkpoints.slabs import Slabs
from samesay.model.parallel import sharding
from tests import families, tiny
from tests.kernels.helpers import assert_same_bits

VALUES = np.random.RandomState(0).normal(size=(50, 70)).astype(jax.numpy.bfloat16)


@pytest.mark.parametrize("axis", [0, 1])
def test_an_array_gives_what_numpy_would_and_orbax_still_reads_it(tmp_path, axis):
    cut = {"a.values": Slabs.of(VALUES, axis, 16)}
    slabs.write(tmp_path / "tree", {"a": {"values": VALUES}}, cut)
    for index in [np.s_[:], np.s_[:, 15:33], np.s_[:, 60:90], np.s_[:, 80:90], np.array([49, 0, 0]), np.arange(0)]:
        assert np.array_equal(slabs.open_tree(tmp_path / "tree", cut)["a"]["values"][index], VALUES[index])
    assert_same_bits(ocp.PyTreeCheckpointer().restore(tmp_path / "tree"), {"a": {"values": VALUES}})


def test_an_altered_slab_is_refused_though_its_file_is_not_hashed(tmp_path, pretrained, monkeypatch):
    save(pretrained(), saved := tmp_path / "saved")
    monkeypatch.setattr(stored, "_SMALL_FILE", 0)
    path = max(saved.glob("weights/ocdbt*/d/*"), key=lambda path: path.stat().st_size)
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(CheckpointError, match=r"cannot read .*weights"):
        load(saved)


def test_values_that_decode_but_are_not_those_saved_are_refused(tmp_path):
    (other := VALUES.copy())[20, 0] = 9
    slabs.write(tmp_path / "tree", {"a": {"values": other}}, cut := {"a.values": Slabs.of(VALUES, 0, 16)})
    array = slabs.open_tree(tmp_path / "tree", cut)["a"]["values"]
    assert np.array_equal(array[:16], VALUES[:16])
    with pytest.raises(CheckpointError, match="has been altered: slab 1"):
        np.asarray(array)


@pytest.mark.slow
def test_one_device_needs_a_quarter_of_every_quantised_matrix_experts_included(tmp_path, monkeypatch):
    sizes = tiny.WIDE | {"num_key_value_heads": 8, "intermediate_size": 512, "vocab_size": 512, "num_hidden_layers": 1}
    sizes["hidden_size"] = 512
    save(load(families.write(tmp_path / "source", "mixtral", **sizes), quant="int8"), tmp_path / "saved")
    shares, scatter, from_shares = [], sharding.Sharded.scatter, sharding._from_shares

    def of_one(share, shape, dtype, own):
        return from_shares(share, shape, dtype, lambda _: own(2))

    def watched(matrix, share, **options):
        scattered = scatter(matrix, share, **options)
        shares.extend(len(x._done) * x._length / x.shape[x._axis] for x in matrix.arrays)
        return scattered

    monkeypatch.setattr(sharding, "_from_shares", of_one)
    monkeypatch.setattr(sharding.Sharded, "scatter", watched)
    load(tmp_path / "saved", mesh=jax.make_mesh((4,), ("model",)))
    assert shares == [0.25] * 12
