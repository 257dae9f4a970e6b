"""llama.cpp, through llama-cpp-python's C bindings, on a GGUF copy of a Llama checkpoint."""

import ctypes
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from samesay.kernels.cpu.library import default_threads
from samesay.model.config import Config
from samesay.model.files.fields import Fields
from samesay.model.files.folder import Files
from samesay.model.files.tensors import Tensors, shards
from samesay.storage import cache_folder


class Peer:
    """It is given token ids and only computes logits: it pays for no sampling and no text."""

    def __init__(self, model: str, form: str) -> None:
        llama_cpp.llama_log_set(_SILENCE, None)
        llama_cpp.llama_backend_init()
        self._model = llama_cpp.llama_model_load_from_file(
            bytes(converted(model, form)), llama_cpp.llama_model_default_params()
        )
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load its {form} copy of {model}")

    def context(self, streams: int, length: int) -> "Context":
        return Context(self._model, streams, length)

    def close(self) -> None:
        llama_cpp.llama_model_free(self._model)


class Context:
    """A cache for so many streams of up to this length."""

    def __init__(self, model: object, streams: int, length: int) -> None:
        settings = llama_cpp.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx, settings.n_batch = streams, streams * (length + 32), streams * length
        settings.n_threads = settings.n_threads_batch = default_threads()
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._batch = llama_cpp.llama_batch_init(settings.n_batch, 0, 1)

    def run(self, tokens: np.ndarray, start: int) -> float:
        """The seconds that it takes to put these at `start`, in place of all that was there and after."""
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), -1, start, -1)
        batch, batch.n_tokens = self._batch, tokens.size
        for i, ((stream, at), token) in enumerate(np.ndenumerate(tokens)):
            batch.token[i], batch.pos[i] = token, start + at
            batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = 1, stream, at == tokens.shape[1] - 1
        began = time.perf_counter()
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self._context)
        return time.perf_counter() - began

    def close(self) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._context)


_SILENCE = llama_cpp.llama_log_callback(lambda *_: None)


def converted(model: str, form: str) -> Path:
    target = cache_folder() / "peers" / f"{model.replace('/', '--')}.{form}.gguf"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = target.with_suffix(".unfinished")
        if form == "F16":
            _write_f16(Files(model, None), unfinished)
        else:
            recipe = llama_cpp.llama_model_quantize_default_params()
            recipe.ftype = gguf.LlamaFileType[f"MOSTLY_{form}"]
            if llama_cpp.llama_model_quantize(bytes(converted(model, "F16")), bytes(unfinished), ctypes.byref(recipe)):
                raise RuntimeError(f"llama.cpp could not quantise to {form}")
        unfinished.replace(target)
    return target


def _add_vocabulary(out: gguf.GGUFWriter, tokenizer: Fields, config: Fields) -> None:
    """Only ids are ever sent, but OpenVINO opens no file without a tokenizer."""
    model, added = tokenizer.section("model"), {token["id"] for token in tokenizer.get("added_tokens")}
    pieces, kinds = model.get("vocab"), (gguf.TokenType.NORMAL, gguf.TokenType.CONTROL)
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("gpt-2")
    out.add_token_list(sorted(pieces, key=pieces.get))
    out.add_token_types([kinds[token in added] for token in range(len(pieces))])
    out.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in model.get("merges")])
    out.add_bos_token_id(config.natural("bos_token_id"))
    out.add_eos_token_id(config.token_ids("eos_token_id")[0])
    out.add_add_bos_token(False)


def _write_f16(files: Files, target: Path) -> None:
    fields = Fields.read(files.folder / "config.json")
    config, tensors = Config.read(fields), Tensors(files.name, shards(files, None))
    out = gguf.GGUFWriter(target, "llama")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    _add_vocabulary(out, files.fields("tokenizer.json"), fields)
    sizes = {
        "vocab_size": config.vocabulary,
        "context_length": config.context,
        "embedding_length": config.hidden,
        "feed_forward_length": config.intermediate,
        "block_count": config.layers,
        "attention.head_count": config.heads,
        "attention.head_count_kv": config.kv_heads,
        "attention.key_length": config.head_dim,
        "attention.value_length": config.head_dim,
        "rope.dimension_count": config.head_dim,
    }
    for key, size in sizes.items():
        out.add_uint32(f"llama.{key}", size)
    out.add_layer_norm_rms_eps(config.norm_epsilon)
    out.add_rope_freq_base(fields.number("rope_theta", 10_000))

    # llama.cpp rotates features 2i and 2i + 1 of a head, where the checkpoint rotates i and i + half.
    paired = np.arange(config.head_dim).reshape(2, -1).T.ravel()
    their_names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.layers)
    for name in tensors.entries:
        values = tensors.read(name).astype(np.float32)
        if ".q_proj." in name or ".k_proj." in name:
            values = values.reshape(-1, config.head_dim, config.hidden)[:, paired].reshape(values.shape)
        stored = values.astype(np.float16 if values.ndim == 2 else np.float32)
        out.add_tensor(their_names.get_name(name, try_suffixes=[".weight"]), stored)
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file, out.close):
        write()
