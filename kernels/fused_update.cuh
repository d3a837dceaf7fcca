// The update of a pack of parameters. `Rule` is the program's Update: see gpunn/engines/cuda/fused/printer.py.

// How the update treats a run of the flat buffer.
struct Segment {
    bool decays;
    T rate;  // 0 where it is frozen
};

// A pack's moments, which are loaded early, to arrive while other work is done.
template <class Rule> struct Moments {
    FullPack packs[Rule::MOMENTS];

    // `at` is the place in the (M, P) parameters.
    __device__ __forceinline__ void load(const Stack& stack, long long at) {
#pragma unroll
        for (int m = 0; m < Rule::MOMENTS; ++m) packs[m] = pack_at(stack.moments + m * stack.models * stack.size + at);
    }
    __device__ __forceinline__ void store(const Stack& stack, long long at) const {
#pragma unroll
        for (int m = 0; m < Rule::MOMENTS; ++m) pack_at(stack.moments + m * stack.models * stack.size + at) = packs[m];
    }
};

// One model's optimizer at one step.
template <class Rule> struct Optimizer {
    const Step& step;
    T settings[SETTING_COLUMNS];
    T scale = step.plan[PLAN_INVERSE_BATCH_WEIGHT];
    T squares = 0;  // of the weights that this thread has moved, as they were before

    __device__ __forceinline__ Optimizer(const Stack& stack, long long model, const Step& step) : step(step) {
#pragma unroll
        for (int column = 0; column < SETTING_COLUMNS; ++column)
            settings[column] = stack.settings[model * SETTING_COLUMNS + column];
    }

    __device__ T penalised(T gradient, T weight) const {
        return Rule::PENALISED ? gradient + settings[SETTING_PENALTY] * weight : gradient;
    }

    // In double, since a gradient that needs clipping may have a square that float cannot hold.
    __device__ __forceinline__ double squared_norm(FullPack theta, FullPack gradient, Segment segment) const {
        double sum = 0;
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            const double g = penalised(gradient[i], segment.decays ? theta[i] : T(0));
            sum += g * g;
        }
        return sum;
    }

    // Given the sum of `squared_norm` over the whole model.
    __device__ __forceinline__ void clip(double squared) {
        const double norm = scale * sqrt(squared), most = settings[SETTING_MAX_NORM];
        if (norm > most) scale *= T(most / norm);
    }

    __device__ __forceinline__ void move(FullPack& theta, Moments<Rule>& moments, FullPack gradient,
                                         Segment segment) {
#pragma unroll
        for (int i = 0; i < PACK; ++i) {
            const T weight = segment.decays ? theta[i] : T(0);
            squares += weight * weight;
            const T g = penalised(gradient[i], weight) * scale;
            Rule::apply(theta[i], weight, g, segment.rate, moments.packs, i, step.plan, settings);
        }
    }
};
