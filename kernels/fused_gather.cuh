// Tiles of data on their way to shared memory. While one is computed on, the next travels to registers,
// and so do the row numbers of the one after, on which its own loads will depend.

// float16 data, without the compile time of cuda_fp16.h.
struct Half {
    unsigned short bits;
    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

// The inputs, or the targets as numbers or LABELS. ROW_LANES threads share a row's COLUMNS.
// Each holds at MOST so many in registers; the rest of a longer row travels only as far as the L2 cache.
template <class Stored, int COLUMNS, int MOST, bool SCALED, bool LABELS> struct Table {
    static constexpr int EACH = (COLUMNS + ROW_LANES - 1) / ROW_LANES;
    static constexpr int HELD = LABELS ? 1 : EACH < MOST ? EACH : MOST, UNROLLED = LABELS ? 0 : HELD;
    static constexpr int SECTOR = 32 / sizeof(Stored);

    const Stored* data;
    long long row_stride, column_stride;
    const double* scaling;
    const Stored* row = nullptr;
    Stored held[HELD] = {};

    __device__ __forceinline__ void request(int number) {
        const int lane = LABELS ? 0 : thread() % ROW_LANES;
        row = data + number * row_stride;
#pragma unroll
        for (int i = 0; i < HELD; ++i)
            if (lane + i * ROW_LANES < COLUMNS) held[i] = row[(lane + i * ROW_LANES) * column_stride];
        if (LABELS || HELD == EACH) return;
#pragma unroll 1
        for (int column = HELD * ROW_LANES + lane * SECTOR; column < COLUMNS; column += ROW_LANES * SECTOR)
            asm volatile("prefetch.L2 [%0];" ::"l"(row + column * column_stride));
    }

    template <class Out> __device__ __forceinline__ void deliver(Out out, bool counts) const {
        const int lane = thread() % ROW_LANES, place = thread() / ROW_LANES;
        auto put = [&](int column, auto stored) {
            const T value = SCALED ? T(scaled(stored, scaling, blockIdx.x, COLUMNS, column)) : T(stored);
            *out.address(column, place) = counts ? value : T(0);
        };
#pragma unroll
        for (int i = 0; i < UNROLLED; ++i)
            if (lane + i * ROW_LANES < COLUMNS) put(lane + i * ROW_LANES, held[i]);
#pragma unroll 4
        for (int column = lane + UNROLLED * ROW_LANES; column < COLUMNS; column += ROW_LANES) {
            if constexpr (LABELS) put(column, held[0] == column);
            else put(column, counts ? row[column * column_stride] : Stored());
        }
    }
};

template <class Inputs, class Targets> struct Feed {
    Inputs inputs;
    Targets targets;
    const int* order;  // this model's batch at the step being looked up
    const T* weights;  // likewise; null where every row counts 1
    int batch, steps_left;
    int first_row = 0, number = -1;  // of the tile being looked up
    T looked_up_weight = 0, requested_weight = 0;

    __device__ __forceinline__ void look_up() {
        const int place = first_row + thread() / ROW_LANES;
        number = -1;
        if (steps_left > 0 && place < batch) {
            number = order[place];
            looked_up_weight = weights ? weights[place] : T(1);
        }
        if ((first_row += TILE) >= batch) {
            const long long step = (long long)gridDim.x * batch;
            first_row = 0, steps_left -= 1, order += step;
            if (weights) weights += step;
        }
    }

    __device__ __forceinline__ void request() {
        requested_weight = number < 0 ? T(0) : looked_up_weight;
        if (requested_weight != 0) inputs.request(number), targets.request(number);
        look_up();
    }
};

template <class Feed, class X, class Y> __device__ __forceinline__ void gather(Model& model, Feed& feed, X x, Y y) {
    model.weight = feed.requested_weight;
    feed.inputs.deliver(x, model.weight != 0);
    feed.targets.deliver(y, model.weight != 0);
    feed.request();
}
