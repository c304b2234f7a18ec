// Preloaded, this makes verbs take a sixth of a second for each MiB of a large registration. A
// tensor that an emulator can move then pins for as long as a large model does on real hardware.
#include <dlfcn.h>
#include <fcntl.h>
#include <stdint.h>
#include <time.h>
#include <unistd.h>

typedef void *Register(void *domain, void *start, size_t len, uint64_t iova, unsigned access);

void *ibv_reg_mr_iova2(void *domain, void *start, size_t len, uint64_t iova, unsigned access) {
    size_t mib = len >> 20;
    // The provider's own buffers are smaller.
    if (mib >= 24) {
        close(creat("slowed", 0666));
        struct timespec delay = {.tv_sec = mib / 6};
        while (nanosleep(&delay, &delay) != 0) {}
    }
    Register *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_iova2");
    return real(domain, start, len, iova, access);
}
