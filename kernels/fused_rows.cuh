// The ops that go row by row. A row always belongs to the same few lanes of one warp, so sums over its units
// are shuffles, and from one such op to the next the block needs no barrier.
constexpr int ROW_LANES = THREADS / TILE < 32 ? THREADS / TILE : 32;

struct RowTeam : WarpTeam<ROW_LANES> {
    const int row = spread_out(thread() / ROW_LANES);

    // With three bits reversed, the rows of one warp start in banks as far apart as can be.
    static __device__ int spread_out(int n) { return ROW_LANES == 32 ? n : (n & ~5) | (n & 1) << 2 | (n & 4) >> 2; }
    // A tile of fewer rows than warps leaves whole warps without one.
    __device__ bool has_row() const { return TILE >= WARPS || row < TILE; }
};

// visit(row, unit) for every WIDTH-th unit of every row.
template <int UNITS, int WIDTH, class Visit> __device__ __forceinline__ void each_unit(Visit visit) {
    constexpr int UNROLLED = PACK / WIDTH;
    const RowTeam team;
    if (!team.has_row()) return;
#pragma unroll UNROLLED
    for (int first = 0; first < UNITS; first += ROW_LANES * WIDTH) {
        const int unit = first + team.lane * WIDTH;
        if (UNITS % (ROW_LANES * WIDTH) == 0 || unit < UNITS) visit(team.row, unit);
    }
}

// The sum of a pack that starts at `unit`, without what lies past the last of UNITS.
template <int UNITS, int N> __device__ __forceinline__ T pack_sum(Pack<T, N> pack, int unit) {
    return sum_of(UNITS % N ? first_of(pack, UNITS - unit) : pack);
}

// Ends a sum over units, of which each lane holds its own part.
template <class Out> __device__ __forceinline__ void store_sum(Out out, T own) {
    const RowTeam team;
    const T sum = team.sum(own);
    if (team.has_row() && team.lane == 0) out.store(team.row, 0, Pack<T, 1>{sum});
}

template <int N>
__device__ __forceinline__ Pack<T, N> dropout_masks(const Tile& tile, int layer, int row, int unit) {
    const Stack& stack = tile.stack;
    const long long at = (layer - 1) * stack.models + tile.model;
    const unsigned place = stack.first_row + tile.first_row + row;
    Pack<T, N> masks;
#pragma unroll
    for (int i = 0; i < N; ++i)
        masks[i] = dropout_mask(tile.step.key, layer, unit + i, place, stack.thresholds[at], stack.gains[at]);
    return masks;
}

template <class U, class Targets, class Delta, class Weights>
__device__ __forceinline__ void take_softmax_loss(Tile& tile, U u, Targets targets, Delta delta, Weights weights) {
    const RowTeam team;
    if (!team.has_row()) return;
    const int row = team.row;
    const T weight = *weights.address(row, 0);
    const T value =
        softmax_loss(u.address(row, 0), targets.address(row, 0), delta.address(row, 0), 1, U::COLUMNS, weight, team);
    if (team.lane == 0) tile.add_loss(value, weight);
    for (int k = team.lane; k < U::COLUMNS; k += ROW_LANES) delta.save(row, k);
}

// Stands for the product that kernels/fused_spread_slices.cu has left in parts.
template <class Slices, class Bias, class Finish>
__device__ __forceinline__ void add_slices(Bias bias, T* saved, Finish finish) {
    const Matrix<TILE, Slices::COUNT * Slices::STRIDE, Slices::WIDTH> parts{saved + Slices::PARTS_COLUMN};
    each_unit<Slices::UNITS, PACK>([&](int row, int unit) {
        FullPack total = bias.template load<PACK>(0, unit);
#pragma unroll
        for (int slice = 0; slice < Slices::COUNT; ++slice)
            total = total + parts.template load<PACK>(row, slice * Slices::STRIDE + unit);
        finish(row, unit, total);
    });
}
