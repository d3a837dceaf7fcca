// A model's parameters between the flat buffer and shared memory, and their update, by a whole block.

// A layer's transposed Theta: lines of COLUMNS from START in the flat buffer, STRIDE apart from SHARED on chip.
template <int START, int COLUMNS, int SHARED, int STRIDE> struct Layer {
    static __device__ void locate(int flat, int& shared, bool& is_weight) {
        if (flat < START) return;
        const unsigned within = flat - START;
        shared = SHARED + within / COLUMNS * STRIDE + within % COLUMNS;
        is_weight = within >= COLUMNS;
    }
};

template <int P, class... Layers> struct Parameters {
    static constexpr int SIZE = P;

    // visit(place in the flat buffer, place on chip, false for biases), for each of this thread's packs.
    template <class Visit> static __device__ __forceinline__ void each_pack(Visit visit) {
#pragma unroll 1
        for (int flat = thread() * PACK; flat < P; flat += THREADS * PACK) {
            int shared = 0;
            bool is_weight = false;
            (Layers::locate(flat, shared, is_weight), ...);
            visit(flat, shared, is_weight);
        }
    }
};

template <class Theta> __device__ __forceinline__ double gradient_squares(const Model& model, const Step<T>& step) {
    double own = 0;
    Theta::each_pack([&](int, int shared, bool is_weight) {
        const Pack<PACK> theta = pack_at(model.shared + shared), gradient = pack_at(model.gradient + shared);
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            const double g = step.penalised(gradient.at[i], is_weight ? theta.at[i] : T(0));
            own += g * g;
        }
    });
    return model.sum(own);
}

template <class Theta, class Optimizer, int MOMENTS, bool PENALISED, bool CLIPPED>
__device__ __forceinline__ void update(Model& model) {
    Step<T> step(model.plan, model.settings);
    if (CLIPPED) step.clip(gradient_squares<Theta>(model, step), model.settings[SETTING_MAX_NORM]);
    T squares = 0;
    Theta::each_pack([&](int flat, int shared, bool is_weight) {
        Pack<PACK> moments[MOMENTS], theta = pack_at(model.shared + shared);
        const Pack<PACK> gradient = pack_at(model.gradient + shared);
#pragma unroll
        for (int m = 0; m < MOMENTS; ++m) moments[m] = pack_at(model.moments + m * model.moment_stride + flat);
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            T own[MOMENTS];
#pragma unroll
            for (int m = 0; m < MOMENTS; ++m) own[m] = moments[m].at[i];
            if (is_weight) squares += theta.at[i] * theta.at[i];
            theta.at[i] = updated<Optimizer>(step, theta.at[i], is_weight, gradient.at[i], own, 1);
#pragma unroll
            for (int m = 0; m < MOMENTS; ++m) moments[m].at[i] = own[m];
        }
#pragma unroll
        for (int m = 0; m < MOMENTS; ++m) pack_at(model.moments + m * model.moment_stride + flat) = moments[m];
        pack_at(model.shared + shared) = theta;
    });
    if (PENALISED) model.squares += model.plan[PLAN_LOSS_WEIGHT] * squares;
}
