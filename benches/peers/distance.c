/* Prints how many nanoseconds a cache line takes between the first two cores. A hypervisor that
 * moves virtual cores between chiplets changes this severalfold, and every figure with it. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

enum { BATCHES = 21, TRIPS = 200 };
static _Alignas(128) atomic_int hops;
static cpu_set_t allowed;

static void pin(int nth) {
    cpu_set_t cpus = allowed;
    for (int cpu = 0, seen = 0; cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET(cpu, &cpus) && seen++ != nth) CPU_CLR(cpu, &cpus);
    sched_setaffinity(0, sizeof cpus, &cpus);
}

static void hop(int turn) {
    while (hops != turn) continue;
    hops = turn + 1;
}

static void *echo(void *unused) {
    pin(1);
    for (int trip = 0; trip < BATCHES * TRIPS; trip++) hop(2 * trip + 1);
    return unused;
}

int main(void) {
    pthread_t other;
    if (sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < 2) return 1;
    if (pthread_create(&other, NULL, echo, NULL)) return 1;
    pin(0);
    /* The best batch is one in which both threads had their cores. */
    double best = 1e18;
    for (int batch = 0; batch < BATCHES; batch++) {
        struct timespec start, end;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int trip = 0; trip < TRIPS; trip++) hop(2 * (batch * TRIPS + trip));
        clock_gettime(CLOCK_MONOTONIC, &end);
        double took = (end.tv_sec - start.tv_sec) * 1e9 + (end.tv_nsec - start.tv_nsec);
        if (took < best) best = took;
    }
    printf("%.0f\n", best / (2 * TRIPS));
    return pthread_join(other, NULL);
}
