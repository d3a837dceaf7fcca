// The spread form's first half: each block takes a few rows through the forward pass, the loss and every delta,
// with the weights read through L2. `Net` is the recorded step: see gpunn/engines/cuda/fused/spread.py.
#include "printed"

struct RowFeed : Feed<Net::Inputs, Net::Targets> {
    template <class X, class Y, class Weights> __device__ __forceinline__ void gather(X x, Y y, Weights weights) {
        deliver(x, y, weights);
    }
};

// `saved` is (M, rows, SAVED_WIDTH). `now` tells the kernels that follow each model's step. Grid: (tiles, M).
__global__ void __launch_bounds__(THREADS, BLOCKS_AT_ONCE)
spread_rows(const Stack stack, T* saved, int rows, const long long* cursor, Step* now) {
    extern __shared__ __align__(16) T on_chip[];
    const long long model = blockIdx.y;
    const int step = *cursor, first_row = blockIdx.x * TILE;
    RowFeed feed{{{stack.inputs, model}, {stack.targets, model}}};
    feed.look_up(stack, model, step % int(stack.window), first_row);
    T* const parameters = stack.parameters + model * stack.size;
    saved += (model * rows + first_row) * SAVED_WIDTH;
    Tile tile{stack, model, on_chip, parameters, nullptr, saved, Step::from(stack.planned(step, model)), first_row};
    if (blockIdx.x == 0 && thread() == 0) now[model] = Step::from(stack.planned(step, model));
    if (!tile.step.has_batch()) return;
    feed.request();
    Net::take_tile(tile, feed);
    const T loss = block_sum(tile.loss);
    if (thread() == 0) stack.total(model, TOTAL_LOSS, blockIdx.x) += loss;
}
