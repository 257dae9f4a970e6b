"""Jinja's sandbox, with limits on the steps that a template takes and on the size of the values that it makes."""

import contextvars
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jinja2
import jinja2.ext
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes

BASE = 1_000_000  # steps, and characters in a value, that any input is allowed
GROWTH = 16  # more of each for every character of the input
_CHARACTERS_A_STEP = 1024
_MOST_BITS = 4096  # of an integer
_PADDING = "center", "expandtabs", "indent", "ljust", "rjust", "tojson", "zfill"
_COUNTING = "batch", "round", "slice", "to_bytes"
_FIELD = re.compile(r"%[-+ #.\d]+|\{[^{}]*\}")  # in a format string


class OverLimit(jinja2.TemplateError):
    """A template did too much. The message continues a sentence that starts with the template's name."""


@dataclasses.dataclass
class _Budget:
    steps: int
    size: int
    spent: int = 0


_budget: contextvars.ContextVar[_Budget] = contextvars.ContextVar("budget")


def compile_template(
    source: str, extensions: Sequence[type[jinja2.ext.Extension]], filters: Mapping[str, Callable[..., Any]]
) -> jinja2.Template:
    """A template for `render`, with white space around blocks trimmed."""
    # Jinja's optimiser would work out constant expressions now, with no budget.
    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=extensions, optimized=False)
    environment.filters |= filters
    for name in {*_PADDING, *_COUNTING, "format", "join", "replace"} & environment.filters.keys():
        environment.filters[name] = _guarded(environment.filters[name], name)
    environment.filters |= {"_counted": _counted, "_measured": _measured}
    del environment.globals["lipsum"]
    return environment.from_string(_Metering().visit(environment.parse(source)).set_environment(environment))


def render(template: jinja2.Template, variables: Mapping[str, Any], *, characters: int, items: int) -> str:
    """The limits grow with the input's `characters`, and with the square of its `items`, which may each be compared."""
    token = _budget.set(_Budget(BASE + GROWTH * (characters + items**2), BASE + GROWTH * characters))
    try:
        return template.render(variables)
    except RecursionError:
        raise OverLimit("calls itself without end") from None
    finally:
        _budget.reset(token)


def _spend(steps: int) -> None:
    budget = _budget.get()
    budget.spent += steps
    if budget.spent > budget.steps:
        raise OverLimit(f"takes over {budget.steps} steps, which is the limit for this input")


def _check_size(size: int) -> None:
    if size > (most := _budget.get().size):
        raise OverLimit(f"makes a value of {size} characters or items, and the limit for this input is {most}")


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes | list | tuple | range) else 0


@jinja2.pass_context  # which keeps Jinja from calling it while it compiles
def _counted(_: Any, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _spend(1)
        yield item


@jinja2.pass_context
def _measured(_: Any, value: Any) -> Any:
    _check_size(size := _length(value))
    _spend(1 + (size // _CHARACTERS_A_STEP if isinstance(value, str) else size))
    return value


def _check_call(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuses, before it is made, a call whose result could be far larger than its arguments."""
    numbers = [abs(x) for x in arguments if isinstance(x, int)]
    if name in _PADDING or name in _COUNTING:
        lines = subject.count("\n") + subject.count("\t") if isinstance(subject, str) else 0
        _check_size(max(numbers, default=0) * (1 + lines))
    elif name == "format" and isinstance(subject, str):
        widths = (int(width) for field in _FIELD.findall(subject) for width in re.findall(r"\d{1,30}", field))
        _check_size(max(widths, default=0))
    elif name == "join" and arguments:
        _check_size(_length(subject) * _length(arguments[0]))
    elif name == "replace" and isinstance(subject, str) and len(arguments) > 1:
        _check_size(subject.count(str(arguments[0])) * _length(arguments[1]))


def _guarded(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    @jinja2.pass_context
    def guarded(context: Any, subject: Any, *arguments: Any, **named: Any) -> Any:
        subject = list(subject) if name == "join" else subject  # which may be a generator, of no known length
        _check_call(name, subject, [*arguments, *named.values()])
        return context.call(function, subject, *arguments, **named)

    return guarded


class _Environment(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_call("format", left, [])
        elif isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > _MOST_BITS:
                raise OverLimit(f"makes a number of up to {bits} bits, and the limit is {_MOST_BITS}")
        elif isinstance(left, int) or isinstance(right, int):
            _check_size(_length(left) * right if isinstance(right, int) else _length(right) * left)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Any, function: Any, /, *arguments: Any, **named: Any) -> Any:
        _spend(1)
        if isinstance(subject := getattr(getattr(function, "__wrapped__", function), "__self__", None), str | int):
            _check_call(function.__name__, subject, [*arguments, *named.values()])
        return super().call(context, function, *arguments, **named)

    def concat(self, parts: Iterable[str]) -> str:
        """Joins the output of a template, a macro or a block."""
        kept, size = [], 0
        for part in parts:
            _check_size(size := size + len(part))
            kept.append(part)
        return "".join(kept)


class _Metering(jinja2.visitor.NodeTransformer):
    """Makes a template count the turns of its loops, and measure what it computes."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        # Jinja needs the call of a call block, and the filters of a filter block, to stay as they are.
        if isinstance(node, nodes.CallBlock | nodes.FilterBlock | nodes.AssignBlock):
            node.body = [self.visit(child) for child in node.body]
            return node
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_counted", node.iter)
        grows = isinstance(node, nodes.Add | nodes.Mul | nodes.Mod | nodes.Concat | nodes.Filter | nodes.Call)
        return _through("_measured", node) if grows else node


def _through(name: str, value: nodes.Node) -> nodes.Filter:
    return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)
