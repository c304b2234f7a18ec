/* Workloads and timing shared by the C drivers; `railcast bench` runs the same.
 *
 * A round moves a workload's pieces from rank 0 and ends when rank 0 holds an
 * 8-byte acknowledgement from every other rank. Results are the median round.
 */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { KIB = 1 << 10, MIB = 1 << 20, POOL = 64 * MIB, MAX_PIECES = 1024 };
enum { WARM_ROUNDS = 2, MIN_SAMPLES = 5, MAX_SAMPLES = 200000 };
static const double WARM_SECONDS = 0.2, SECONDS = 1.0;

enum kind { LATENCY, BANDWIDTH, RATE, PAGES, BROADCAST };
struct workload {
    enum kind kind;
    const char *name;
    size_t pieces, size;
};
static const struct workload WORKLOADS[] = {
    {LATENCY, "latency", 1, 8},
    {BANDWIDTH, "bandwidth", 1, MIB},
    {BANDWIDTH, "bandwidth", 1, 64 * MIB},
    {RATE, "rate", 64, 4 * KIB},
    {PAGES, "pages", MAX_PIECES, 32 * KIB},
    {BROADCAST, "broadcast", 1, 64 * MIB},
};

/* The driver sets these and defines the four functions. */
static int rank, ranks;
static char *pool;
static void post_send(int peer, const void *data, size_t size);
static void post_recv(int peer, void *data, size_t size);
static void wait_all(void);
static void transfer(const struct workload *w);

/* Pages are shuffled differently on each side, and no two are adjacent. */
static size_t source(const struct workload *w, size_t i) {
    return w->size * (w->kind == PAGES ? i * 389 % MAX_PIECES * 2 : i);
}

static size_t target(const struct workload *w, size_t i) {
    return w->size * (w->kind == PAGES ? i * 613 % MAX_PIECES * 2 + 1 : i);
}

static uint64_t pattern(size_t offset) { return (offset / 8 + 1) * 0x9e3779b97f4a7c15u; }

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec + t.tv_nsec * 1e-9;
}

static void send_pieces(const struct workload *w) {
    for (size_t i = 0; i < w->pieces; i++) {
        if (rank == 0) post_send(1, pool + source(w, i), w->size);
        else post_recv(0, pool + target(w, i), w->size);
    }
    wait_all();
}

/* Returns rank 0's value on every rank. */
static uint64_t share(uint64_t value) {
    if (rank != 0) post_recv(0, &value, 8);
    else for (int peer = 1; peer < ranks; peer++) post_send(peer, &value, 8);
    wait_all();
    return value;
}

static void acknowledge(void) {
    uint64_t words[ranks];
    if (rank != 0) post_send(0, pool, 8);
    else for (int peer = 1; peer < ranks; peer++) post_recv(peer, &words[peer], 8);
    wait_all();
}

static void verify(const struct workload *w) {
    for (size_t i = 0; i < w->pieces; i++)
        for (size_t at = 0; at < w->size; at += 8)
            if (*(uint64_t *)(pool + target(w, i) + at) != pattern(source(w, i) + at)) {
                fprintf(stderr, "%s: rank %d received wrong data\n", w->name, rank);
                exit(1);
            }
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* Runs rounds in batches that rank 0 sizes, until both minimums are met. */
static double median_round(const struct workload *w, size_t min_rounds, double seconds) {
    static double samples[MAX_SAMPLES];
    size_t n = 0;
    double end = now() + seconds;
    for (;;) {
        size_t batch = n / 4 + 1;
        int done = n + batch > MAX_SAMPLES || (n >= min_rounds && now() > end);
        if (share(done)) break;
        while (batch--) {
            double start = now();
            transfer(w);
            acknowledge();
            samples[n++] = now() - start;
        }
    }
    qsort(samples, n, sizeof *samples, ascending);
    return samples[n / 2];
}

/* Two ranks run the point-to-point workloads; more run the broadcast, of $BROADCAST_MIB (64, at most). */
static void run_workloads(const char *peer, const char *transport) {
    for (size_t i = 0; i < sizeof WORKLOADS / sizeof *WORKLOADS; i++) {
        struct workload chosen = WORKLOADS[i], *w = &chosen;
        if (w->kind == BROADCAST && getenv("BROADCAST_MIB")) w->size = atoi(getenv("BROADCAST_MIB")) * MIB;
        if ((w->kind == BROADCAST) != (ranks > 2)) continue;
        for (size_t at = 0; at < POOL; at += 8) *(uint64_t *)(pool + at) = rank ? 0 : pattern(at);
        acknowledge();
        median_round(w, WARM_ROUNDS, WARM_SECONDS);
        double seconds = median_round(w, MIN_SAMPLES, SECONDS);
        if (rank != 0) verify(w);
        acknowledge();
        if (rank != 0) continue;

        size_t bytes = w->kind == RATE ? w->size : w->pieces * w->size;
        double value = bytes / seconds / 1e9;
        const char *unit = "GB/s";
        if (w->kind == LATENCY) value = seconds / 2 * 1e6, unit = "us";
        if (w->kind == RATE) value = w->pieces / seconds, unit = "messages/s";
        printf("{\"peer\": \"%s\", \"transport\": \"%s\", \"workload\": \"%s\", \"bytes\": %zu, "
               "\"ranks\": %d, \"value\": %.4f, \"unit\": \"%s\"}\n",
               peer, transport, w->name, bytes, ranks, value, unit);
        fflush(stdout);
    }
}
