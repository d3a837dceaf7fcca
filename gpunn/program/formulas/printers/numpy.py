"""A formula as NumPy calls that allocate nothing, in as few passes over as few buffers as it can."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.tracing import COMPARISONS, Expression, apply

Shape = tuple[int, ...]


class Place(NamedTuple):
    """An array that a call reads or writes."""

    kind: str  # "array": the caller's, by number; "scratch" or "flags" (bool), by number; or "number"
    number: float
    shape: Shape = ()


class UfuncCall(NamedTuple):
    function: str  # a primitive, "square", "copy", "scal" (out *= factor) or "axpy" (out += factor · x)
    args: tuple[Place, ...]
    out: Place


@lru_cache(maxsize=1024)
def print_calls(
    formula: Formula, operands: tuple[Place, ...], outputs: tuple[Place, ...], spare: tuple[Place, ...] = ()
) -> list[UfuncCall]:
    """Equal places are the same memory. `spare` operands may be overwritten."""
    return _Printer(_with_fast_forms(formula), operands, outputs, spare).calls


@lru_cache(maxsize=256)
def _with_fast_forms(formula: Formula) -> Formula:
    """Writes expit through exp, since NumPy's exp is vectorised and SciPy's expit is not."""
    values: list[Any] = [Expression("input") for _ in range(formula.inputs)]
    for op, args, constant in formula.nodes[formula.inputs :]:
        if op == "constant":
            values.append(Expression(op, value=constant))
        elif op == "expit":
            values.append(1 / (np.exp(-values[args[0]]) + 1))
        else:
            values.append(apply(op, *(values[arg] for arg in args)))
    return Formula.between(values[: formula.inputs], [values[output] for output in formula.outputs])


class _Printer:
    def __init__(
        self, formula: Formula, operands: Sequence[Place], outputs: Sequence[Place], spare: Sequence[Place]
    ) -> None:
        self.calls: list[UfuncCall] = []
        self._nodes, self._results = formula.nodes, formula.outputs
        self._shapes = [place.shape for place in operands]
        for node in self._nodes[formula.inputs :]:
            self._shapes.append(np.broadcast_shapes(*(self._shapes[arg] for arg in node.args)))
        # BLAS adds a multiple of a vector in one pass, so the sum that reads such a product computes it.
        self._folded = {node.args[1] for node in self._nodes if self._is_axpy(node)}
        self._last_use = {arg: n for n in range(len(self._nodes)) for arg in self._args(n)}
        self._last_use |= dict.fromkeys(self._results, len(self._nodes))
        self._homes = self._find_homes(outputs)
        self._places = dict(enumerate(operands))
        self._reusable = list(spare)
        for number in range(formula.inputs, len(self._nodes)):
            if self._nodes[number].op == "constant":
                self._places[number] = Place("number", self._nodes[number].value)
            elif number not in self._folded:
                self._print(number)
        self._deliver(outputs)

    def _is_multiple(self, node: Any) -> bool:
        """Whether the node multiplies a vector by a scalar."""
        return bool(node.op == "multiply" and [len(self._shapes[arg]) for arg in node.args] == [0, 1])

    def _is_axpy(self, node: Any) -> bool:
        if node.op != "add" or len(self._shapes[node.args[0]]) != 1:
            return False
        term = node.args[1]
        readers = sum(other.args.count(term) for other in self._nodes) + self._results.count(term)
        return readers == 1 and self._is_multiple(self._nodes[term])

    def _args(self, number: int) -> tuple[int, ...]:
        node = self._nodes[number]
        if number in self._folded:
            return ()
        if node.args[1:] and node.args[1] in self._folded:
            return node.args[0], *self._nodes[node.args[1]].args
        return tuple(node.args)

    def _find_homes(self, outputs: Sequence[Place]) -> dict[int, Place]:
        """A chain of nodes that ends in an output is computed in that output's own memory."""
        homes: dict[int, Place] = {}
        for result, place in zip(self._results, outputs):
            chain = [result] if self._shapes[result] == place.shape else []
            while chain and chain[0] not in homes:
                number = chain[0]
                homes[number] = place
                chain = [
                    arg
                    for arg in self._args(number)
                    if self._last_use[arg] == number and self._shapes[arg] == place.shape
                    if self._nodes[arg].op != "input"
                ]
        return homes

    def _is_free(self, place: Place, after: int) -> bool:
        holders = (number for number, held in self._places.items() if held == place)
        return all(self._last_use.get(number, -1) <= after for number in holders)

    def _scratch(self, kind: str, shape: Shape, after: int, preferred: Sequence[Place] = ()) -> Place:
        for place in (*preferred, *self._reusable):
            is_suitable = place.shape == shape and (place.kind == "flags") == (kind == "flags")
            if is_suitable and place in self._reusable and self._is_free(place, after):
                return place
        self._reusable.append(Place(kind, sum(place.kind == kind for place in self._reusable), shape))
        return self._reusable[-1]

    def _destination(self, number: int, args: Sequence[Place], after: int) -> Place:
        if not self._shapes[number]:
            return Place("single", number)  # never reused, so that the caller can compute it once
        home = self._homes.get(number)
        if home and self._is_free(home, after):
            return home
        return self._scratch("scratch", self._shapes[number], after, args)

    def _print(self, number: int) -> None:
        node, args = self._nodes[number], [self._places[arg] for arg in self._args(number)]
        function = "axpy" if len(args) > len(node.args) else "scal" if self._is_multiple(node) else node.op
        # These three write their result before they have read all their arguments.
        reads_late = args if function == "where" else args[1:] if function in ("axpy", "weighted") else []
        out = self._destination(number, args, number)
        if out in reads_late and not (function == "axpy" and out == args[0]):
            out = self._destination(number, args, number - 1)
        self._places[number] = out
        if function in COMPARISONS:  # casting in a call of its own is faster than mixing types in a ufunc
            flags = self._scratch("flags", out.shape, number)
            self.calls += [UfuncCall(function, tuple(args), flags), UfuncCall("copy", (flags,), out)]
        elif function == "where":
            flags = self._scratch("flags", args[0].shape, number)
            self.calls += [UfuncCall("not_equal", (args[0], Place("number", 0.0)), flags)]
            self.calls += [UfuncCall("copy", (args[2],), out), UfuncCall("where", (flags, args[1]), out)]
        elif function == "axpy":
            self.calls += [UfuncCall("copy", (args[0],), out)] if out != args[0] else []
            self.calls += [UfuncCall("axpy", tuple(args[1:]), out)]
        elif function == "scal":
            self.calls += [
                UfuncCall("scal", (args[0],), out)
                if out == args[1]
                else UfuncCall("multiply", tuple(args), out)
            ]
        elif function == "multiply" and args[0] == args[1]:
            self.calls.append(UfuncCall("square", (args[0],), out))
        else:
            self.calls.append(UfuncCall(function, tuple(args), out))

    def _deliver(self, outputs: Sequence[Place]) -> None:
        """Copies each result to its output. One that lies in another output goes through scratch first."""
        sources = [self._places[result] for result in self._results]
        for number, (source, out) in enumerate(zip(sources, outputs)):
            if source != out and source in outputs:
                sources[number] = Place("scratch", len(self._reusable) + number, source.shape)
                self.calls.append(UfuncCall("copy", (source,), sources[number]))
        self.calls += [
            UfuncCall("copy", (source,), out) for source, out in zip(sources, outputs) if source != out
        ]
