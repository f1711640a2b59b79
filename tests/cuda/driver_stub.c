/* As much of NVIDIA's driver as opens a device, with answers from the environment. It runs nothing,
 * and the test defines every other function to succeed. */
#include <stdio.h>
#include <stdlib.h>

static int setting(const char *name) {
    return atoi(getenv(name));
}

int cuInit(unsigned flags) {
    return puts("started") < 0;
}

int cuDriverGetVersion(int *version) {
    *version = setting("STUB_DRIVER");
    return 0;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return 0;
}

int cuDeviceGetAttribute(int *value, unsigned attribute, int device) {
    *value = attribute == 76 ? setting("STUB_CARD") % 10 : setting("STUB_CARD") / 10;
    return 0;
}

int cuModuleLoadDataEx(void) {
    return 700; /* an earlier kernel's illegal address */
}

int cuPointerGetAttributes(unsigned count, unsigned *keys, void **values, void *address) {
    *(unsigned *)values[0] = 2; /* on the card */
    *(void **)values[1] = address;
    return 0;
}

int cuEventRecord(void) {
    return puts("event") < 0;
}

int cuDevicePrimaryCtxRelease_v2(void) {
    return getenv("STUB_TELLS_RELEASES") && puts("released") < 0;
}
