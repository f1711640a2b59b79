// Packs a checkpoint's matrix into tiles (shaders/linear/layout.h), for any device.
#include "formats.h"

// Writes a block of LANES rows from `row` on, and its group's head.
void write_block(const WeightLayout &layout, const Fields &f, uint8_t *tile, int block, int row) {
    const auto write_factors = [&](int plane, int subs, U32 bits, const U32 *sub_values) {
        if (place_in_group(layout, block) == 0 && layout.scale_dtype == FLOAT32)
            store_bits(tile + plane + 4 * row, bits);
        else if (place_in_group(layout, block) == 0)
            store_narrowed(tile + plane + 2 * row, bits & 0xffff);
        for (int half = 0; half < layout.subs; ++half)
            store_bytes(tile + subs + half * TILE_ROWS + row, I32(sub_values[half]));
    };
    write_factors(scale_offset(layout, block), sub_scale_offset(layout, block), f.scale,
                  f.sub_scales);
    if (layout.affine)
        write_factors(minimum_offset(layout, block), sub_minimum_offset(layout, block), f.minimum,
                      f.sub_minimums);

    U32 lines[QUADS] = {};
    MRT_UNROLL
    for (int q = 0; q < QUADS; ++q) {
        if (layout.codes == CODES_8)
            lines[q] = f.quads[q];
        else if (layout.codes <= CODES_3)
            lines[q / 4] |= (f.quads[q] & 0x03030303) << (q % 2 * 4 + (q & 2));
        else
            lines[q / 2] |= (f.quads[q] & 0x0f0f0f0f) << q % 2 * 4;
        if (layout.codes == CODES_3)
            lines[2] |= (f.quads[q] >> 2 & 0x01010101) << (q % 2 * 4 + q / 2);
        if (layout.codes == CODES_5)
            lines[4] |= (f.quads[q] >> 4 & 0x01010101) << q;
        if (layout.codes == CODES_6)
            lines[4 + q / 4] |= (f.quads[q] >> 4 & 0x03030303) << q % 4 * 2;
    }
    for (int j = 0; j < code_bits(layout.codes); ++j)
        store_bits(tile + codes_offset(layout, block) + j * LINE_BYTES + 4 * row, lines[j]);
}

void read_block(const PackParams &p, const Span &span, int block, Fields &f) {
    const WeightLayout &layout = p.part.layout;
    switch (p.format) {
    case FORMAT_FLOATS:
        return quantize_block(span, p.float_dtype, layout.codes == CODES_8, block, f);
    case FORMAT_SMALL_BLOCKS:
        return read_small(span, layout, block, f);
    case FORMAT_Q2_K:
        return read_q2_k(span, block, f);
    case FORMAT_Q3_K:
        return read_q3_k(span, block, f);
    case FORMAT_Q4_K_OR_Q5_K:
        return read_q4_k_or_q5_k(span, layout.codes == CODES_5, block, f);
    case FORMAT_Q6_K:
        return read_q6_k(span, block, f);
    case FORMAT_IQ3_S:
        return read_iq3_s(span, block, f);
    case FORMAT_IQ4_XS:
        return read_iq4_xs(span, block, f);
    case FORMAT_MXFP4:
        return read_mxfp4(span, block, f);
    default:
        return read_mlx_codes(span, p.span_bytes * 8 / SPAN, block, f);
    }
}

// Up to LANES rows of an array of bytes [experts, rows, bytes].
struct Rows {
    const uint8_t *first;
    int64_t stride;
    int count;

    Rows(const uint8_t *bytes, const Operand &array, int64_t expert, int64_t row, int64_t end)
        : first(bytes), stride(array.stride[1]), count(clamp(end - row, 0, LANES)) {
        if (bytes && count)
            first += expert * array.stride[0] + row * stride;
    }

    void read(Span &span, int64_t start, int size) const {
        span.read(count ? first + start : first, stride, count, size);
    }
};

mrt_status run(Cpu cpu, const PackParams &p, const uint8_t *data, const uint8_t *scales,
               const uint8_t *minimums, uint8_t *packed) {
    const WeightPart &part = p.part;
    const WeightLayout &layout = part.layout;
    const int threads = cpu.threads_for(0.2 * p.tiles * part.tile_bytes);
    const Workspace workspace(0, threads, 3 * sizeof(Span));
    if (!workspace)
        return MRT_ERROR_ALLOCATION;

    const auto pack_rows = [&](int64_t tile, int row, Span *spans) {
        const int64_t index = p.first_tile + tile, first = index % part.tiles * TILE_ROWS + row;
        const auto rows_of = [&](const uint8_t *bytes, const Operand &array) {
            return Rows(bytes, array, index / part.tiles, first, part.rows);
        };
        uint8_t *const to = packed + tile * part.tile_bytes;
        for (int64_t start = 0, block = 0; start < p.row_bytes; start += p.span_bytes) {
            const int size = min<int64_t>(p.span_bytes, p.row_bytes - start);
            const int blocks = ceil_div(size * SPAN_BLOCKS, p.span_bytes);
            rows_of(data, p.data).read(spans[0], start, size);
            if (is_dense(layout.codes)) {
                for (int j = 0; j < blocks * code_bits(layout.codes); ++j)
                    store_bits(to + start * TILE_ROWS + j * LINE_BYTES + 4 * row,
                               4 * j < size ? spans[0].words[j] : U32{});
                continue;
            }
            const bool mx = layout.codes == CODES_FP4;
            const int each = mx ? 1 : float_size(layout.scale_dtype), shift = layout.group_shift;
            const int from = (block >> shift) * each, count = (blocks >> shift) * each;
            if (scales)
                rows_of(scales, p.scales).read(spans[1], from, count);
            if (minimums)
                rows_of(minimums, p.minimums).read(spans[2], from, count);
            for (int b = 0; b < blocks; ++b, ++block) {
                Fields f;
                read_block(p, spans[0], b, f);
                const int at = (b >> shift) * each;
                if (scales)
                    f.scale = mx ? mx_scale(spans[1].bytes(at)) : spans[1].bytes(at);
                if (minimums)
                    f.minimum = spans[2].bytes(at);
                write_block(layout, f, to, block, row);
            }
        }
    };
    parallel(threads, p.tiles, [&](int64_t tile, int thread) {
        for (int row = 0; row < TILE_ROWS; row += LANES)
            pack_rows(tile, row, static_cast<Span *>(workspace.of(thread)));
    });
    return MRT_OK;
}
