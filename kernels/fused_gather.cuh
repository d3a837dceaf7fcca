// Rows of data on their way to a tile. Looking up, requesting and delivering are apart, so that the one-block
// form can compute on one tile while the next travels to registers, with the row numbers of the one after.

// float16 data, without the compile time of cuda_fp16.h.
struct Half {
    unsigned short bits;
    __device__ operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

// Reads one row of the inputs or of the targets: COLUMNS of its WIDTH, shared among the lanes of the row's team.
// With LABELS the row is one class number, which is delivered one-hot.
// Each lane holds at MOST so many in registers; the rest of a longer row travels only as far as the L2 cache.
template <class Stored, int WIDTH, int COLUMNS, int MOST, bool SCALED, bool LABELS> struct Reader {
    static constexpr int EACH = (COLUMNS + ROW_LANES - 1) / ROW_LANES;
    static constexpr int HELD = LABELS ? 1 : EACH < MOST ? EACH : MOST, UNROLLED = LABELS ? 0 : HELD;
    static constexpr int SECTOR = 32 / sizeof(Stored);

    const Data& data;
    const long long model;
    const int first_column = 0;
    const Stored* row = nullptr;
    Stored held[HELD] = {};

    __device__ __forceinline__ void request(int number) {
        const int lane = LABELS ? 0 : RowTeam().lane;
        const long long step = data.column_stride;
        row = static_cast<const Stored*>(data.values) + number * data.row_stride + first_column * step;
#pragma unroll
        for (int i = 0; i < HELD; ++i)
            if (lane + i * ROW_LANES < COLUMNS) held[i] = row[(lane + i * ROW_LANES) * step];
        if (LABELS || HELD == EACH) return;
#pragma unroll 1
        for (int column = HELD * ROW_LANES + lane * SECTOR; column < COLUMNS; column += ROW_LANES * SECTOR)
            asm volatile("prefetch.L2 [%0];" ::"l"(row + column * step));
    }

    template <class Out> __device__ __forceinline__ void deliver(Out out, bool counts) const {
        const RowTeam team;
        auto put = [&](int column, auto stored) {
            const T value = SCALED ? T(scaled(stored, data.scaling, model, WIDTH, first_column + column)) : T(stored);
            out.store(team.row, column, Pack<T, 1>{counts ? value : T(0)});
        };
#pragma unroll
        for (int i = 0; i < UNROLLED; ++i)
            if (team.lane + i * ROW_LANES < COLUMNS) put(team.lane + i * ROW_LANES, held[i]);
#pragma unroll 4
        for (int column = team.lane + UNROLLED * ROW_LANES; column < COLUMNS; column += ROW_LANES) {
            if constexpr (LABELS) put(column, held[0] == column);
            else put(column, counts ? row[column * data.column_stride] : Stored());
        }
    }
};

// In the place of a reader whose data another kernel reads.
struct NoReader {
    __device__ NoReader(const Data&, long long) {}
    __device__ void request(int) {}
    template <class Out> __device__ void deliver(Out, bool) const {}
};

// A tile's inputs, targets and row weights. Call look_up, request and deliver in turn.
template <class Inputs, class Targets> struct Feed {
    Inputs inputs;
    Targets targets;
    int number = -1;  // in the data, of this thread's row of the tile that was looked up last
    T looked_up_weight = 0, weight = 0;

    // `slot` is the step's place in the window.
    __device__ __forceinline__ void look_up(const Stack& stack, long long model, int slot, int first_row) {
        const RowTeam team;
        const int place = first_row + team.row;
        number = -1;
        if (!team.has_row() || place >= int(stack.batch)) return;
        const long long at = (slot * stack.models + model) * stack.batch + place;
        number = stack.order[at];
        looked_up_weight = stack.row_weights ? stack.row_weights[at] : T(1);
    }

    __device__ __forceinline__ void request() {
        weight = number < 0 ? T(0) : looked_up_weight;
        if (weight != 0) inputs.request(number), targets.request(number);
    }

    template <class X, class Y, class Weights> __device__ __forceinline__ void deliver(X x, Y y, Weights weights) {
        const RowTeam team;
        if (!team.has_row()) return;
        inputs.deliver(x, weight != 0);
        targets.deliver(y, weight != 0);
        if (team.lane == 0) weights.store(team.row, 0, Pack<T, 1>{weight});
    }
};
