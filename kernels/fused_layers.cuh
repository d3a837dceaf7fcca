// The ops on a tile's values, each (units, TILE), by a whole block.

template <class H> __device__ void fill_ones(H h) {
    if (thread() < TILE) *h.address(0, thread()) = 1;
}

// out = f(a, b, the dropout mask), value by value.
template <int LAYER, bool DROPS, class A, class B, class Out, class F>
__device__ __forceinline__ void each_value(const Model& model, A a, B b, Out out, F f) {
    const unsigned key = DROPS ? unsigned(model.plan[PLAN_KEY]) : 0;
    const unsigned threshold = DROPS ? model.thresholds[LAYER - 1] : 0;
    const T gain = DROPS ? model.gains[LAYER - 1] : T(1);
#pragma unroll 1
    for (unsigned place = thread() * PACK; place < Out::ROWS * TILE; place += THREADS * PACK) {
        const int unit = place / TILE, row = place % TILE;
        const Pack<PACK> first = a.template load<PACK>(unit, row), second = b.template load<PACK>(unit, row);
        Pack<PACK> result;
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            const T mask = DROPS ? dropout_mask(key, LAYER, unit, model.first_row + row + i, threshold, gain) : T(1);
            result.at[i] = f(first.at[i], second.at[i], mask);
        }
        out.store(unit, row, result);
    }
}

template <class Activation, int LAYER, bool DROPS, class U, class H>
__device__ __forceinline__ void activate(const Model& model, U u, H h) {
    each_value<LAYER, DROPS>(model, u, u, h, [](T u, T, T mask) { return Activation::value(u) * mask; });
}

// Leaves delta in the place of u.
template <class Activation, int LAYER, bool DROPS, class Error, class U>
__device__ __forceinline__ void times_slope(const Model& model, Error error, U u) {
    each_value<LAYER, DROPS>(model, error, u, u, [](T e, T u, T mask) { return e * mask * Activation::slope(u); });
}

// Leaves delta in the place of the targets.
template <class Loss, class U> __device__ __forceinline__ void take_loss(Model& model, U u, U targets) {
    const WarpTeam<ROW_LANES> team;
    const int row = thread() / ROW_LANES;
    T* const t = targets.address(0, row);
    const T value = Loss::row(u.address(0, row), t, t, U::ROW_STEP, U::ROWS, model.weight, model.loss_parameter, team);
    if (team.lane == 0 && model.weight != 0) model.loss += model.plan[PLAN_LOSS_WEIGHT] * model.weight * value;
}
