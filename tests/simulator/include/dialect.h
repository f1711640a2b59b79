// Stands before a shader in the dialect check, where address spaces are part of types.
#pragma once

#define thread
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define MSL_ENTRY

#include <metal_stdlib>
