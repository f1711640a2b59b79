// Rows of a Weight, as floats.
#include "params.h"
#include "unpack.h"

template <int Codes>
inline void unpack_block(thread float *to, const device uchar *tile, constant WeightLayout &given,
                         int index, int row, threadgroup const CodeTable &table) {
    const WeightLayout layout = known_layout<Codes, 0>(given);
    Block<Codes, 1> block;
    block.fetch(tile, layout, index, row);
    const Scales scales = block.scales(layout);
    UNROLL for (int quarter = 0; quarter < 4; ++quarter) {
        float4 codes[8];
        block.unpack(quarter, table, codes);
        UNROLL for (int i = 0; i < 8; ++i) {
            to[8 * quarter + i] = fma(codes[i].x * code_factor(Codes, i),
                                      scales.scale[quarter / 2].x, scales.minimum[quarter / 2].x);
        }
    }
}

// The grid is [tokens, blocks]: a thread takes a block.
KERNEL void embedding_rows(constant RowsParams &p, const device int *tokens,
                           const device uchar *weight, device float *y,
                           threadgroup CodeTable &table, Place at) {
    const long index = at.group.x * p.tokens.stride[0];
    const int wide = p.tokens.dtype == INT64;
    const int token = tokens[index << wide];
    const bool small = !wide || tokens[2 * index + 1] == 0;
    const int block = int(at.group.y * at.threads + at.index);
    fill_table<ALL_CODES>(table, at);
    if (block * BLOCK >= p.width)
        return;

    float values[BLOCK] = {};
    if (small && token >= 0 && token < p.table.rows) {
        const device uchar *tile = tile_of(weight, p.table, 0, token / TILE_ROWS);
        WITH_CODES(ALL_CODES, p.table.layout.codes, unpack_block,
                   (values, tile, p.table.layout, block, token % TILE_ROWS, table));
    }
    device float *to = y + at.group.x * p.y.stride[0] + block * BLOCK * p.y.stride[1];
    if (p.y.aligned && p.width % BLOCK == 0) {
        UNROLL for (int i = 0; i < BLOCK; i += 4) {
            store4(to + i, float4(values[i], values[i + 1], values[i + 2], values[i + 3]));
        }
        return;
    }
    UNROLL for (int i = 0; i < BLOCK; ++i) {
        if (block * BLOCK + i < p.width)
            to[i * p.y.stride[1]] = values[i];
    }
}
