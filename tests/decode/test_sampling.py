import math

import jax
import numpy as np
import pytest

from samesay import InputError, Sampling

BAD = {
    "temperature": [math.nan, math.inf, -1, -1e-9, "0.7", None, True, 10**400],
    "top_k": [-2, 1.5, None],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 2],
    "seed": [-1, 2**64, 1.0, "7", True],
    "n": [0, 10**9],
    "first_sample": [-1, 2**32],
    "max_tokens": [0, None, 2.0],
    "stop": ["", ["a", ""], [1], [None], 0, b"a"],
    "stop_tokens": [3, [-1], "ab"],
    "ignore_eos": ["no", 1],
    "top_logprobs": [-1, 10**6],
    "kv_budget": [0, 15, 0.5],
    "truncate": ["left"],
}


@pytest.mark.parametrize(
    ("name", "value"), [(name, value) for name in BAD for value in BAD[name]], ids=lambda x: str(x)[:20]
)
def test_a_bad_setting_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name.removesuffix("s").replace("stop_", "stop.")):
        Sampling(**{name: value})


def test_other_engines_words_for_off_are_read_as_off():
    assert Sampling(stop=None, top_k=-1) == Sampling()


@pytest.mark.parametrize(
    ("name", "cure"),
    [("max_new_tokens", "max_tokens="), ("num_beams", "beams="), ("temprature", "temperature="), ("mood", "help")],
)
def test_an_unknown_setting_is_refused_with_the_one_that_was_meant(name, cure):
    with pytest.raises(InputError, match=f"Sampling takes no '{name}'; .*{cure}"):
        Sampling(seed=1, **{name: 5})


def test_a_set_is_put_in_order():
    assert Sampling(stop=set("hgfedcba")).stop == tuple("abcdefgh")


def test_a_traced_seed_is_refused():
    with pytest.raises(InputError, match="traced"):
        jax.jit(lambda key: Sampling(seed=key).n)(jax.random.key(0))


def test_equal_settings_are_equal_however_they_were_written():
    plain = Sampling(temperature=1.0, top_k=3, stop=("ab",), stop_tokens=(1, 2))
    assert len({plain, Sampling(temperature=1, top_k=np.int64(3), stop="ab", stop_tokens=np.array([1, 2]))}) == 1
