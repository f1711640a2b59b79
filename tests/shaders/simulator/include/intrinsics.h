// What a running shader asks of the simulator's runtime. `line` tells call sites apart.
#pragma once

namespace simulator {

enum class Number { Float, Int, Uint };

// Reductions and prefixes take an operation and one 32-bit word from each lane.
enum class Operation { Add, Multiply, Min, Max, And, Or, Xor, Exchange, Load };
enum class Collective { Reduce, InclusivePrefix, ExclusivePrefix, Shuffle, Ballot, MatrixProduct };

struct Request {
    Collective collective;
    Operation operation;
    Number number;
    int line;
};

// The two elements of an 8 x 8 matrix that one lane holds, and where they lie in row-major order.
// Metal does not specify the layout, so this one is scrambled.
typedef float Fragment __attribute__((vector_size(8)));
constexpr unsigned fragment_place(unsigned lane, unsigned element) {
    return ((2 * lane + element) * 37 + 11) % 64;
}

unsigned lane() __attribute__((const));
void group_barrier(bool orders_memory, int line);
void simd_barrier(int line);
unsigned collective(Request request, unsigned word, unsigned source_lane);
#if defined(SIMULATE_MATRIX) && !SIMULATE_MATRIX
__attribute__((error("this GPU does not support simdgroup_matrix")))
#endif
Fragment multiply_accumulate(Fragment a, Fragment b, Fragment c, int line);
unsigned atomic(Operation operation, Number number, unsigned long address, unsigned word);

} // namespace simulator
