// Writes words that travel in its parameters: a copy from the host that needs no host memory.
#include "common/common.h"
#include "params.h"

KERNEL void upload(constant UploadParams &p, device uint *target, Place at) {
    if (at.index < p.count)
        target[at.index] = p.words[at.index];
}
