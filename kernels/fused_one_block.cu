// The one-block form: many training steps in one launch, with a model's weights in its block's shared memory.
// `Net` is the recorded step: see gpunn/engines/cuda/fused/one_block.py.
#include "printed"

// Kahan's sum, which keeps an epoch's digits with no arithmetic in float64.
struct LongSum {
    T sum, excess;

    __device__ void add(T x) {
        const T term = x - excess, next = sum + term;
        excess = (next - sum) - term, sum = next;
    }
    __device__ double value() const { return double(sum) - excess; }
};

// Each thread keeps its own from launch to launch, so that the totals do not depend on where an epoch is cut.
struct Running {
    LongSum loss, squares;
};

// The feed, always a tile ahead of the training.
template <class Net> struct FeedAhead : Feed<typename Net::Inputs, typename Net::Targets> {
    const Stack& stack;
    int slot, steps_left, first_row = 0;  // of the tile to look up next

    __device__ __forceinline__ void advance() {
        this->request();
        this->number = -1;
        if (steps_left > 0) this->look_up(stack, blockIdx.x, slot, first_row);
        if ((first_row += TILE) >= int(stack.batch)) first_row = 0, slot += 1, steps_left -= 1;
    }
    template <class X, class Y, class Weights> __device__ __forceinline__ void gather(X x, Y y, Weights weights) {
        this->deliver(x, y, weights);
        advance();
    }
};

// visit(place in the flat buffer) for each of this thread's packs.
template <int SIZE, class Visit> __device__ __forceinline__ void each_pack(Visit visit) {
#pragma unroll 1
    for (int at = thread() * PACK; at < SIZE; at += THREADS * PACK) visit(at);
}

// Converts the launch's plan, a step to a thread. Returns how many steps it takes to reach the model's last batch.
__device__ inline int prepare_steps(const Stack& stack, Step* steps, int first_step, int count) {
    int needed = 0;
#pragma unroll 1
    for (int step = thread(); step < count; step += THREADS) {
        const Step converted = steps[step] = Step::from(stack.planned(first_step + step, blockIdx.x));
        if (converted.has_batch()) needed = step + 1;
    }
    return block_reduce(needed, [](int a, int b) { return a > b ? a : b; });
}

template <class Net> __device__ __forceinline__ void update(const Tile& tile, Running& running) {
    Optimizer<Rule> optimizer(tile.stack, tile.model, tile.step);
    if (Rule::CLIPPED) {
        double own = 0;
        each_pack<Net::SIZE>([&](int at) {
            const Segment segment = Net::segment(at);
            if (segment.rate != 0)
                own += optimizer.squared_norm(pack_at(tile.parameters + at), pack_at(tile.gradient + at), segment);
        });
        optimizer.clip(block_sum(own));
    }
    each_pack<Net::SIZE>([&](int at) {
        const Segment segment = Net::segment(at);
        if (segment.rate == 0) return;
        Moments<Rule> moments;
        moments.load(tile.stack, tile.model * Net::SIZE + at);
        FullPack theta = pack_at(tile.parameters + at);
        optimizer.move(theta, moments, pack_at(tile.gradient + at), segment);
        moments.store(tile.stack, tile.model * Net::SIZE + at);
        pack_at(tile.parameters + at) = theta;
    });
    if (Rule::PENALISED) running.squares.add(tile.step.plan[PLAN_LOSS_WEIGHT] * optimizer.squares);
}

template <class Net>
__device__ __forceinline__ void take_steps(const Stack& stack, const Step* steps, int first_step, int count,
                                           Running& running) {
    extern __shared__ __align__(16) T on_chip[];  // the parameters, perhaps the gradient, then the values
    const long long model = blockIdx.x;
    T* const parameters = stack.parameters + model * Net::SIZE;
    T* const gradient = Net::GRADIENT_ON_CHIP ? on_chip + Net::SIZE : stack.gradient + model * Net::SIZE;
    Tile tile{stack, model, on_chip + (1 + Net::GRADIENT_ON_CHIP) * Net::SIZE, on_chip, gradient, nullptr};
    FeedAhead<Net> feed{{{stack.inputs, model}, {stack.targets, model}}, stack, first_step % int(stack.window), count};
    feed.advance();
    feed.advance();
    each_pack<Net::SIZE>([&](int at) { pack_at(on_chip + at) = pack_at(parameters + at), pack_at(gradient + at) = {}; });
    Step next = steps[0];
#pragma unroll 1
    for (int step = 1; step <= count; ++step) {
        tile.step = next;
        if (step < count) next = steps[step];
#pragma unroll 1
        for (tile.first_row = 0; tile.first_row < int(stack.batch); tile.first_row += TILE) {
            tile.loss = 0;
            Net::take_tile(tile, feed);
            running.loss.add(tile.loss);
            __syncthreads();
        }
        if (tile.step.has_batch()) update<Net>(tile, running);
    }
    each_pack<Net::SIZE>([&](int at) { pack_at(parameters + at) = pack_at(on_chip + at); });
}

// `steps` is (M, count) and `kept` is (M, THREADS). Grid: (M).
__global__ void __launch_bounds__(THREADS, 1)
one_block(const Stack stack, Step* steps, Running* kept, int first_step, int count) {
    const long long model = blockIdx.x;
    steps += model * count, kept += model * THREADS + thread();
    Running running = first_step ? *kept : Running{};
    if (const int needed = prepare_steps(stack, steps, first_step, count))
        take_steps<Net>(stack, steps, first_step, needed, running);
    *kept = running;
    const double loss = block_sum(running.loss.value()), squares = block_sum(running.squares.value());
    if (thread() == 0) stack.total(model, TOTAL_LOSS, 0) = loss, stack.total(model, TOTAL_SQUARES, 0) = squares;
}
