"""The kernels of the CuPy back end: indexing here, arithmetic in the device functions of kernels/.

T is the type of the weights, and H that of the products' operands. B and all extents named
`padded` include their padding; `rows`, `units` and K do not. Nothing is compiled before its first call.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import cupy

from gpunn.engines.cuda.source import C_TYPES, source

MANY_OUTPUTS_ROWS, MANY_OUTPUTS_LANES = 8, 64
SUM_THREADS = 256
STEP_VALUES = 10  # the size of a Step<T>, in T


def _flag(value: bool) -> str:
    return str(value).lower()


@cache
def row_order() -> Any:
    """`Order.resolve` on the device; it also puts the cursor at the epoch's first step."""
    return cupy.ElementwiseKernel(
        "raw int32 rows, raw int32 shuffles, raw int64 walks, int64 longest, int64 M, int64 batch",
        "int32 order, raw int64 cursor",
        """
        const long long model = i / batch % M, place = i / (batch * M) * batch + i % batch;
        const long long* walk = &walks[model * WALK_COLUMNS];
        order = -1;
        if (place < walk[WALK_COUNT]) {
            const long long position = (walk[WALK_STRIDE] * place + walk[WALK_SHIFT]) % walk[WALK_COUNT];
            order = rows[walk[WALK_ROWS] * longest + shuffles[walk[WALK_SHUFFLE] * longest + position]];
        }
        if (i == 0) cursor[0] = 0;
        """,
        "gpunn_row_order",
        preamble=source(),
    )


@cache
def gather(sparse: bool, labels: bool, weighted: bool, scales_inputs: bool, scales_targets: bool) -> Any:
    """A thread for each input, then for each target, then for each weight, then for each model.

    The last works out the update's numbers once, as most cards are slow in float64.
    """
    data = "raw X x, raw I indices, raw J starts" if sparse else "raw X x"
    value = "sparse_value(x, indices, starts[row], starts[row + 1], f)" if sparse else "x[row * features + f]"
    return cupy.ElementwiseKernel(
        f"{data}, raw Y y, raw int32 order, raw T row_weights, raw float64 plan, raw int64 cursor,"
        "raw float64 settings, raw float64 input_scaling, raw float64 target_scaling,"
        "int64 window, int64 M, int64 rows, int64 B,"
        "int64 features, int64 padded_features, int64 K, int64 padded_K",
        "raw H inputs, raw T targets, raw T weights, raw float64 now, raw T steps",
        f"""
        const long long step = cursor[0], first = step % window * M * rows;
        auto weight_at = [&](long long place) {{
            return {_flag(weighted)} ? row_weights[first + place] : T(order[first + place] >= 0);
        }};
        long long j = i;
        if (j < M * rows * features) {{
            const long long place = j / features, f = j - place * features, model = place / rows;
            const long long row = order[first + place];
            T value = 0;
            if (weight_at(place) != 0) {{
                const auto stored = {value};
                value = {_flag(scales_inputs)} ? T(scaled(stored, input_scaling, model, features, f))
                                               : T(stored);
            }}
            inputs[(place + model * (B - rows)) * padded_features + 1 + f] = H(value);
        }} else if ((j -= M * rows * features) < M * K * rows) {{
            const long long b = j % rows, k = j / rows % K, model = j / (rows * K);
            const long long row = order[first + model * rows + b];
            T value = 0;
            if (weight_at(model * rows + b) != 0) {{
                const auto stored = {"y[row] == k" if labels else "y[row * K + k]"};
                value = {_flag(scales_targets)} ? T(scaled(stored, target_scaling, model, K, k)) : T(stored);
            }}
            targets[(model * padded_K + k) * B + b] = value;
        }} else if ((j -= M * K * rows) < M * rows) {{
            weights[j / rows * B + j % rows] = weight_at(j);
        }} else {{
            const long long model = j - M * rows;
            const double* planned = &plan[(step * M + model) * PLAN_COLUMNS];
            for (int column = 0; column < PLAN_COLUMNS; ++column)
                now[model * PLAN_COLUMNS + column] = planned[column];
            static_assert(sizeof(Step<T>) == {STEP_VALUES} * sizeof(T), "STEP_VALUES");
            const Step<T> numbers(planned, &settings[model * SETTING_COLUMNS]);
            reinterpret_cast<Step<T>*>(&steps[0])[model] = numbers;
        }}
        """,
        "gpunn_gather",
        preamble=source("gather.cuh", "optimizers.cuh"),
    )


_LAYER = (
    "raw T u, raw float64 now, raw uint32 thresholds, raw T gains,"
    "int32 layer, int32 first_row, int64 units, int64 padded_units, int64 B"
)


def _locate(drops: bool) -> str:
    """Finds `at`, this thread's place in u, and its dropout `mask`."""
    return f"""
        const long long model = i / (units * B), within = i - model * units * B;
        const long long at = model * padded_units * B + within;
        const T mask = !{_flag(drops)} ? T(1) : dropout_mask(
            unsigned(now[model * PLAN_COLUMNS + PLAN_KEY]), layer, within / B, first_row + within % B,
            thresholds[model], gains[model]);
    """


@cache
def activate(activation: str, drops: bool) -> Any:
    """The bias needs no pass of its own: the product took it from the row of ones."""
    return cupy.ElementwiseKernel(
        f"{_LAYER}, int64 h_rows",
        "raw H h",
        f"""{_locate(drops)}
        h[(model * h_rows + 1) * B + within] = H(activation::{activation}::value(u[at]) * mask);
        """,
        f"gpunn_{activation}",
        preamble=source("activations.cuh", "dropout.cuh"),
    )


@cache
def times_slope(activation: str, drops: bool) -> Any:
    return cupy.ElementwiseKernel(
        f"{_LAYER}, raw T error",
        "raw H delta",
        f"{_locate(drops)} delta[at] = H(error[at] * mask * activation::{activation}::slope(u[at]));",
        f"gpunn_{activation}_slope",
        preamble=source("activations.cuh", "dropout.cuh"),
    )


_ROW = "raw T u, raw T targets, T weight, raw float64 now, int32 K, int32 padded_K, int32 B"
_LOCATE_ROW = """
    const long long model = i / B, first = model * padded_K * B + i % B;
    const double counts = now[model * PLAN_COLUMNS + PLAN_LOSS_WEIGHT] * weight;
"""


@cache
def loss(name: str) -> Any:
    """A thread a row: the output's activation, the loss and δ⁽ᴸ⁾."""
    return cupy.ElementwiseKernel(
        f"{_ROW}, float64 parameter",
        "raw H delta, float64 sum",
        f"""{_LOCATE_ROW}
        const T value = loss::{name}::row(
            &u[first], &targets[first], &delta[first], B, K, weight, T(parameter), Alone());
        if (weight != 0) sum += counts * value;
        """,
        f"gpunn_{name}",
        preamble=source("team.cuh", "losses.cuh"),
    )


@cache
def score(name: str) -> Any:
    return cupy.ElementwiseKernel(
        f"{_ROW}, raw T scale",
        "float64 sum",
        f"""{_LOCATE_ROW}
        if (weight != 0)
            sum += counts * loss::{name}::score(&u[first], &targets[first], &scale[model * K], B, K);
        """,
        f"gpunn_{name}_score",
        preamble=source("losses.cuh"),
    )


@cache
def update(optimizer: str, penalised: bool, clipped: bool, copies: bool) -> Any:
    """`lanes` threads walk each model. `copies` also writes the products' low-precision copy."""
    return cupy.ElementwiseKernel(
        "raw T gradient, raw bool is_weight, raw T steps, raw float64 now, raw float64 settings,"
        "raw float64 norm_parts, int64 parts, int64 M, int64 P, int64 lanes",
        "raw T theta, raw T moments, raw H operands, raw float64 squares, raw int64 cursor",
        f"""
        if (i == 0) cursor[0] += 1;
        const long long model = i / lanes;
        Step<T> step = reinterpret_cast<const Step<T>*>(&steps[0])[model];
        if (step.scale == 0) continue;
        if ({_flag(clipped)}) {{
            double total = 0;
            for (long long part = 0; part < parts; ++part) total += norm_parts[model * parts + part];
            step.clip(total, settings[model * SETTING_COLUMNS + SETTING_MAX_NORM]);
        }}
        T sum = 0;
        for (long long p = i - model * lanes; p < P; p += lanes) {{
            const long long at = model * P + p;
            const T before = theta[at];
            const bool weight = is_weight[p];
            const T after = updated<optimizer::{optimizer}>(
                step, before, weight, gradient[at], &moments[at], M * P);
            theta[at] = after;
            if ({_flag(copies)}) operands[at] = H(after);
            if (weight) sum += before * before;
        }}
        if ({_flag(penalised)}) squares[i] += now[model * PLAN_COLUMNS + PLAN_LOSS_WEIGHT] * sum;
        """,
        f"gpunn_{optimizer}",
        preamble=source("optimizers.cuh"),
    )


class Raw(NamedTuple):
    """A RawKernel, named by its template's arguments."""

    source: str
    name: str

    def __call__(self, *launch: Any) -> None:
        _module(self).get_function(self.name)(*launch)


@cache
def _module(kernel: Raw) -> Any:
    return cupy.RawModule(code=kernel.source, options=("--std=c++17",), name_expressions=[kernel.name])


def many_outputs(name: str, dtype: str, operand: str) -> Raw:
    types = f"{C_TYPES[dtype]}, {C_TYPES[operand]}"
    header = "#include <cuda_bf16.h>\n" if operand == "bfloat16" else ""
    return Raw(
        header + source("team.cuh", "losses.cuh", "many_outputs.cu"),
        f"many_outputs<loss::{name}, {types}, {MANY_OUTPUTS_ROWS}, {MANY_OUTPUTS_LANES}>",
    )


def take_totals() -> Raw:
    return Raw(source("team.cuh", "optimizers.cuh", "sums.cu"), "take_totals")


def gradient_squares(dtype: str) -> Raw:
    return Raw(source("team.cuh", "optimizers.cuh", "sums.cu"), f"gradient_squares<{C_TYPES[dtype]}>")
