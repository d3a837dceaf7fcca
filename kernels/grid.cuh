// The cell that holds a point on one level of a grid. gpunn/program/grid.py says where its entries lie.

template <class T, int D> struct Cell {
    unsigned start, mask, terms[D][2];
    T factors[D][2];

    // `level` is a line of Grid.level_table(). With `along` >= 0, weights become their slopes along that axis.
    __device__ Cell(const unsigned* level, const T* x, long long pitch, int along = -1)
        : start(level[1]), mask(level[2]) {
        const T cells = level[0];
#pragma unroll
        for (int axis = 0; axis < D; ++axis) {
            const T coordinate = x[axis * pitch], clamped = fmin(fmax(coordinate, T(0)), T(1));
            const T place = fmin(clamped * cells, cells), cell = fmin(floor(place), cells - 1);
            const T slope = clamped == coordinate ? cells : T(0);
            terms[axis][0] = unsigned(cell) * level[3 + axis];
            terms[axis][1] = terms[axis][0] + level[3 + axis];
            factors[axis][1] = axis == along ? slope : place - cell;
            factors[axis][0] = axis == along ? -slope : 1 - (place - cell);
        }
    }

    __device__ unsigned entry(int corner) const {
        unsigned sum = 0, hash = 0;
#pragma unroll
        for (int axis = 0; axis < D; ++axis) {
            sum += terms[axis][corner >> axis & 1];
            hash ^= terms[axis][corner >> axis & 1];
        }
        return start + (mask ? hash & mask : sum);
    }

    __device__ T weight(int corner) const {
        T product = 1;
#pragma unroll
        for (int axis = 0; axis < D; ++axis) product *= factors[axis][corner >> axis & 1];
        return product;
    }
};
