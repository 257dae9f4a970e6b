"""Sizes the pool for a model and its device."""

import dataclasses
import logging
from typing import NamedTuple

import jax

from samesay import memory
from samesay.cache.spec import Spec, pools_of
from samesay.decode.features import FEATURE_TYPE, keeper_of
from samesay.errors import InputError
from samesay.model import CausalLM
from samesay.model.heads import Head
from samesay.model.parallel.replicas import replicas_of
from samesay.serving.config import EngineConfig, ResolvedConfig
from samesay.serving.execution.hosts import Hosts

logger = logging.getLogger(__name__)

# Of free memory. The library's share leaves room on an 80 GB card for an 8B model twice more: to train, and to swap in.
_LIBRARY_SHARE, _OWNED_HOST_SHARE, _OWNED_CHIP_SHARE = 0.25, 0.25, 0.9
_FIXED_BYTES, _FIXED_BOUNDED_BYTES = 512 << 20, 1 << 30
_FIXED_TOKENS = 8192  # at least, for models whose tokens are large
_LEAST_RESERVE = 2 << 30
_COPIES = 4  # of a step's widest float32 arrays that are allowed for at once
_MOST_ELEMENTS = 2**31 - 1  # in an array on one device, so that no kernel or compiler can overflow a 32-bit offset
_SIGNIFICANT_BITS = 5


def resolve(
    config: EngineConfig, model: CausalLM, draft: CausalLM | None, kv_quant: str | None, hosts: Hosts | None
) -> ResolvedConfig:
    """Completes the config, the same on every host. A draft model's pool has as many pages as the model's."""
    context, pools = config.context(model.config.context), [_Pools.of(model, config.page_size, kv_quant)]
    if isinstance(draft, Head):
        pools += _Pools.of(draft, config.page_size, None), _Pools.of_features(model, draft, config.page_size, kv_quant)
    elif draft is not None:
        pools.append(_Pools.of(draft, config.page_size, kv_quant))
    usable = config.max_batch * -(-context // config.page_size)
    widest = config.resolve(context, usable, model.groups(kv_quant).specs, len(replicas_of(model.mesh)))
    costs = _Costs(widest, pools)
    if config.num_pages is not None:
        given = costs._replace(config=dataclasses.replace(widest, num_pages=config.num_pages))
        sized = given.seated(max(_FIXED_BOUNDED_BYTES, config.num_pages * config.page_size * costs.token_bytes()))
    else:
        sized = _sized(config, costs, model, hosts)
        addressable = min(own.addressable(sized) for own in pools)
        sized = dataclasses.replace(sized, num_pages=min(sized.num_pages, usable, addressable))
    if sized.seats:
        logger.info(
            "The pools of states, windows and unrounded tokens have room for about %d sequences at once", sized.seats
        )
    return sized


class _Pools(NamedTuple):
    """What a page of each of a model's pools takes."""

    specs: tuple[Spec, ...]
    sizes: list[int]  # in bytes, over all devices
    elements: list[int]  # in its largest array on one device

    @classmethod
    def of(cls, model: CausalLM, page_size: int, kv_quant: str | None) -> "_Pools":
        groups = model.groups(kv_quant)
        layers = model.pool_shapes([1] * len(set(groups.pools)), page_size, kv_quant).layers
        pools = [
            jax.tree.leaves([x for x, own in zip(layers, groups.pools, strict=True) if own == pool])
            for pool in sorted(set(groups.pools))
        ]
        sizes = [sum(x.size * x.dtype.itemsize for x in arrays) for arrays in pools]
        return cls(groups.specs, sizes, [max(x.size for x in arrays) // model.division.devices for arrays in pools])

    @classmethod
    def of_features(cls, model: CausalLM, head: Head, page_size: int, kv_quant: str | None) -> "_Pools":
        """What a draft head adds to the model's pages."""
        groups = model.groups(kv_quant)
        pools, (keeper, _) = pools_of(groups.specs), groups.homes[keeper_of(model)]
        elements = [page_size * head.config.hidden * (pool == pools[keeper]) for pool in range(max(pools) + 1)]
        return cls(groups.specs, [x * model.division.devices * FEATURE_TYPE.dtype.itemsize for x in elements], elements)

    def total(self, config: ResolvedConfig, *, bounded: bool) -> int:
        own = dataclasses.replace(config, specs=self.specs)
        return sum(x * own.pool_pages[pool] for pool, x in enumerate(self.sizes) if own.is_bounded(pool) == bounded)

    def addressable(self, config: ResolvedConfig) -> int:
        """The most pages for each group that the pools which are not bounded can have."""
        own = dataclasses.replace(config, specs=self.specs)
        pools = [x * len(own.pools[pool]) for pool, x in enumerate(self.elements) if not own.is_bounded(pool)]
        return max(1, _MOST_ELEMENTS // max([1, *pools]))


class _Costs(NamedTuple):
    config: ResolvedConfig
    models: list[_Pools]  # the model's, and any draft model's

    def token_bytes(self, count: int | None = None) -> int:
        """What a token takes in the pools that grow with the tokens, in the first so many models."""
        one = dataclasses.replace(self.config, num_pages=1)
        return max(1, sum(-(-x.total(one, bounded=False) // one.page_size) for x in self.models[:count]))

    def bounded_bytes(self, config: ResolvedConfig) -> int:
        return sum(pools.total(config, bounded=True) for pools in self.models)

    def seated(self, size: float) -> ResolvedConfig:
        """The config with as many seats as its bounded pools have room for in this many bytes, and at least one."""

        def fits(config: ResolvedConfig) -> bool:
            owns = [(pools, dataclasses.replace(config, specs=pools.specs)) for pools in self.models]
            elements = [x * own.pool_pages[i] for y, own in owns for i, x in enumerate(y.elements) if own.is_bounded(i)]
            return self.bounded_bytes(config) <= size and max(elements, default=0) <= _MOST_ELEMENTS

        config, seats = self.config, self.config.max_batch
        while seats > 1 and not fits(config):
            seats = _rounded(seats - 1, 3)
            config = dataclasses.replace(config, seats=seats)
        return config


def _sized(config: EngineConfig, costs: _Costs, model: CausalLM, hosts: Hosts | None) -> ResolvedConfig:
    """The pools' sizes, fixed or by the free memory. Of that, bounded pools get up to half."""
    context, page_size, token_bytes = costs.config.max_context, config.page_size, costs.token_bytes()
    tokens = max(_FIXED_BYTES // costs.token_bytes(1), config.max_context or _FIXED_TOKENS)
    fixed = costs._replace(config=dataclasses.replace(costs.config, num_pages=-(-tokens // page_size)))
    fixed_size = fixed.seated(_FIXED_BOUNDED_BYTES)
    devices = jax.local_devices()[:1] if model.mesh is None else model.mesh.local_devices
    on_cpu, is_modest = devices[0].platform == "cpu", config.memory_share is None and not config.owns_device
    if on_cpu and is_modest:
        return fixed_size
    if (free := _agreed(memory.free_bytes(devices), hosts)) is None:
        if config.memory_share is not None:
            raise InputError("memory_share cannot be used, since the device's free memory is not known; set num_pages")
        logger.warning("the pool has a fixed size of at most %d tokens; set num_pages for another", tokens)
        return fixed_size

    def within(size: float) -> ResolvedConfig:
        """Pools that take at most this many bytes on each device."""
        seated = costs.seated((whole := int(size * model.division.devices)) / 2)
        pages = max(0, whole - costs.bounded_bytes(seated)) // (token_bytes * page_size)
        return dataclasses.replace(seated, num_pages=_rounded(pages, _SIGNIFICANT_BITS))

    most = max(free - _reserve(config, model), free / 4)
    if is_modest:
        fits = tokens * token_bytes + costs.bounded_bytes(fixed_size) <= most * model.division.devices
        sized = max(within(_LIBRARY_SHARE * free), fixed_size, key=lambda x: x.num_pages) if fits else within(most)
        wanted = min(tokens, context)  # a script seldom needs all of a model's context
    else:
        share = config.memory_share or (_OWNED_HOST_SHARE if on_cpu else _OWNED_CHIP_SHARE)
        sized, wanted = within(min(share * free, most)), context
    if (room := sized.num_pages * page_size) < wanted:
        logger.warning("the pool's share of memory has room for %d tokens, short of a context of %d", room, context)
    return sized


def _rounded(pages: int, bits: int) -> int:
    """Programs are compiled for a pool's size, so a little more or less free memory must not change it."""
    dropped = max(0, pages.bit_length() - bits)
    return max(1, pages >> dropped << dropped)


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
