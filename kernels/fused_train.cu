// Many training steps in one launch, a block a model. `Net` is the recorded step: see gpunn/engines/cuda/fused/source.py.

// How many of the steps it takes to reach the model's last batch. 0 for one that has stopped.
__device__ inline int steps_needed(const Model& model, const double* plan, long long stride, int steps) {
    int needed = 0;
#pragma unroll 1
    for (int step = thread(); step < steps; step += THREADS)
        if (plan[step * stride + PLAN_INVERSE_BATCH_WEIGHT] != 0) needed = step + 1;
    return model.reduce(needed, [](double a, double b) { return a > b ? a : b; });
}

template <int N> __device__ __forceinline__ void copy(const double* from, double (&to)[N]) {
#pragma unroll
    for (int i = 0; i < N; ++i) to[i] = from[i];
}

template <class Net, class Feed>
__device__ __forceinline__ void take_steps(Model& model, Feed& feed, T* parameters, const double* plan,
                                           long long plan_stride, int steps) {
    double next_plan[PLAN_COLUMNS];
    copy(plan, next_plan);
    feed.look_up();
    feed.request();
#pragma unroll 1
    for (int i = thread() * PACK; i < Net::SHARED; i += THREADS * PACK) pack_at(model.shared + i) = {};
    __syncthreads();
    Net::Theta::each_pack([&](int flat, int shared, bool) {
        pack_at(model.shared + shared) = pack_at(parameters + flat);
    });
    Net::prepare(model);
#pragma unroll 1
    for (int step = 1; step <= steps; ++step) {
        copy(next_plan, model.plan);
        if (step < steps) copy(plan + step * plan_stride, next_plan);
#pragma unroll 1
        for (model.first_row = 0; model.first_row < feed.batch; model.first_row += TILE) {
            Net::take_tile(model, feed);
            __syncthreads();
        }
        if (model.plan[PLAN_INVERSE_BATCH_WEIGHT] != 0) Net::end_step(model);
    }
    Net::Theta::each_pack([&](int flat, int shared, bool) {
        pack_at(parameters + flat) = pack_at(model.shared + shared);
    });
}

// `order` and `weights` hold `window` steps. `running` is (M, 2, THREADS): each thread keeps its own sums
// from launch to launch, so that the totals do not depend on where an epoch is cut. Grid: (M).
template <class Net>
__global__ void __launch_bounds__(THREADS, 1)
train(const typename Net::X* x, long long x_row_stride, long long x_column_stride, const double* input_scaling,
      const typename Net::Y* y, long long y_row_stride, long long y_column_stride, const double* target_scaling,
      const int* order, const T* weights, int window, int batch, const double* plan, const double* settings,
      const unsigned* thresholds, const T* gains, double loss_parameter, T* parameters, T* moments, T* gradients,
      double* running, double* totals, int first_step, int steps) {
    extern __shared__ __align__(16) double on_chip[];  // WARPS values for `Model::reduce`, then the buffers
    const long long m = blockIdx.x, M = gridDim.x, P = Net::Theta::SIZE;
    Model model;
    model.shared = reinterpret_cast<T*>(on_chip + WARPS);
    model.gradient = Net::GRADIENT_ON_CHIP ? model.shared + Net::WEIGHTS : gradients + m * Net::WEIGHTS;
    model.moments = moments + m * P, model.moment_stride = M * P;
    model.thresholds = thresholds + m * Net::HIDDEN_LAYERS, model.gains = gains + m * Net::HIDDEN_LAYERS;
    model.loss_parameter = loss_parameter;
    copy(settings + m * SETTING_COLUMNS, model.settings);
    running += m * 2 * THREADS + thread();
    model.loss = first_step ? running[0] : 0, model.squares = first_step ? running[THREADS] : 0;

    plan += (first_step * M + m) * PLAN_COLUMNS;
    if ((steps = steps_needed(model, plan, M * PLAN_COLUMNS, steps))) {
        const long long first = (first_step % window * M + m) * batch;
        Feed<typename Net::Inputs, typename Net::Targets> feed{
            {x, x_row_stride, x_column_stride, input_scaling}, {y, y_row_stride, y_column_stride, target_scaling},
            order + first, weights ? weights + first : nullptr, batch, steps};
        take_steps<Net>(model, feed, parameters + m * P, plan, M * PLAN_COLUMNS, steps);
    }

    running[0] = model.loss, running[THREADS] = model.squares;
    const double loss = model.sum(model.loss), squares = model.sum(model.squares);
    totals += m * TOTAL_COLUMNS;
    if (thread() == 0) totals[TOTAL_LOSS] = loss, totals[TOTAL_SQUARES] = squares;
}
