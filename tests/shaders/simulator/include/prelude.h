// Stands before a translated shader: the front end's macros, and what the wrappers use.
#pragma once

#include <metal_stdlib>

#include "../simulator.h"
#include "program.h"

extern "C" const char __ehdr_start[], _edata[]; // from the linker

namespace simulator {

bool run(const SimulatorKernel *kernel, const SimulatorDispatch *dispatch, char *fault,
         size_t fault_size);
uint32_t threadgroup_bytes(const Variable *variables);

template <int Entry>
Variable *variables;

#pragma clang diagnostic push
#pragma clang diagnostic ignored "-Wglobal-constructors"
// Naming `add` puts a variable on its kernel's list, when the library is loaded.
template <int Entry, auto *Address>
struct Declared {
    __attribute__((constructor, disable_sanitizer_instrumentation)) static void add() {
        static Variable variable;
        variable = {(void *)Address, sizeof(*Address), variables<Entry>};
        variables<Entry> = &variable;
    }
};
#pragma clang diagnostic pop

} // namespace simulator

#define MSL_ENTRY static inline
#define MSL_CONSTANT const
#define MSL_SHARED static
#define MSL_SHARED_DECLARED(entry, name) (void)&simulator::Declared<entry, &name>::add;
