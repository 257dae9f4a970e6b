"""Keeps compiled programs on disk between runs."""

import logging
import os

import jax
from jax.experimental.compilation_cache import compilation_cache

from samesay.storage import cache_folder

logger = logging.getLogger(__name__)


def keep_compilations() -> None:
    """Turns on JAX's persistent cache, which is process-wide, unless the user has set it up or turned it off."""
    settings = jax.config.values
    if settings["jax_compilation_cache_dir"] is not None or not settings["jax_enable_compilation_cache"]:
        return
    folder = cache_folder() / "xla"
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        writable = False
    else:
        writable = os.access(folder, os.W_OK)
    if not writable:
        logger.warning("Compiled programs cannot be cached in %s. Set SAMESAY_CACHE to a folder you can write.", folder)
        return
    compilation_cache.set_cache_dir(str(folder))
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)  # a step can take under JAX's 1 s
    compilation_cache.reset_cache()  # JAX may have already decided that there is none
