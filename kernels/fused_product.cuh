// A product of matrices in shared memory, by a whole block.
//
// A warp's lanes stand 4 x 8 over the result, and each sums M x N of its values in registers.
// Shared memory serves 128 bytes at a time: 32 lanes of 4 bytes, 16 of 8 or 8 of 16. Lanes served together
// touch either neighbouring packs of one line or the same place in neighbouring lines, so no two meet in a bank.

// The COUNT lines of an operand that one of LANES lanes multiplies, a few terms of the sum at a time.
// A line is a row of the left operand, or with RIGHT a column of the right one.
template <class Operand, bool RIGHT, int LANES, int COUNT> struct Fragment {
    static constexpr int LINES = RIGHT ? Operand::COLUMNS : Operand::ROWS, SPAN = LANES * COUNT;
    static constexpr int SPANS = (LINES + SPAN - 1) / SPAN;
    static constexpr bool PACKS_TERMS = (RIGHT ? Operand::ROW_STEP : Operand::COLUMN_STEP) == 1;
    static constexpr int RUN = PACKS_TERMS ? 1 : COUNT < PACK ? COUNT : PACK;  // neighbouring lines of one lane
    static_assert(COUNT % RUN == 0);

    int first;
    T values[COUNT][PACK];

    __device__ Fragment(int span, int lane) : first(span * SPAN + lane * RUN) {}
    __device__ int line(int i) const { return first + i / RUN * LANES * RUN + i % RUN; }

    template <int N> static __device__ Pack<N> read(Operand operand, int line, int term) {
        return RIGHT ? operand.template load<N>(term, line) : operand.template load<N>(line, term);
    }

    template <int TERMS> __device__ void load(Operand operand, int term) {
#pragma unroll
        for (int i = 0; i < COUNT; i += RUN) {
            // A lane past the edge repeats the last line, and its sums are not stored.
            const int at = LINES % SPAN ? min(line(i), (LINES - 1) / RUN * RUN) : line(i);
            if constexpr (PACKS_TERMS) {
                const Pack<PACK> pack = read<PACK>(operand, at, term);
#pragma unroll
                for (int k = 0; k < TERMS; ++k) values[i][k] = pack.at[k];
            } else {
#pragma unroll
                for (int k = 0; k < TERMS; ++k) {
                    const Pack<RUN> pack = read<RUN>(operand, at, term + k);
#pragma unroll
                    for (int j = 0; j < RUN; ++j) values[i + j][k] = pack.at[j];
                }
            }
        }
    }
};

template <int TERMS, int M, int N, class Left, class Right, class A, class B>
__device__ __forceinline__ void add_terms(T (&sums)[M][N], Left& left, Right& right, A a, B b, int term) {
    left.template load<TERMS>(a, term);
    right.template load<TERMS>(b, term);
#pragma unroll
    for (int k = 0; k < TERMS; ++k)
#pragma unroll
        for (int i = 0; i < M; ++i)
#pragma unroll
            for (int j = 0; j < N; ++j) sums[i][j] = fma(left.values[i][k], right.values[j][k], sums[i][j]);
}

// c = a b, or with `adds` c += a b. Products with no barrier between them start on different warps.
template <int M, int N, int FIRST_WARP, class A, class B, class C>
__device__ __forceinline__ void product(A a, B b, C c, bool adds) {
    using Left = Fragment<A, false, 4, M>;
    using Right = Fragment<B, true, 8, N>;
    constexpr int TERMS = A::COLUMNS, REST = TERMS % PACK;
    static_assert(TERMS == B::ROWS && A::ROWS == C::ROWS && B::COLUMNS == C::COLUMNS);
    static_assert(Right::RUN == 1 || (C::COLUMN_STEP == 1 && C::COLUMNS % Right::RUN == 0));
    const int index = thread();
#pragma unroll 1
    for (int part = (index / 32 + WARPS - FIRST_WARP) % WARPS; part < Left::SPANS * Right::SPANS; part += WARPS) {
        Left left(part / Right::SPANS, index % 32 / 8);
        Right right(part % Right::SPANS, index % 8);
        T sums[M][N] = {};
#pragma unroll 2
        for (int term = 0; term < TERMS - REST; term += PACK) add_terms<PACK>(sums, left, right, a, b, term);
        if constexpr (REST > 0) add_terms<REST>(sums, left, right, a, b, TERMS - REST);
#pragma unroll
        for (int i = 0; i < M; ++i)
#pragma unroll
            for (int j = 0; j < N; j += Right::RUN) {
                Pack<Right::RUN> pack;
#pragma unroll
                for (int r = 0; r < Right::RUN; ++r) pack.at[r] = sums[i][j + r];
                c.store(left.line(i), right.line(j), pack, adds);
            }
    }
}
