// Reading single values of the data, in whatever type it is stored.

// The value at `column` of a CSR row whose sorted entries are [start, end).
template <class Values, class Indices>
__device__ double sparse_value(const Values& values, const Indices& indices, long long start, long long end,
                               long long column) {
    while (start < end) {
        const long long middle = (start + end) / 2, found = indices[middle];
        if (found == column) return values[middle];
        if (found < column) start = middle + 1;
        else end = middle;
    }
    return 0;
}

// (value - shift) * factor, from a table of shape (M, 2, columns).
// In double, so that a column with a large mean keeps its digits.
template <class Scaling>
__device__ double scaled(double value, const Scaling& scaling, long long model, long long columns, long long column) {
    const long long at = 2 * model * columns + column;
    return (value - scaling[at]) * scaling[at + columns];
}
