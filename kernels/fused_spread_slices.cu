// A first layer with too many weights for each block of rows to read them all. A block takes a few rows and
// a slice of the inputs, so that no input is gathered twice, and saves its part of u for `add_slices`.
// `Slices` is printed by gpunn/engines/cuda/fused/spread.py.
#include "printed"

// The last slice steps back to end with the inputs. Columns that belong to the one before it count as 0.
struct Slice {
    Slices::OnChip x;
    Matrix<TILE, Slices::SLICE, Slices::WIDTH> copy;
    int first_own;

    __device__ void store(int row, int column, Pack<T, 1> value) const {
        x.store(row, column, first_of(value, column >= first_own));
        if (column >= first_own) copy.store(row, column, value);
    }
};

// It takes the arguments of `spread_rows`. Grid: (tiles, M, slices).
__global__ void __launch_bounds__(THREADS, 2)
spread_slices(const Stack stack, T* saved, int rows, const long long* cursor, Step*) {
    extern __shared__ __align__(16) T on_chip[];
    const long long model = blockIdx.y;
    const int step = *cursor, first_row = blockIdx.x * TILE;
    const int own = blockIdx.z * Slices::SLICE, first = min(own, Slices::INPUTS - Slices::SLICE);
    Feed<Slices::Inputs, NoReader> feed{{stack.inputs, model, first}, {stack.targets, model}};
    feed.look_up(stack, model, step % int(stack.window), first_row);
    if (stack.planned(step, model)[PLAN_INVERSE_BATCH_WEIGHT] == 0) return;
    feed.request();
    saved += (model * rows + first_row) * Slices::WIDTH;
    const Slice slice{{on_chip}, {saved + Slices::INPUTS_COLUMN + first}, own - first};
    feed.inputs.deliver(slice, feed.weight != 0);
    __syncthreads();

    T* const weights = stack.parameters + model * stack.size + Slices::WEIGHTS + (long long)first * Slices::STRIDE;
    const Matrix<TILE, Slices::UNITS, Slices::WIDTH> part{saved + Slices::PARTS_COLUMN + blockIdx.z * Slices::STRIDE};
    Slices::Tiling::run(Matrix<Slices::SLICE, Slices::UNITS, Slices::STRIDE>{weights}, Filled<0>(), slice.x,
                       [&](int row, int unit, FullPack sums) { part.store(row, unit, sums); });
}
