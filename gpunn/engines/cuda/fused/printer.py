"""Stages as lines of CUDA, for both forms of `fused`: each is a call into kernels/. Needs no device."""

from __future__ import annotations

from gpunn.engines.cuda.fused import tiling
from gpunn.engines.cuda.fused.spec import CONSTANTS, Spec
from gpunn.engines.cuda.fused.stages import AddSlices, GradientSum, Stage, Stages
from gpunn.engines.cuda.source import indented, struct, template
from gpunn.program.formulas.formula import Formula
from gpunn.program.formulas.printers.cuda import device_function
from gpunn.program.ops import (
    Constant,
    DropoutMask,
    Gather,
    Map,
    Operand,
    Plan,
    Product,
    SoftmaxLoss,
    TotalSum,
    TransposedProduct,
    UnitSum,
    Update,
    Value,
    Vector,
)


def update_rule(update: Update) -> str:
    """The `Rule` of kernels/fused_update.cuh."""
    moments = [f"moments[{number}][i]" for number in range(update.moments)]
    columns = [
        f"plan[PLAN_{column.name}]" if isinstance(column, Plan) else f"settings[SETTING_{column.name}]"
        for column in update.columns
    ]
    arguments = ", ".join(["theta, weight, g, rate", *moments, *columns, "theta", *moments])
    members = [
        f"static constexpr int MOMENTS = {update.moments};",
        f"static constexpr bool PENALISED = {update.penalised:d}, CLIPPED = {update.clipped:d};",
        "static __device__ __forceinline__ void apply(",
        "    T& theta, T weight, T g, T rate, FullPack* moments, int i, const T* plan, const T* settings) {",
        f"    update_formula({arguments});",
        "}",
    ]
    return device_function(update.formula, "update_formula") + struct("Rule", members)


class Printer:
    """Prints what a block does with one tile. Buffer n is the variable vn."""

    def __init__(self, spec: Spec, stages: Stages, tile: int, through_l2: bool) -> None:
        self._spec, self._stages, self._tile, self._through_l2 = spec, stages, tile, through_l2
        self._formulas: dict[Formula, str] = {}
        self._declared: set[int] = set()
        self._lines: list[str] = []
        self._next_warp = 0

    def on_chip(self, buffer: int, start: int) -> tuple[str, str]:
        """The type and the initialiser of a buffer in shared memory."""
        matrix = template("Matrix", "TILE", self._stages.units[buffer], self._stages.stride(buffer))
        return matrix, f"{{tile.shared + TILE * {start}}}"

    def declare(self, buffer: int, matrix: str, initialiser: str) -> None:
        self._declared.add(buffer)
        self._lines.append(f"const {matrix} v{buffer}{initialiser};")

    def net(self, phases: list[list[Stage]], members: list[str]) -> str:
        """The formulas, and the struct `Net` with these members and `take_tile`."""
        for number, phase in enumerate(phases):
            self._lines += ["__syncthreads();"] if number else []
            self._next_warp = 0
            for place, stage in enumerate(phase):
                if any(earlier.writes & stage.reads for earlier in phase[:place]):
                    self._lines.append("__syncwarp();")
                self._lines += self._stage(stage)
        head = (
            "template <class Feed> static __device__ __forceinline__ void take_tile(Tile& tile, Feed& feed) {"
        )
        functions = "".join(device_function(formula, name) for formula, name in self._formulas.items())
        return functions + struct("Net", [*members, head, *indented(self._lines), "}"])

    def _stage(self, stage: Stage) -> list[str]:
        stages, op = self._stages, stage.op
        match op:
            case Gather():
                x = f"v{stages.inputs.buffer}" if stages.inputs.buffer in stage.writes else "nullptr"
                return [f"feed.gather({x}, v{stages.targets.buffer}, v{stages.row_weights.buffer});"]
            case SoftmaxLoss():
                values = op.u, op.targets, op.delta, stages.row_weights
                return [f"take_softmax_loss(tile, {', '.join(f'v{value.buffer}' for value in values)});"]
            case GradientSum():
                return [self._gradient_sum(op)]
            case Map():
                return self._map(op)
        call = self._add_slices(op) if isinstance(op, AddSlices) else self._product(op, stage)
        body = [f"v{op.out.buffer}.store(row, unit, result);"] if op.out.buffer in self._declared else []
        body += self._map_body(stage.epilogue, self._spec.pack, op.out) if stage.epilogue else []
        return [f"{call}, [&](int row, int unit, FullPack result) {{", *indented(body), "});"]

    def _take_warps(self, chosen: tiling.Tiling) -> int:
        first, self._next_warp = self._next_warp, (self._next_warp + chosen.parts) % tiling.WARPS
        return first

    def _vector(self, parameter: int, buffer: str = "parameters") -> str:
        """A vector, or the biases of a Θ."""
        layout = self._spec.layout
        matrix = template("Matrix", 1, layout.parameters[parameter].units, 0)
        return f"{matrix}{{tile.{buffer} + {layout.offsets[parameter]}}}"

    def _weights(self, parameter: int, buffer: str = "parameters") -> str:
        layout = self._spec.layout
        theta, stride = layout.parameters[parameter], layout.shapes[parameter][1]
        matrix = template("Matrix", theta.inputs, theta.units, stride)
        return f"{matrix}{{tile.{buffer} + {layout.offsets[parameter] + stride}}}"

    def _product(self, op: Product | TransposedProduct, stage: Stage) -> str:
        transposed = isinstance(op, TransposedProduct)
        operand = op.delta if isinstance(op, TransposedProduct) else op.h
        epilogue = tiling.instructions(stage.epilogue.formula) if stage.epilogue else 1
        shape = op.out.units, operand.units, self._tile, self._spec.pack
        chosen = tiling.product_tiling(*shape, transposed, self._through_l2, epilogue)
        product = template("Product", transposed, *chosen.lanes, self._take_warps(chosen))
        bias = "Filled<0>()" if transposed else self._vector(op.parameter)
        return f"{product}::run({self._weights(op.parameter)}, {bias}, v{operand.buffer}"

    def _add_slices(self, op: AddSlices) -> str:
        return f"add_slices<Slices>({self._vector(op.parameter)}, tile.saved"

    def _gradient_sum(self, op: GradientSum) -> str:
        shape = op.h.units if op.h else 1, op.delta.units, self._tile, self._spec.pack
        chosen = tiling.outer_product_tiling(*shape)
        function = template("outer_product", *chosen.lanes, self._take_warps(chosen))
        h = f"v{op.h.buffer}" if op.h else "Filled<1>()"
        gradient = (self._weights if op.h else self._vector)(op.parameter, "gradient")
        return f"{function}({h}, v{op.delta.buffer}, {gradient}, tile.first_row > 0);"

    def _map(self, op: Map) -> list[str]:
        width = self._stages.width(op)
        sums = [output.value.buffer for output in op.outputs if isinstance(output, UnitSum)]
        return [
            *(f"T sum{buffer} = 0;" for buffer in sums),
            f"each_unit<{op.units}, {width}>([&](int row, int unit) {{",
            *indented(self._map_body(op, width)),
            "});",
            *(f"store_sum(v{buffer}, sum{buffer});" for buffer in sums),
        ]

    def _load(self, operand: Operand, op: Map, width: int) -> str:
        """An operand of one unit is loaded once for the pack."""
        count, unit = (1, "0") if operand.units == 1 else (width, "unit")
        unit += f" % {operand.units}" if 1 < operand.units < op.units else ""
        match operand:
            case Value():
                return f"v{operand.buffer}.load<{count}>(row, {_shifted(unit, operand.start)})"
            case Vector():
                return f"{self._vector(operand.parameter)}.load<{count}>(0, {unit})"
            case DropoutMask():
                return f"dropout_masks<{count}>(tile, {operand.layer}, row, {unit})"
        assert isinstance(operand, Constant)
        line = f"(tile.model * {len(CONSTANTS)} + {CONSTANTS.index(operand.name)})"
        padded = self._spec.layout.padded(operand.units)
        return f"pack_at<{count}>(tile.stack.constants + {line} * {padded} + {unit})"

    def _map_body(self, op: Map, width: int, result: Value | None = None) -> list[str]:
        lines, arguments = [], []
        for number, operand in enumerate(op.operands):
            loaded = "result" if operand == result else self._load(operand, op, width)
            lines.append(f"const auto in{number} = {loaded};")
            arguments.append(f"in{number}[{0 if operand.units == 1 else 'i'}]")
        outputs = [f"out{number}" for number in range(len(op.outputs))]
        name = self._formulas.setdefault(op.formula, f"formula{len(self._formulas)}")
        call = f"{name}({', '.join([*arguments, *(f'{out}[i]' for out in outputs)])});"
        lines.append(f"Pack<T, {width}> {', '.join(f'{out} = {{}}' for out in outputs)};")
        lines += ["#pragma unroll", f"for (int i = 0; i < {min(width, op.units)}; ++i) {call}"]
        for out, output in zip(outputs, op.outputs):
            total = f"pack_sum<{op.units}>({out}, unit)"
            if isinstance(output, Value):
                lines.append(f"v{output.buffer}.store(row, {_shifted('unit', output.start)}, {out});")
            elif isinstance(output, UnitSum):
                assert output.value.units == 1, "only the inputs' error sums every n-th unit"
                lines.append(f"sum{output.value.buffer} += {total};")
            else:
                assert isinstance(output, TotalSum)
                lines.append(f"tile.add_loss({total}, *v{self._stages.row_weights.buffer}.address(row, 0));")
        return lines


def _shifted(unit: str, start: int) -> str:
    return f"{start} + {unit}" if start else unit
