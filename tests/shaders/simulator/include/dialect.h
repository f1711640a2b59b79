// Stands before a shader in the dialect check, where address spaces are part of types.
#pragma once

#define thread
#define device __attribute__((address_space(1)))
#define constant const __attribute__((address_space(2)))
#define threadgroup __attribute__((address_space(3)))
#define MSL_ENTRY

#include <metal_stdlib>

// Apple's metal_types reserves these at program scope.
typedef struct _Reserved quad, complex, imaginary, llong, ullong;

// Metal has these too, so a shader's own program-scope name would be ambiguous with them.
namespace metal {
struct access;
struct address;
struct bias;
struct component;
struct coord;
struct extents;
struct filter;
struct level;
struct matrix;
struct mesh;
struct sampler;
struct tensor;
struct texture;
struct uniform;
} // namespace metal
