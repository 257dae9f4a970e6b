"""The adaptive draft length, on pretend hardware with a pretend clock."""

import functools
import random

import pytest

from samesay.serving.speculative.pacing import MOST_DRAFTS, Pace

CPU, GPU = 1 / 4.6, 1 / 200  # a token's arithmetic, over one read of the weights


def step_cost(per_token, tokens):
    return (1 + (tokens * per_token) ** 3) ** (1 / 3)


def speed(chance, rows, per_token, drafter, steps=1500, share=1.0):
    """Over that without drafts. `chance` gives the acceptance at each step, and a `share` of the rows get drafts."""
    rng, pace, made, spent, unread = random.Random(0), Pace(drafter), 0, 0, 0
    cost = functools.partial(step_cost, per_token)
    pace.steps.note(512, cost(512))
    for step in range(steps):
        unread = 50 * rows if step % 300 == 0 else unread  # new requests
        count = pace.length(rows, rows, unread * drafter)
        counts = [count for _ in range(rows) if count and rng.random() < share]
        tokens = rows + sum(counts)
        seconds = cost(tokens) * rng.uniform(0.9, 1.1) * (10 if rng.random() < 0.002 else 1)
        pace.steps.note(tokens, seconds)
        accepted = [next(i for i in range(count + 1) if i == count or rng.random() > chance(step)) for _ in counts]
        if counts:
            pace.drafting.note(rows, drafter * cost(rows))
            extra, unread = drafter * (count * cost(rows) + unread * per_token), 0
            pace.note_drafts(rows, counts, accepted, seconds + extra)
        else:
            extra, unread = 0, unread + rows
            pace.note_plain(seconds)
        made, spent = made + 1 + sum(accepted) / rows, spent + cost(tokens) + extra
    return made / spent * cost(rows)


@pytest.mark.parametrize("per_token", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("rows", [1, 3, 32])
@pytest.mark.parametrize("drafter", [0, 0.08, 0.4])
@pytest.mark.parametrize("chance", [0, 0.5, 0.8, 0.95])
def test_it_comes_near_the_best_fixed_length_and_never_loses_much(per_token, rows, drafter, chance):
    cost = functools.partial(step_cost, per_token)

    def ideal(count):
        return sum(chance**i for i in range(count + 1)) / (cost(rows * (count + 1)) / cost(rows) + drafter * count)

    adaptive = speed(lambda _: chance, rows, per_token, drafter, steps=600)
    assert adaptive > max(0.97, 0.88 * max(map(ideal, range(MOST_DRAFTS + 1))))


@pytest.mark.parametrize(
    ("per_token", "rows", "chance", "least"), [(CPU, 4, 0.6, 0.99), (CPU, 8, 0.8, 0.99), (GPU, 8, 0.8, 1.3)]
)
def test_drafts_for_a_few_of_the_rows_are_made_only_where_they_pay(per_token, rows, chance, least):
    assert speed(lambda _: chance, rows, per_token, 0, steps=600, share=0.15) > least


def test_a_busy_moment_does_not_start_drafting_where_arithmetic_is_the_limit():
    pace = Pace(0.08)
    pace.steps.note(160, 2.3)
    for seconds in [0.5] * 20 + [0.9] * 300:
        pace.steps.note(32, seconds)
        pace.note_plain(seconds)
        assert pace.length(32, 32) == 0


@pytest.mark.parametrize("drafter", [0, 0.08])
def test_it_notices_when_a_useless_drafter_becomes_useful(drafter):
    assert speed(lambda step: 0.85 * (step > 500), 1, CPU, drafter) > 1.7
