"""Sizes the pool for a model and its device."""

import logging

import jax

from samesay import memory
from samesay.errors import InputError
from samesay.model import CausalLM
from samesay.model.parallel.replicas import replicas_of
from samesay.serving.config import EngineConfig, ResolvedConfig
from samesay.serving.execution.hosts import Hosts

logger = logging.getLogger(__name__)

# Of free memory. The library's share leaves room on an 80 GB card for an 8B model twice more: to train, and to swap in.
_LIBRARY_SHARE, _OWNED_HOST_SHARE, _OWNED_CHIP_SHARE = 0.25, 0.25, 0.9
_FIXED_BYTES = 512 << 20
_FIXED_TOKENS = 8192  # at least, for models whose tokens are large
_LEAST_RESERVE = 2 << 30
_COPIES = 4  # of a step's widest float32 arrays that are allowed for at once
_MOST_ELEMENTS = 2**31 - 1  # in an array on one device, so that no kernel or compiler can overflow a 32-bit offset
_SIGNIFICANT_BITS = 5


def resolve(
    config: EngineConfig, model: CausalLM, draft: CausalLM | None, kv_quant: str | None, hosts: Hosts | None
) -> ResolvedConfig:
    """Completes the config, the same on every host. A draft model's pool has as many pages as the model's."""
    context, specs = config.context(model.config.context), model.groups.specs
    replicas = len(replicas_of(model.mesh))
    if config.num_pages is not None:
        return config.resolve(context, config.num_pages, specs, replicas)
    pages = -(-_tokens(config, context, model, draft, kv_quant, hosts) // config.page_size)
    usable = config.max_batch * -(-context // config.page_size)
    addressable = min(_addressable_pages(x, config.page_size, kv_quant) for x in (model, draft) if x is not None)
    return config.resolve(context, min(pages, usable, addressable), specs, replicas)


def _tokens(
    config: EngineConfig,
    context: int,
    model: CausalLM,
    draft: CausalLM | None,
    kv_quant: str | None,
    hosts: Hosts | None,
) -> int:
    own, drafts = (
        -(-x.pool_shapes(1, config.page_size, kv_quant).nbytes // config.page_size) if x is not None else 0
        for x in (model, draft)
    )
    fixed = max(_FIXED_BYTES // own, config.max_context or _FIXED_TOKENS)
    devices = jax.local_devices()[:1] if model.mesh is None else model.mesh.local_devices
    on_cpu, is_modest = devices[0].platform == "cpu", config.memory_share is None and not config.owns_device
    if on_cpu and is_modest:
        return fixed
    if (free := _agreed(memory.free_bytes(devices), hosts)) is None:
        if config.memory_share is not None:
            raise InputError("memory_share cannot be used, since the device's free memory is not known; set num_pages")
        logger.warning("the pool has a fixed size of at most %d tokens; set num_pages for another", fixed)
        return fixed

    token_bytes = own + drafts

    def within(size: float) -> int:
        """The tokens of a pool that takes at most this many bytes on each device."""
        return _rounded(int(size * model.division.devices) // (token_bytes * config.page_size)) * config.page_size

    most = max(free - _reserve(config, model), free / 4)
    if is_modest:
        fits = fixed * token_bytes <= most * model.division.devices
        tokens = max(within(_LIBRARY_SHARE * free), fixed) if fits else within(most)
        wanted = min(fixed, context)  # a script seldom needs all of a model's context
    else:
        share = config.memory_share or (_OWNED_HOST_SHARE if on_cpu else _OWNED_CHIP_SHARE)
        tokens, wanted = within(min(share * free, most)), context
    if tokens < wanted:
        logger.warning("the pool's share of memory has room for %d tokens, short of a context of %d", tokens, context)
    return tokens


def _rounded(pages: int) -> int:
    """Programs are compiled for a pool's size, so a little more or less free memory must not change it."""
    dropped = max(0, pages.bit_length() - _SIGNIFICANT_BITS)
    return max(1, pages >> dropped << dropped)


def _addressable_pages(model: CausalLM, page_size: int, kv_quant: str | None) -> int:
    largest = max(array.size for array in jax.tree.leaves(model.pool_shapes(1, page_size, kv_quant)))
    return max(1, _MOST_ELEMENTS // (largest // model.division.devices))


def _agreed(free: int | None, hosts: Hosts | None) -> int | None:
    """The least of every host's figure, or None if any host has none."""
    if hosts is None:
        return free
    least = min(hosts.numbers(0 if free is None else free + 1)())
    return least - 1 if least else None


def _reserve(config: EngineConfig, model: CausalLM) -> int:
    """The bytes on each device for a step's temporaries. In a step with drafts, every token may have its logits."""
    sizes = model.config
    mlp = max(2 * sizes.intermediate, sizes.experts_used * (2 * sizes.expert_width + sizes.hidden))
    rows = max(config.max_step_tokens, config.max_batch)
    return max(_LEAST_RESERVE, _COPIES * 4 * rows * max(sizes.vocabulary, mlp))
