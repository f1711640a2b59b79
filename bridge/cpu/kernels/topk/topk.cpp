// Exact top-k over the last axis.
#include "select.h"
#include "topk/params.h"

#include "topk/visible.h"

mrt_status run(Cpu cpu, const TopkParams &p, const char *scores, const int32_t *lengths,
               float *values, int32_t *indices) {
    const int64_t rows = int64_t(p.outer) * p.rows;
    const Selection selection(cpu, rows, p.length, p.k);
    const Workspace workspace(selection.bytes());
    if (!workspace)
        return MRT_ERROR_ALLOCATION;

    const auto start = [&](const Operand &array, int64_t row) {
        return row / p.rows * array.stride[0] + row % p.rows * array.stride[1];
    };
    const auto row_at = [&](int64_t row) {
        const int32_t given = lengths ? lengths[start(p.lengths, row)] : p.length;
        const int64_t skipped = scores ? start(p.scores, row) * float_size(p.scores.dtype) : 0;
        return ScoreRow{scores + skipped, visible_length(given, 0, 0, p.length)};
    };
    const auto sink = [&](int64_t row, const float *best_values, const int32_t *best_indices) {
        float *const row_values = values + start(p.values, row);
        int32_t *const row_indices = indices + start(p.indices, row);
        for (int rank = 0, k = p.k; rank < k; ++rank) {
            row_values[rank * p.values.stride[3]] = best_values[rank];
            row_indices[rank * p.indices.stride[3]] = best_indices[rank];
        }
    };
    selection.run(workspace.shared(), p.scores.dtype, rows, row_at, sink);
    return MRT_OK;
}
