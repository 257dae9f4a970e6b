"""An Orbax tree whose arrays are stored in slabs, so that a host can read and check its own share and no more."""

import asyncio
import dataclasses
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import xxhash

from samesay.errors import CheckpointError
from samesay.model.files import buckets
from samesay.model.files.buckets import AnyPath
from samesay.model.files.fields import Fields

Tree = Mapping[str, Mapping[str, np.ndarray]]  # by parameter, and then by part: values, scales and so on


@dataclasses.dataclass(frozen=True)
class Slabs:
    """An array, cut after every `length` along `axis`. Each piece is one of Orbax's chunks, and has a hash."""

    axis: int
    length: int
    hashes: Sequence[str]

    @classmethod
    def of(cls, array: np.ndarray, axis: int, length: int) -> "Slabs":
        pieces = np.split(array, range(length, array.shape[axis], length), axis)
        return cls(axis, min(length, array.shape[axis]), list(map(_digest, pieces)))


def write(folder: AnyPath, tree: Tree, slabs: Mapping[str, Slabs]) -> None:
    """Writes in place, since a bucket cannot rename a folder. `slabs` has each array, as in "norm.weight.values"."""
    import orbax.checkpoint as ocp  # slow to import

    with ocp.Checkpointer(tree_handler(slabs), atomicity_options=without_renaming()) as writer:
        writer.save(folder, tree)
    (folder / "commit_success.txt").write_text("Checkpoint commit was successful\n")  # Orbax's has the writer's path


def tree_handler(slabs: Mapping[str, Slabs]) -> Any:
    """Orbax's handler for a tree of NumPy arrays. Each slab is a chunk, and so is each array that `slabs` lacks."""
    import orbax.checkpoint as ocp
    import tensorstore

    class InSlabs(ocp.type_handlers.NumpyHandler):
        async def serialize(self, values: Sequence[np.ndarray], infos: Sequence[Any], args: Any = None) -> list[Any]:
            await _all_ended(map(self._write, values, infos))
            return []

        async def deserialize(self, infos: Sequence[Any], args: Any = None) -> list[np.ndarray]:
            read = super().deserialize
            return [array for [array] in await _all_ended(read([info]) for info in infos)]

        async def _write(self, array: np.ndarray, info: Any) -> None:
            await info.await_path_creation()
            cut, shape = slabs.get(info.name), array.shape
            chunk = (*shape[: cut.axis], cut.length, *shape[cut.axis + 1 :]) if cut else shape
            spec = ocp.type_handlers.get_json_tspec_write(info, True, shape, chunk, array.dtype, process_index=0)
            store = await tensorstore.open(spec, create=True, context=info.ts_context)
            await store.write(array, can_reference_source_data_indefinitely=True)

    unused = jax.Array, ocp.type_handlers.get_type_handler(jax.Array)  # Orbax warns if there is none
    handlers = ocp.type_handlers.create_type_handler_registry((np.ndarray, InSlabs()), unused)
    return ocp.PyTreeCheckpointHandler(use_ocdbt=True, use_zarr3=False, type_handler_registry=handlers)


async def _all_ended(work: Iterable[Awaitable[Any]]) -> list[Any]:
    """The results, or the first error once all have ended. Any that outlived Orbax's loop would print a traceback."""
    results = await asyncio.gather(*work, return_exceptions=True)
    if errors := [result for result in results if isinstance(result, BaseException)]:
        raise errors[0]
    return results


def without_renaming() -> Any:
    """Has Orbax mark a finished checkpoint with a file, as it does in a bucket."""
    import orbax.checkpoint as ocp

    return ocp.options.AtomicityOptions(mode=ocp.options.AtomicityMode.COMMIT_FILE)


def open_tree(folder: AnyPath, slabs: Mapping[str, Slabs] | None) -> dict[str, dict[str, "StoredArray"]]:
    """A tree of unread arrays. Orbax's reader would wait for every other process, and cannot take uneven shares."""
    import tensorstore

    leaves = Fields.read(folder / "_METADATA").section("tree_metadata").values.values()
    keys = [tuple(key["key"] for key in leaf["key_metadata"]) for leaf in leaves]
    base = f"{folder}/" if buckets.in_bucket(folder) else {"driver": "file", "path": f"{folder.absolute()}/"}
    # The pool keeps the index of the files between reads. Values are not kept in it.
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": 100 << 20}})
    database = {"driver": "ocdbt", "base": base, "cache_pool": "cache_pool#index"}
    tree: dict[str, dict[str, StoredArray]] = {}
    with buckets.failing_as(f"cannot read {folder}"):
        specs = [{"driver": "zarr", "kvstore": database | {"path": ".".join(key)}} for key in keys]
        opening = [tensorstore.open(spec, read=True, context=context) for spec in specs]
        for (parameter, part), store in zip(keys, opening, strict=True):
            name = f"{parameter}.{part}"
            array = StoredArray(store.result(), None if slabs is None else slabs[name], f"{name} in {folder}")
            tree.setdefault(parameter, {})[part] = array
    return tree


class StoredArray:
    """A stored array that reads each slab when it is first indexed. With no `slabs` it is one, unchecked."""

    def __init__(self, store: Any, slabs: Slabs | None, source: str) -> None:
        self.shape: tuple[int, ...] = tuple(store.shape)
        self.dtype: np.dtype = store.dtype.numpy_dtype
        self._store, self._source = store, source
        self._axis, self._length = (slabs.axis, slabs.length) if slabs else (0, self.shape[0])
        self._hashes = slabs.hashes if slabs else None
        self._held: np.ndarray | None = None
        self._done: set[int] = set()

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype, copy=copy)

    def __getitem__(self, index: slice | np.ndarray | tuple[slice | np.ndarray, ...]) -> np.ndarray:
        by_axis = index if isinstance(index, tuple) else (index,)
        wanted = by_axis[self._axis] if self._axis < len(by_axis) else slice(None)
        needed = np.unique(np.arange(self.shape[self._axis])[wanted] // self._length)
        return self._with([number for number in needed.tolist() if number not in self._done])[index]

    def _with(self, numbers: list[int]) -> np.ndarray:
        """The array, once these slabs are in it too."""
        import tensorstore

        if self._held is None:
            self._held = np.empty(self.shape, self.dtype)
        with buckets.failing_as(f"cannot read {self._source}"):
            with tensorstore.Batch() as batch:  # so that neighbours take one request
                reads = {number: self._store[self._place(number)].read(batch=batch) for number in numbers}
            for number in numbers:
                slab = reads.pop(number).result()
                if self._hashes is not None and _digest(slab) != self._hashes[number]:
                    raise CheckpointError(f"{self._source} has been altered: slab {number} has another hash")
                self._held[self._place(number)] = slab
                self._done.add(number)
        return self._held

    def _place(self, number: int) -> tuple[slice, ...]:
        end = min((number + 1) * self._length, self.shape[self._axis])
        return *[slice(None)] * self._axis, slice(number * self._length, end)


def _digest(slab: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(np.ascontiguousarray(slab).view(np.uint8).data)
