// Writes words that travel in its parameters: a copy from the host that needs no host memory.
#include "common.h"
#include "params/upload.h"

KERNEL void upload(constant UploadParams &p, device uint *target, Place at) {
    if (at.index < p.count)
        target[at.index] = p.words[at.index];
}
