// Soft-RoCE takes no dmabuf. Preloaded, this maps the one that the test driver exports, which is a
// memfd, and registers those pages under the GPU's address. With DMABUF_ASTRAY set it registers
// other pages, as a NIC does in effect when an IOMMU keeps it from the GPU.
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

typedef void *Register(void *domain, void *start, size_t len, uint64_t iova, unsigned access);

void *ibv_reg_dmabuf_mr(void *domain, uint64_t offset, size_t len, uint64_t iova, int fd, int access) {
    int flags = getenv("DMABUF_ASTRAY") ? MAP_PRIVATE | MAP_ANONYMOUS : MAP_SHARED;
    void *pages = mmap(NULL, len, PROT_READ | PROT_WRITE, flags, fd, offset);
    Register *real = dlsym(dlopen("libibverbs.so.1", RTLD_NOW), "ibv_reg_mr_iova2");
    return real(domain, pages, len, iova, access);
}
