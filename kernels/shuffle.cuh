// Where a keyed permutation of 0 ... count - 1 sends x. Twin of gpunn/engines/shuffling.py; needs dropout.cuh.
__device__ inline unsigned permuted(unsigned x, unsigned key, unsigned count) {
    int bits = 2;
    while ((count - 1) >> bits) ++bits;
    do {
        for (unsigned round = 0; round < 4; ++round) {
            const unsigned round_key = mix(key + 0x9E3779B9u * round);
            x = (x + round_key) * (0x85EBCA6Bu + (round_key >> 16 << 1)) & (1u << bits) - 1;
            x ^= x >> (bits + 1) / 2;
        }
    } while (x >= count);
    return x;
}
