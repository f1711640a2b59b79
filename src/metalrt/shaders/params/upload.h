#pragma once

struct UploadParams {
    uint32_t count;
    uint32_t words[255];
};
