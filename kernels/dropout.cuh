// Dropout masks from a hash of step key, layer, unit and row. Twin of gpunn/program/layers/dropout.py.
__device__ inline unsigned mix(unsigned x) {
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

// 0 for a dropped unit, and `gain` = 1 / (1 - rate) for a kept one. `threshold` is rate * 2^32.
template <class T>
__device__ T dropout_mask(unsigned key, unsigned layer, unsigned unit, unsigned row, unsigned threshold, T gain) {
    const unsigned unit_key = mix(key + layer * 0x7FEB352Du + unit * 0x846CA68Bu);
    return mix(unit_key + row * 0x9E3779B1u) >= threshold ? gain : T(0);
}
