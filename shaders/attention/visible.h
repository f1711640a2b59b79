// Which keys a query sees, and where they lie. Shaders include this after common.h, and CPU kernels
// on its own. Whatever the arrays hold, every cell that it gives is in bounds.
#pragma once

#include "common/sequence.h"
#include "params.h"

// The planner keeps strides within 32 bits, which saves a GPU most of its address arithmetic.
inline long along(constant Operand &array, int axis, int index) {
    return long(int(array.stride[axis])) * index;
}

// A sequence's tokens in this call, which take the positions from `start` on.
struct Chunk {
    Sequence tokens;
    int start;
    bool sparse, shifts; // it has lists of blocks; it has a page_shift
};

// Chunk i, by the rules of sequence_at. A start out of range makes it padding.
inline Chunk chunk_at(constant AttentionParams &p, const device int *start_pos,
                      const device int *offsets, const device int *lengths, const device int *slots,
                      int i, int lane) {
    Chunk chunk;
    chunk.sparse = p.blocks.present != 0;
    chunk.shifts = p.page_shift >= 0;
    chunk.start = p.start_pos.present ? start_pos[along(p.start_pos, 0, i)] : 0;
    // The batch has no `fresh` or `keep`, so any pointer serves for them.
    chunk.tokens = sequence_at(p.batch, offsets, lengths, slots, slots, slots, i, lane);
    if (chunk.start < 0 || chunk.start > MAX_START)
        chunk.start = chunk.tokens.length = 0;
    return chunk;
}

// Positions begin..end, or none if end <= begin.
struct Keys {
    int begin, end;
};

// What the chunk's token i sees. Neither bound falls as i rises. With lists of blocks these are not
// positions, but places in the token's own list of keys, which key_cell reads.
inline Keys visible_keys(constant AttentionParams &p, Chunk chunk, int i) {
    const int position = chunk.start + i;
    if (chunk.sparse) {
        return {0, (1 + min(p.listed, (position + 1) / p.block_size)) * p.block_size};
    }
    const int end = position + (p.causal ? 1 : min(chunk.tokens.length - i, p.window));
    const int begin = max(position - p.window + 1, min(p.first_key, position));
    return {min(begin, p.capacity), min(end, p.capacity)};
}

// An index into the first two axes of the caches.
struct Cell {
    int page; // -1 if there is no such cell
    int row;
};

// A cell straight from the page table, whose page may not exist. A kernel that looks ahead checks
// it later, so as not to wait for the load.
inline Cell unchecked_cell(constant AttentionParams &p, const device int *page_table, Chunk chunk,
                           int position, int end) {
    Cell cell = {position < end ? chunk.tokens.slot : -1, position};
    if (p.page_table.present && position < end) {
        const int entry = chunk.shifts ? position >> p.page_shift : position / p.page_size;
        cell.page =
            page_table[along(p.page_table, 0, chunk.tokens.slot) + along(p.page_table, 1, entry)];
        cell.row = position - entry * p.page_size;
    }
    return cell;
}

inline Cell checked(constant AttentionParams &p, Cell cell) {
    cell.page = cell.page >= 0 && cell.page < p.pool ? cell.page : -1;
    return cell;
}

// Where a live chunk's sequence has a position, if that is below `end`, at most the capacity.
inline Cell cell_at(constant AttentionParams &p, const device int *page_table, Chunk chunk,
                    int position, int end) {
    return checked(p, unchecked_cell(p, page_table, chunk, position, end));
}

// Where a head starts in a cache, or in q, k, v, gate or y.
inline long head_at(constant Operand &array, int outer, int inner, int head) {
    return along(array, 0, outer) + along(array, 1, inner) + along(array, 2, head);
}

// The unchecked cell of one of the visible_keys of the chunk's token i, if it is below `end`. A
// token's list of keys starts with its unfinished block.
inline Cell key_cell(constant AttentionParams &p, const device int *page_table,
                     const device int *blocks, Chunk chunk, int i, int key, int end) {
    if (chunk.sparse && key < end) {
        const int position = chunk.start + i, finished = (position + 1) / p.block_size;
        const int entry = key / p.block_size - 1, token = chunk.tokens.start + i;
        const int block =
            entry < 0 ? finished : blocks[head_at(p.blocks, chunk.tokens.row, token, entry)];
        const bool valid = entry < 0 || (block >= 0 && block < finished);
        end = valid ? min(position + 1, p.capacity) : 0;
        key = valid ? block * p.block_size + key % p.block_size : 0;
    }
    return unchecked_cell(p, page_table, chunk, key, end);
}
