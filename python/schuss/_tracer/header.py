"""Cuts a formula into passes at its sums, and writes it as src/rules/rule.h describes a rule.

No name from the user's function gets into the text: states and options go by their positions.

Only the last pass writes. An earlier one works out again, from the old state, whatever its sums need, so
state is rounded to its storage format once in a step.
"""

import ctypes
import hashlib
import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from schuss._rules.signature import Signature
from schuss._tracer.nodes import COMPARISONS, Node, as_node, in_order, node, times
from schuss._tracer.trace import Formula, first_numbers

_SUMS_PER_PASS = 3  # rules::kMaxSums
_COEFFICIENT_BYTES = 128  # TensorStep::coefficients

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_KINDS = {"signed": "kSigned", "nonnegative": "kNonNegative", "weight": "kWeightLike"}
_STEP = {"step": "count"} | {name: name for name in ("lr", "weight_decay", "elements", "dimensions")}


class Access(NamedTuple):
    grad: bool
    reads: int  # Bit 0 is the weight, and the states follow.
    writes: int
    sums: int


class Header(NamedTuple):
    """The members of the engine's `TracedCode`."""

    type: str
    text: str
    passes: list[Access]
    momentum: int
    beta2: int
    reads_shape: bool
    reads_ndim: bool


def _literal(value: float) -> str:
    if math.isfinite(value):
        return f"({value!r})"
    return f"lane::bit_cast<double>({struct.unpack('<Q', struct.pack('<d', value))[0]}ULL)"


def _operation(x: Node, args: Sequence[str], one: str, zero: str) -> str | None:
    """For the operations that read the same for a double and for a lane."""
    if x.op in COMPARISONS:
        return f"{args[0]} {_OPERATORS[x.op]} {args[1]} ? {one} : {zero}"
    if x.op in _OPERATORS:
        return f"{args[0]} {_OPERATORS[x.op]} {args[1]}"
    if x.op in ("minimum", "maximum"):
        return f"lane::{x.op}({args[0]}, {args[1]})"
    return f"-{args[0]}" if x.op == "neg" else None


def _number(x: Node, args: Sequence[str]) -> str:
    if x.op in _STEP:
        return f"double(step.{_STEP[x.op]})"
    if x.op in ("constant", "option"):
        return _literal(x.value) if x.op == "constant" else f"o.numbers[{x.value}]"
    if x.op == "select":
        return f"{args[0]} != 0 ? {args[1]} : {args[2]}"
    if x.op == "sign":
        return f"double({args[0]} > 0) - double({args[0]} < 0)"
    return _operation(x, args, "1.0", "0.0") or f"::{'fabs' if x.op == 'abs' else x.op}({', '.join(args)})"


class _Pass:
    def __init__(self, results: Sequence[Node], keep: Node | None = None) -> None:
        self.nodes = in_order(results, lambda x: x.per_element)
        numbers = [x for x in self.nodes if not x.per_element and x.op != "constant"]
        self.coefficients = list(dict.fromkeys([*([keep] if keep else []), *numbers]))
        self.names = {x: f"x{position}" for position, x in enumerate(self.nodes)}
        self.grad = node("grad") in self.names
        self.reads = sum(2 << int(x.value) for x in self.nodes if x.op == "state") | (
            node("weight") in self.names
        )

    def _condition(self, x: Node) -> str:
        if x in self.coefficients:
            return f"c.values[{self.coefficients.index(x)}] != 0"
        return f"{self.names[x.args[0]]} {_OPERATORS[x.op]} {self.names[x.args[1]]}"

    def _lane(self, x: Node) -> str:
        if x.op == "constant":
            return f"lane::splat<V>(float({_literal(ctypes.c_float(x.value).value)}))"
        if not x.per_element:
            return f"lane::splat<V>(c.values[{self.coefficients.index(x)}])"
        if not x.args:
            return f"e.state[{x.value}]" if x.op == "state" else f"e.{x.op}"
        args = [self.names[arg] for arg in x.args]
        if x.op == "select":
            return f"{self._condition(x.args[0])} ? {args[1]} : {args[2]}"
        return _operation(x, args, "lane::splat<V>(1.0F)", "V{}") or f"lane::{x.op}({', '.join(args)})"

    def text(self, number: int, access: Access, stores: Sequence[str]) -> list[str]:
        members = ", ".join(f".{name} = {str(value).lower()}" for name, value in access._asdict().items())
        return [
            f"struct Pass{number} {{",
            f"static constexpr Access kAccess = {{{members}}};",
            "template <class V> SCHUSS_INLINE static void run(Element<V>& e, const Coefficients& c) {",
            *(f"[[maybe_unused]] const V {self.names[x]} = {self._lane(x)};" for x in self.nodes),
            *stores,
            "} };",
        ]

    def set_coefficients(self, sums: dict[Node, str]) -> list[str]:
        """`sums` says where each sum of an earlier pass is found."""
        names, lines = dict(sums), []
        for position, x in enumerate(in_order(self.coefficients, lambda x: x.op != "sum")):
            if x.op != "sum":
                lines.append(f"const double y{position} = {_number(x, [names[arg] for arg in x.args])};")
                names[x] = f"y{position}"
        return [*lines, *(f"c.values[{i}] = float({names[x]});" for i, x in enumerate(self.coefficients))]


def _sums_by_pass(results: Sequence[Node]) -> list[list[Node]]:
    passes: list[list[Node]] = []
    known_in: dict[Node, int] = {}  # the first pass that can use each value
    for x in in_order(results):
        known_in[x] = max((known_in[arg] for arg in x.args), default=0)
        if x.op != "sum":
            continue
        while known_in[x] < len(passes) and len(passes[known_in[x]]) == _SUMS_PER_PASS:
            known_in[x] += 1
        if known_in[x] == len(passes):
            passes.append([])
        passes[known_in[x]].append(x)
        known_in[x] += 1
    return passes


def _scheduled(signature: Signature, beta: int, names: Sequence[str]) -> int:
    """The number that a schedule drives, chosen as it is for a built-in rule, or -1."""
    positions = first_numbers(signature.options)
    defaults = {option.name: option.default for option in signature.options if not option.choices}
    if isinstance(betas := defaults.get("betas"), tuple | list) and len(betas) > beta:
        return positions["betas"] + beta
    return next((positions[name] for name in names if type(defaults.get(name)) in (int, float)), -1)


def _stages(passes: Sequence[_Pass], sums: Sequence[Sequence[Node]]) -> list[str]:
    """The coefficients, with `prepare` and `settle`, which set them anew before each pass."""
    needed = [in_order(one.coefficients, lambda x: x.op != "sum") for one in passes]
    kept = [x for i, own in enumerate(sums) for x in own if any(x in later for later in needed[i + 2 :])]
    floats = max(len(one.coefficients) for one in passes)
    if 8 * len(kept) + 4 * floats > _COEFFICIENT_BYTES:
        raise ValueError(
            f"a pass needs {floats} numbers that depend on the options or t, and {len(kept)} sums of earlier "
            f"passes. There is room for {_COEFFICIENT_BYTES // 4}, with each sum counting twice. Multiply "
            "numbers together before they meet a tensor."
        )
    places = {x: f"c.sums[{position}]" for position, x in enumerate(kept)}
    room_for_sums = f"double sums[{len(kept)}]; " if kept else ""
    lines = [
        f"struct Coefficients {{ {room_for_sums}float values[{floats}]; }};",
        "SCHUSS_INLINE static Coefficients prepare(const Options& o, const Step& step) {",
        *("Coefficients c = {};", *passes[0].set_coefficients({}), "return c; }"),
        "SCHUSS_INLINE static void settle(Coefficients& c, const Options& o, const Step& step, int pass,",
        "const double* sums) {",
    ]
    for number, own in enumerate(sums):
        new = {x: f"sums[{position}]" for position, x in enumerate(own)}
        lines += [f"if (pass == {number}) {{", *(f"{places[x]} = {new[x]};" for x in own if x in places)]
        lines += [*passes[number + 1].set_coefficients(places | new), "}"]
    return [*lines, "}"]


def write_header(formula: Formula, signature: Signature) -> Header:
    lr = node("lr")
    change = times(lr, formula.direction)
    written = {i: new for i, new in enumerate(formula.state) if new is not node("state", value=i)}
    results = [change, *written.values()]
    sums = _sums_by_pass(results)
    passes = [_Pass([x.args[0] for x in own]) for own in sums]
    accesses = [Access(one.grad, one.reads, 0, len(own)) for one, own in zip(passes, sums, strict=True)]
    stores = [
        [f"e.sum[{i}] = {one.names[x.args[0]]};" for i, x in enumerate(own)]
        for one, own in zip(passes, sums, strict=True)
    ]

    last = _Pass(results, keep=as_node(1) - lr * node("weight_decay"))
    writes = 1 | sum(2 << i for i in written)
    passes.append(last)
    # The metrics of every state come from this pass, so it reads those too that the formula leaves alone.
    accesses.append(Access(True, ((2 << len(formula.state)) - 1) & ~writes, writes, 0))
    stores.append([f"e.state[{i}] = {last.names[new]};" for i, new in written.items()])
    stores[-1] += ["e.keep = c.values[0];", f"e.change = {last.names[change]};"]

    momentum, beta2 = _scheduled(signature, 0, ("momentum", "beta1")), _scheduled(signature, 1, ("beta2",))
    everything = in_order(results)
    numbers = 1 + max(0, momentum, beta2, *(int(x.value) for x in everything if x.op == "option"))
    kinds = ", ".join(f"{{nullptr, Field::{_KINDS[kind]}}}" for kind in signature.fields.values())
    lines = [f"static constexpr Field kFields[] = {{{kinds}}};"] if kinds else []
    lines.append(f"struct Options {{ double numbers[{numbers}]; }};")
    for name, position in (("momentum_of", momentum), ("beta2_of", beta2)):
        address = f"&o.numbers[{position}]" if position >= 0 else "nullptr"
        lines.append(f"SCHUSS_INLINE static double* {name}(Options& o) {{ return {address}; }}")
    lines += _stages(passes, sums)
    for number, one in enumerate(passes):
        lines += one.text(number, accesses[number], stores[number])
    lines.append(f"using Passes = TypeList<{', '.join(f'Pass{i}' for i in range(len(passes)))}>;")

    body = "\n".join(lines)
    name = "Traced_" + hashlib.sha256(body.encode()).hexdigest()[:16]
    text = (
        '#include "lane/math.h"\n#include "rules/rule.h"\n'
        f"namespace schuss::rules {{\nstruct {name} : Rule {{\n{body}\n}};\n}}\n"
    )
    reads_ndim = any(x.op == "dimensions" for x in everything)
    reads_shape = reads_ndim or any(x.op == "elements" for x in everything)
    return Header(f"schuss::rules::{name}", text, accesses, momentum, beta2, reads_shape, reads_ndim)
