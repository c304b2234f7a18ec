// A strict stand-in for libcuda.so.1, for hosts with no GPU. `./dev test-gpu` builds it.
//
// The CPU cannot touch what it allocates, and its streams run late. It aborts on a call that a real
// driver would refuse or punish: with no context, out of bounds, or in a forked child.

#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_READY = 600, ILLEGAL_ADDRESS = 700 };
enum { GPUS = 2, DEVICE_MEMORY = 2, DEVICE_ORDINAL = 9, LARGEST_ALLOCATION = 1 << 30 };
// Allocations from this size on lie in a memfd, and only those can be exported.
enum { SMALLEST_EXPORT = 64 << 20 };

// A GPU's allocation, or pinned host memory, which has no `bytes`.
typedef struct Range {
    struct Range *next;
    uintptr_t start;
    size_t len;
    char *bytes;
    int gpu, fd, is_exported, is_imported;
} Range;

typedef union {
    struct {
        pid_t process;
        int fd;
        size_t len;
    };
    char bytes[64];
} IpcHandle;

// A function of the caller's, a fill with `value` if there is no `from`, or else a copy.
typedef struct Work {
    struct Work *next;
    void (*function)(void *);
    char *to;
    const char *from;
    size_t width, height, to_pitch, from_pitch;
    int value;
} Work;

typedef struct Stream {
    struct Stream *next;
    Work *first, **last;
    uint64_t queued, ended;
    int gpu;
    unsigned seed;
} Stream;

typedef struct {
    Stream *stream;
    uint64_t position;
    int gpu;
} Event;

typedef struct {
    size_t x, y;
    unsigned type;
    char *host;
    uintptr_t device;
    void *array;
    size_t pitch;
} Side;

typedef struct {
    Side from, to;
    size_t width, height;
} Copy2d;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static pid_t process;
static Range *allocations, *pinned;
static Stream *streams, *default_streams[GPUS];
static int failure, refuses_imports;
static unsigned longest_delay = 200;
static size_t pinned_len, most_pinned, imports;
static __thread int contexts[8], depth;

static void require(int holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "test driver: %s\n", otherwise);
        abort();
    }
}

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

static void check_process(void) {
    require(process == getpid(), "a call before cuInit, or in a forked child");
}

// Holds the lock until the function returns, and names the current context's `gpu`.
#define ENTER()                                                 \
    check_process();                                            \
    require(depth > 0, "a call with no context");               \
    pthread_mutex_lock(&lock);                                  \
    __attribute__((cleanup(unlock))) int gpu = contexts[depth - 1]; \
    if (failure) return failure

static Range *find(Range *range, uintptr_t start, size_t len) {
    while (range && (start < range->start || start + len > range->start + range->len)) {
        range = range->next;
    }
    return range;
}

static void add(Range **list, Range range) {
    range.next = *list;
    *list = memcpy(malloc(sizeof range), &range, sizeof range);
}

static Range take(Range **list, uintptr_t start) {
    while (*list && (*list)->start != start) list = &(*list)->next;
    require(*list != NULL, "memory is let go that was never had");
    Range range = **list;
    free(*list);
    *list = range.next;
    return range;
}

static char *bytes_at(int gpu, uintptr_t start, size_t len) {
    Range *range = find(allocations, start, len);
    require(range && range->gpu == gpu, "an address is outside the GPU's allocations");
    return range->bytes + (start - range->start);
}

static void perform(const Work *work) {
    if (work->function) return work->function(work->to);
    if (!work->from) return (void)memset(work->to, work->value, work->width);
    for (size_t row = 0; row < work->height; row++) {
        memcpy(work->to + row * work->to_pitch, work->from + row * work->from_pitch, work->width);
    }
}

static void *run(void *argument) {
    Stream *stream = argument;
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!stream->first) pthread_cond_wait(&changed, &lock);
        Work *batch = stream->first;
        stream->first = NULL;
        stream->last = &stream->first;
        unsigned delay = rand_r(&stream->seed) % (longest_delay + 1);
        pthread_mutex_unlock(&lock);
        usleep(delay);
        pthread_mutex_lock(&lock);
        while (batch) {
            Work work = *batch;
            free(batch);
            batch = work.next;
            // A GPU that has failed runs nothing more. Holding the lock makes that true at once.
            if (work.function) pthread_mutex_unlock(&lock);
            if (!failure) perform(&work);
            if (work.function) pthread_mutex_lock(&lock);
            stream->ended++;
            pthread_cond_broadcast(&changed);
        }
    }
    return NULL;
}

static Stream *new_stream(int gpu) {
    static unsigned count;
    Stream *stream = malloc(sizeof *stream);
    *stream = (Stream){.next = streams, .last = &stream->first, .gpu = gpu, .seed = ++count};
    pthread_t thread;
    require(pthread_create(&thread, NULL, run, stream) == 0, "no thread for a stream");
    return streams = stream;
}

static Stream *resolve(Stream *stream, int gpu) {
    if ((uintptr_t)stream <= 1) {
        if (!default_streams[gpu]) default_streams[gpu] = new_stream(gpu);
        return default_streams[gpu];
    }
    require(stream->gpu == gpu, "a stream is used in another GPU's context");
    return stream;
}

static int await(Stream *stream, uint64_t position) {
    while (stream->ended < position && !failure) pthread_cond_wait(&changed, &lock);
    return failure;
}

static void await_all(void) {
    for (Stream *stream = streams; stream; stream = stream->next) await(stream, stream->queued);
}

static int enqueue(Stream *stream, Work work) {
    *stream->last = memcpy(malloc(sizeof work), &work, sizeof work);
    stream->last = &(*stream->last)->next;
    stream->queued++;
    pthread_cond_broadcast(&changed);
    return SUCCESS;
}

int cuInit(unsigned flags) {
    if (!process) process = getpid();
    check_process();
    return flags ? INVALID_VALUE : SUCCESS;
}

int cuGetErrorName(int status, const char **name) {
    *name = status == OUT_OF_MEMORY     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : status == ILLEGAL_ADDRESS ? "CUDA_ERROR_ILLEGAL_ADDRESS"
                                        : "CUDA_ERROR_INVALID_VALUE";
    return SUCCESS;
}

int cuDeviceGetCount(int *count) {
    check_process();
    *count = GPUS;
    return SUCCESS;
}

int cuDeviceGet(int *device, int index) {
    require(index >= 0 && index < GPUS, "there is no such GPU");
    *device = index;
    return SUCCESS;
}

// These GPUs see a NIC's writes only after a flush by the host.
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = attribute == 117;
    return SUCCESS;
}

int cuDevicePrimaryCtxRetain(intptr_t *context, int device) {
    check_process();
    *context = device + 1;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(intptr_t context) {
    check_process();
    require(context >= 1 && context <= GPUS && depth < 8, "a bad context, or one never popped");
    contexts[depth++] = context - 1;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(intptr_t *context) {
    require(depth > 0, "no context to pop");
    *context = contexts[--depth] + 1;
    return SUCCESS;
}

int cuCtxGetCurrent(intptr_t *context) {
    check_process();
    *context = depth ? contexts[depth - 1] + 1 : 0;
    return SUCCESS;
}

int cuCtxSetCurrent(intptr_t context) {
    if (depth) depth--;
    return context ? cuCtxPushCurrent_v2(context) : SUCCESS;
}

int cuCtxGetDevice(int *device) {
    ENTER();
    *device = gpu;
    return SUCCESS;
}

// These are the first two GPUs of topology/tests/machines/two-packages.xml.
int cuDeviceGetPCIBusId(char *text, int len, int device) {
    snprintf(text, len, "0000:1%d:02.0", device + 1);
    return SUCCESS;
}

int cuDeviceGetByPCIBusId(int *device, const char *text) {
    int bus = 0;
    sscanf(text, "0000:%d:02.0", &bus);
    *device = bus - 11;
    return *device >= 0 && *device < GPUS ? SUCCESS : INVALID_VALUE;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    ENTER();
    require(flags == 1, "a stream that waits for the default one");
    *stream = new_stream(gpu);
    return SUCCESS;
}

int cuStreamSynchronize(Stream *stream) {
    ENTER();
    stream = resolve(stream, gpu);
    return await(stream, stream->queued);
}

int cuLaunchHostFunc(Stream *stream, void (*function)(void *), void *argument) {
    ENTER();
    return enqueue(resolve(stream, gpu), (Work){.function = function, .to = argument});
}

int cuEventCreate(Event **event, unsigned flags) {
    ENTER();
    *event = calloc(1, sizeof **event);
    (*event)->gpu = gpu;
    return SUCCESS;
}

int cuEventRecord(Event *event, Stream *stream) {
    ENTER();
    require(event->gpu == gpu, "an event is recorded in another GPU's context");
    event->stream = resolve(stream, gpu);
    event->position = event->stream->queued;
    return SUCCESS;
}

static void await_event(void *argument) {
    Event *event = argument;
    pthread_mutex_lock(&lock);
    await(event->stream, event->position);
    pthread_mutex_unlock(&lock);
    free(event);
}

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER();
    char *copy = memcpy(malloc(sizeof *event), event, sizeof *event);
    return enqueue(resolve(stream, gpu), (Work){.function = await_event, .to = copy});
}

int cuEventQuery(Event *event) {
    ENTER();
    return event->stream->ended < event->position ? NOT_READY : SUCCESS;
}

int cuEventSynchronize(Event *event) {
    ENTER();
    return await(event->stream, event->position);
}

int cuEventDestroy_v2(Event *event) {
    ENTER();
    free(event);
    return SUCCESS;
}

// The bytes lie in `fd`, unless that is -1.
static Range *map(int gpu, size_t len, int fd) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS;
    uintptr_t start = (uintptr_t)mmap(NULL, len, PROT_NONE, flags, -1, 0);
    char *bytes = mmap(NULL, len, PROT_READ | PROT_WRITE, fd < 0 ? flags : MAP_SHARED, fd, 0);
    require(bytes != MAP_FAILED, "no memory to stand for the GPU's");
    madvise(bytes, len, MADV_HUGEPAGE);
    add(&allocations, (Range){.start = start, .len = len, .bytes = bytes, .gpu = gpu, .fd = fd});
    return allocations;
}

static Range unmap(uintptr_t address) {
    await_all();
    Range range = take(&allocations, address);
    munmap((void *)range.start, range.len);
    munmap(range.bytes, range.len);
    if (range.fd >= 0) close(range.fd);
    return range;
}

int cuMemAlloc_v2(uintptr_t *address, size_t len) {
    ENTER();
    if (len == 0) return INVALID_VALUE;
    if (len > LARGEST_ALLOCATION) return OUT_OF_MEMORY;
    int fd = len < SMALLEST_EXPORT ? -1 : memfd_create("gpu", MFD_CLOEXEC);
    require(fd < 0 || ftruncate(fd, len) == 0, "no file to stand for the GPU's memory");
    Range *range = map(gpu, len, fd);
    // New memory is not zero.
    range->bytes[0] = range->bytes[len - 1] = 0x5a;
    *address = range->start;
    return SUCCESS;
}

int cuMemFree_v2(uintptr_t address) {
    ENTER();
    Range range = unmap(address);
    require(!range.is_exported && !range.is_imported, "memory is freed that others may be using");
    return SUCCESS;
}

static Range *export(uintptr_t address) {
    Range *range = find(allocations, address, 1);
    require(range && range->start == address && range->fd >= 0, "this cannot be exported");
    range->is_exported = 1;
    return range;
}

int cuIpcGetMemHandle(IpcHandle *handle, uintptr_t address) {
    ENTER();
    Range *range = export(address);
    *handle = (IpcHandle){.process = process, .fd = range->fd, .len = range->len};
    return SUCCESS;
}

// It fails once the exporter has died, and for a handle of this process's own.
int cuIpcOpenMemHandle_v2(uintptr_t *address, IpcHandle handle, unsigned flags) {
    ENTER();
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", handle.process, handle.fd);
    int fd = handle.process == process || refuses_imports ? -1 : open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0) return INVALID_VALUE;
    Range *range = map(gpu, handle.len, fd);
    range->is_imported = 1;
    imports++;
    *address = range->start;
    return SUCCESS;
}

int cuIpcCloseMemHandle(uintptr_t address) {
    ENTER();
    require(unmap(address).is_imported, "memory is closed that was not opened");
    imports--;
    return SUCCESS;
}

int cuMemGetHandleForAddressRange(int *fd, uintptr_t address, size_t len, int type, uint64_t flags) {
    ENTER();
    *fd = fcntl(export(address)->fd, F_DUPFD_CLOEXEC, 0);
    return SUCCESS;
}

int cuPointerSetAttribute(const void *value, int attribute, uintptr_t address) {
    ENTER();
    return find(allocations, address, 1) ? SUCCESS : INVALID_VALUE;
}

int cuFlushGPUDirectRDMAWrites(int target, int scope) {
    ENTER();
    return SUCCESS;
}

int cuMemHostRegister_v2(void *start, size_t len, unsigned flags) {
    ENTER();
    require(flags == 1, "memory is pinned for one GPU only");
    require(!find(pinned, (uintptr_t)start, 1), "memory is pinned twice, or was unmapped pinned");
    add(&pinned, (Range){.start = (uintptr_t)start, .len = len});
    pinned_len += len;
    if (pinned_len > most_pinned) most_pinned = pinned_len;
    return SUCCESS;
}

int cuMemHostUnregister(void *start) {
    ENTER();
    await_all();
    pinned_len -= take(&pinned, (uintptr_t)start).len;
    return SUCCESS;
}

int cuPointerGetAttribute(int *value, int attribute, uintptr_t address) {
    ENTER();
    Range *range = find(allocations, address, 1);
    if (!range || attribute != DEVICE_ORDINAL) return INVALID_VALUE;
    *value = range->gpu;
    return SUCCESS;
}

int cuMemsetD8Async(uintptr_t address, unsigned char value, size_t len, Stream *stream) {
    ENTER();
    Work fill = {.to = bytes_at(gpu, address, len), .width = len, .value = value};
    return enqueue(resolve(stream, gpu), fill);
}

static char *bytes_of(int gpu, const Side *side, const Copy2d *copy) {
    if (side->type != DEVICE_MEMORY) return side->host;
    return bytes_at(gpu, side->device, (copy->height - 1) * side->pitch + copy->width);
}

int cuMemcpy2DAsync_v2(const Copy2d *copy, Stream *stream) {
    ENTER();
    for (const Side *side = &copy->from; side <= &copy->to; side++) {
        if (side->pitch < copy->width || side->pitch > INT32_MAX) return INVALID_VALUE;
    }
    return enqueue(resolve(stream, gpu), (Work){.to = bytes_of(gpu, &copy->to, copy),
                                                .from = bytes_of(gpu, &copy->from, copy),
                                                .width = copy->width,
                                                .height = copy->height,
                                                .to_pitch = copy->to.pitch,
                                                .from_pitch = copy->from.pitch});
}

int cuMemcpyDtoDAsync_v2(uintptr_t to, uintptr_t from, size_t len, Stream *stream) {
    Side source = {.type = DEVICE_MEMORY, .device = from, .pitch = len};
    Side destination = {.type = DEVICE_MEMORY, .device = to, .pitch = len};
    return cuMemcpy2DAsync_v2(&(Copy2d){source, destination, len, 1}, stream);
}

int cuMemcpyHtoDAsync_v2(uintptr_t to, char *from, size_t len, Stream *stream) {
    Side host = {.type = 1, .host = from, .pitch = len};
    Side device = {.type = DEVICE_MEMORY, .device = to, .pitch = len};
    return cuMemcpy2DAsync_v2(&(Copy2d){host, device, len, 1}, stream);
}

int cuMemcpyDtoHAsync_v2(char *to, uintptr_t from, size_t len, Stream *stream) {
    Side host = {.type = 1, .host = to, .pitch = len};
    Side device = {.type = DEVICE_MEMORY, .device = from, .pitch = len};
    return cuMemcpy2DAsync_v2(&(Copy2d){device, host, len, 1}, stream);
}

// The rest is for tests alone.

// From now on, a stream takes up to so long to begin what it has been given.
void test_set_delay(unsigned microseconds) {
    pthread_mutex_lock(&lock);
    longest_delay = microseconds;
    pthread_mutex_unlock(&lock);
}

// As after a kernel's illegal access, every later call fails.
void test_fail_for_good(void) {
    pthread_mutex_lock(&lock);
    failure = ILLEGAL_ADDRESS;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

// As between GPUs that cannot reach each other.
void test_refuse_imports(void) {
    pthread_mutex_lock(&lock);
    refuses_imports = 1;
    pthread_mutex_unlock(&lock);
}

size_t test_open_imports(void) {
    pthread_mutex_lock(&lock);
    size_t count = imports;
    pthread_mutex_unlock(&lock);
    return count;
}

size_t test_most_pinned(void) {
    pthread_mutex_lock(&lock);
    size_t most = most_pinned;
    pthread_mutex_unlock(&lock);
    return most;
}
