// Products by a whole block. Each lane keeps a small block of the result in registers and loads 16 bytes
// at a time. gpunn/engines/cuda/fused/tiling.py chooses how a warp's lanes share the result and the sum.
//
// Shared memory serves eight lanes' packs at once. The rows of a layer's values lie an odd number of packs
// apart, and those eight touch neighbouring packs or neighbouring rows, so no two meet in a bank.

// Adds the sums of LANES lanes that stand STEP apart, and has one of them call finish(n, total) for each n.
// At each exchange a lane hands over half of its sums, so all N cost about N shuffles and not N log(LANES).
template <int LANES, int STEP, int N, class Finish>
__device__ __forceinline__ void add_across_lanes(const FullPack (&sums)[N], int lane, Finish finish,
                                                 int first = 0, int spacing = 1, bool finishes = true) {
    constexpr int DISTANCE = LANES / 2 * STEP;
    const bool upper = lane & DISTANCE;
    if constexpr (LANES == 1) {
#pragma unroll
        for (int n = 0; n < N; ++n)
            if (finishes) finish(first + n * spacing, sums[n]);
    } else if constexpr (N == 1) {
        FullPack kept[1] = {sums[0]};
        kept[0] = kept[0] + exchanged(sums[0], DISTANCE);
        add_across_lanes<LANES / 2, STEP>(kept, lane, finish, first, spacing, finishes && !upper);
    } else {
        FullPack kept[N / 2];
#pragma unroll
        for (int n = 0; n < N / 2; ++n) {
            FullPack given;
#pragma unroll
            for (int i = 0; i < PACK; ++i) {
                const T even = sums[2 * n][i], odd = sums[2 * n + 1][i];
                kept[n][i] = upper ? odd : even, given[i] = upper ? even : odd;
            }
            kept[n] = kept[n] + exchanged(given, DISTANCE);
        }
        add_across_lanes<LANES / 2, STEP>(kept, lane, finish, first + upper * spacing, 2 * spacing, finishes);
    }
}

// A lane past the edge repeats the last row or pack, and its result is not used.
template <int EXTENT, bool MAY_PASS> __device__ int last_row(int row) { return MAY_PASS ? min(row, EXTENT - 1) : row; }
template <int EXTENT, bool MAY_PASS> __device__ int last_pack(int column) {
    return MAY_PASS ? min(column, (EXTENT - 1) / PACK * PACK) : column;
}

// Which warp takes the first part of a product. Products with no barrier between them start on different ones.
template <int FIRST_WARP> __device__ int first_part() { return (thread() / 32 + WARPS - FIRST_WARP) % WARPS; }

// A warp's lanes as ROW_LANES x UNIT_LANES over the result, each with a pack of units in N rows.
// The lanes that remain share the sum. Weights are (inputs, units): TRANSPOSED sums along their rows.
template <bool TRANSPOSED, int ROW_LANES, int UNIT_LANES, int N, int FIRST_WARP> struct Product {
    static constexpr int SUM_LANES = 32 / (ROW_LANES * UNIT_LANES);
    // After the rows, neighbouring lanes take neighbouring packs of weights, so that their loads coalesce.
    static constexpr int UNIT_STEP = ROW_LANES * (TRANSPOSED ? SUM_LANES : 1);
    static constexpr int SUM_STEP = ROW_LANES * (TRANSPOSED ? 1 : UNIT_LANES);
    static constexpr int UNIT_SPAN = UNIT_LANES * PACK, TERM_SPAN = SUM_LANES * PACK, ROW_SPAN = ROW_LANES * N;
    // With one row lane the weights come through L2, and more loads must be in flight to cover its latency.
    static constexpr int UNROLLED = ROW_LANES == 1 ? 4 : 2;

    // A pack of terms for each of the lane's sums. With LEFT, only so many terms of the span exist.
    template <int UNITS, int LEFT, class Weights, class In>
    static __device__ __forceinline__ void add_terms(FullPack (&sums)[N], Weights weights, In in, int row,
                                                     int unit, int term) {
        constexpr bool RAGGED = UNITS % UNIT_SPAN != 0, LAST = LEFT != 0;
        constexpr int TERMS = In::COLUMNS, USED = LAST && LEFT < PACK ? LEFT : PACK;
        const int terms = last_pack<TERMS, LAST>(term);
        FullPack w[PACK];
#pragma unroll
        for (int j = 0; j < PACK; ++j) {
            if constexpr (TRANSPOSED) w[j] = weights.template load<PACK>(last_row<UNITS, RAGGED>(unit + j), terms);
            else w[j] = weights.template load<PACK>(last_row<TERMS, LAST>(term + j), last_pack<UNITS, RAGGED>(unit));
        }
#pragma unroll
        for (int n = 0; n < N; ++n) {
            FullPack x = in.template load<PACK>(row + n * ROW_LANES, terms);
            if (LAST) x = first_of(x, TERMS - term);
#pragma unroll
            for (int k = 0; k < USED; ++k)
#pragma unroll
                for (int j = 0; j < PACK; ++j) sums[n][j] = fma(TRANSPOSED ? w[j][k] : w[k][j], x[k], sums[n][j]);
        }
    }

    // Calls finish(row, unit, pack) with each pack of the result, while it is still in registers.
    template <class Weights, class Bias, class In, class Finish>
    static __device__ __forceinline__ void run(Weights weights, Bias bias, In in, Finish finish) {
        constexpr int UNITS = TRANSPOSED ? Weights::ROWS : Weights::COLUMNS, LEFT = In::COLUMNS % TERM_SPAN;
        constexpr int ROW_PARTS = TILE / ROW_SPAN, PARTS = ROW_PARTS * ((UNITS + UNIT_SPAN - 1) / UNIT_SPAN);
        const int lane = thread() % 32, first_term = lane / SUM_STEP % SUM_LANES * PACK;
#pragma unroll 1
        for (int part = first_part<FIRST_WARP>(); part < PARTS; part += WARPS) {
            const int row = part % ROW_PARTS * ROW_SPAN + lane % ROW_LANES;
            const int unit = part / ROW_PARTS * UNIT_SPAN + lane / UNIT_STEP % UNIT_LANES * PACK;
            const FullPack start = bias.template load<PACK>(0, last_pack<UNITS, UNITS % UNIT_SPAN != 0>(unit));
            FullPack sums[N];
#pragma unroll
            for (int n = 0; n < N; ++n) sums[n] = first_of(start, first_term == 0 ? PACK : 0);
#pragma unroll UNROLLED
            for (int term = 0; term < In::COLUMNS - LEFT; term += TERM_SPAN)
                add_terms<UNITS, 0>(sums, weights, in, row, unit, term + first_term);
            if constexpr (LEFT > 0) add_terms<UNITS, LEFT>(sums, weights, in, row, unit, In::COLUMNS - LEFT + first_term);
            add_across_lanes<SUM_LANES, SUM_STEP>(sums, lane, [&](int n, FullPack total) {
                if (UNITS % UNIT_SPAN == 0 || unit < UNITS) finish(row + n * ROW_LANES, unit, total);
            });
        }
    }
};

// One row's term of a gradient: sums[k] += h[k] * delta.
template <int N> __device__ __forceinline__ void add_outer_product(FullPack* sums, Pack<T, N> h, FullPack delta) {
#pragma unroll
    for (int k = 0; k < N; ++k)
#pragma unroll
        for (int j = 0; j < PACK; ++j) sums[k][j] = fma(h[k], delta[j], sums[k][j]);
}

// A tile's part of a gradient, (inputs, units), which with `adds` joins that of the tiles before it.
// For a bias or a vector, h is Filled<1> and the gradient has one row.
template <int UNIT_LANES, int INPUT_LANES, int FIRST_WARP, class H, class Delta, class Gradient>
__device__ __forceinline__ void outer_product(H h, Delta delta, Gradient gradient, bool adds) {
    constexpr int INPUTS = Gradient::ROWS, UNITS = Gradient::COLUMNS, N = INPUTS == 1 ? 1 : PACK;
    constexpr int SUM_STEP = UNIT_LANES * INPUT_LANES, SUM_LANES = 32 / SUM_STEP;
    constexpr int UNIT_SPAN = UNIT_LANES * PACK, INPUT_SPAN = INPUT_LANES * N;
    constexpr int UNIT_PARTS = (UNITS + UNIT_SPAN - 1) / UNIT_SPAN;
    constexpr int PARTS = UNIT_PARTS * ((INPUTS + INPUT_SPAN - 1) / INPUT_SPAN);
    const int lane = thread() % 32;
#pragma unroll 1
    for (int part = first_part<FIRST_WARP>(); part < PARTS; part += WARPS) {
        const int unit = part % UNIT_PARTS * UNIT_SPAN + lane % UNIT_LANES * PACK;
        const int input = part / UNIT_PARTS * INPUT_SPAN + lane / UNIT_LANES % INPUT_LANES * N;
        FullPack sums[N] = {};
#pragma unroll 4
        for (int first = 0; first < TILE; first += SUM_LANES) {
            const int row = first + lane / SUM_STEP;
            add_outer_product(sums, h.template load<N>(row, last_pack<INPUTS, INPUTS % INPUT_SPAN != 0>(input)),
                              delta.template load<PACK>(row, last_pack<UNITS, UNITS % UNIT_SPAN != 0>(unit)));
        }
        add_across_lanes<SUM_LANES, SUM_STEP>(sums, lane, [&](int n, FullPack total) {
            if (unit >= UNITS || input + n >= INPUTS) return;
            if (UNITS % PACK) total = first_of(total, UNITS - unit);
            if (adds) total = total + gradient.template load<PACK>(input + n, unit);
            gradient.store(input + n, unit, total);
        });
    }
}
