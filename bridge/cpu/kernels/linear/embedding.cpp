// Rows of a Weight, as float32.
#include "tile.h"

mrt_status run(Cpu cpu, const RowsParams &p, const void *tokens, const uint8_t *table, float *y) {
    const WeightPart &part = p.table;
    parallel(cpu.threads_for(1.0 * p.rows * p.width), p.rows, [&](int64_t i, int) {
        const int64_t at = i * p.tokens.stride[0], step = p.y.stride[1];
        const int64_t token = p.tokens.dtype == INT64 ? static_cast<const int64_t *>(tokens)[at]
                                                      : static_cast<const int32_t *>(tokens)[at];
        const bool known = token >= 0 && token < part.rows;
        const int row = known ? token % TILE_ROWS : 0;
        float *const to = y + i * p.y.stride[0];
        float weights[BLOCK * TILE_ROWS];
        for (int first = 0; first < p.width; first += BLOCK) {
            if (known)
                dequantize_block(part.layout, tile_of(table, part, token / TILE_ROWS),
                                 first / BLOCK, row - row % LANES, weights);
            for (int k = 0; k < BLOCK && first + k < p.width; ++k)
                to[(first + k) * step] = known ? weights[k * TILE_ROWS + row % LANES] : 0;
        }
    });
    return MRT_OK;
}
