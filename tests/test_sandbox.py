import jinja2.sandbox
import pytest

from samesay import sandbox

DOUBLING = "{% set ns = namespace(x=START) %}{% for _ in range(99) %}{% set ns.x = STEP %}{% endfor %}"


def render(source, characters=0):
    return sandbox.render(sandbox.compile_template(source, [], {}), {}, characters=characters, items=0)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(sandbox, "BASE", 5000)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% set r = range(99) %}{% for a in r %}{% for b in r if false %}{% endfor %}{% endfor %}", "5000 steps"),
        ("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(50) }}", "5000 steps"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "calls itself without end"),
        ("{{ 'a' * 10**12 }}", "a value of 1000000000000 characters"),
        ("{{ 10**12 * [1] }}", "a value of 1000000000000"),
        ("{{ 9 ** (9 ** 9) }}", "a number of up to"),
        (DOUBLING.replace("START", "3").replace("STEP", "ns.x * ns.x"), "a number of up to"),
        (DOUBLING.replace("START", "'a'").replace("STEP", "ns.x ~ ns.x"), "a value of 8192"),
        (DOUBLING.replace("START", "'a'").replace("STEP", "ns.x + ns.x"), "a value of 8192"),
        (DOUBLING.replace("START", "'a'").replace("STEP", "ns.x | replace('a', 'aa')"), "a value of 8192"),
        ("{% set x %}{% for _ in range(99) %}{{ 'a' * 99 }}{% endfor %}{% endset %}", "a value of 5049"),
        ("{% for _ in range(99) %}{{ 'a' * 99 }}{% endfor %}", "a value of 5049"),
        ("{{ 'a'.ljust(1000000000000) }}", "a value of 1000000000000"),
        ("{{ 'a' | center(width=1000000000000) }}", "a value of 1000000000000"),
        ("{{ '%1000000000000s' % 'a' }}", "a value of 1000000000000"),
        ("{{ '{:>1000000000000}'.format('a') }}", "a value of 1000000000000"),
        ("{{ range(99) | map('string') | join('a' * 99) }}", "a value of 9801"),
    ],
)
def test_a_template_that_runs_away_is_stopped(source, cause):
    with pytest.raises(sandbox.OverLimit, match=cause):
        render(source)


def test_a_longer_input_is_allowed_more():
    assert render("{{ 'a' * 6000 }}", characters=100) == "a" * 6000


def test_the_limits_change_no_text():
    source = """{% macro box(x) %}[{{ x }}{{ caller() }}]{% endmacro %}
    {% call box(2 ** 3 * 2 % 7) %}{{ '%03d' % 5 ~ '{:>3}'.format('a') }}{% endcall %}
    {% filter upper | center(9) %}a{{ 'b' + 'c' }}{% endfilter %}
    {% set kept | replace('a', 'b') %}a\na{% endset %}{{ kept | indent(2) }}
    {% for x in [[1, [2]], 3] recursive %}{{ loop.length }}{{ loop(x) if x is iterable else x }}{% endfor %}
    {% for x in missing %}{% else %}{{ [{'k': 1}, {'k': 2}] | join('-', attribute='k') }}{% endfor %}
    {{ ['ab', 'cd'] | map('join', '.') | batch(1) | list }}{{ 2.567 | round(1) }}{{ '-'.join('ab'.split('a')) }}"""
    plain = jinja2.sandbox.ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
    assert render(source) == plain.from_string(source).render()
