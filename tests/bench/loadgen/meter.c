#include "meter.h"

#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

#include "system.h"

typedef struct {
    const char *name;
    int64_t *values;
    size_t count, capacity, total;
} Series;

static Series all_series[SERIES_COUNT] = {
    [EVENT_DELAY] = {.name = "event_delay"},
    [FIRST_BYTE] = {.name = "first_byte"},
    [SEND_LATENESS] = {.name = "send_lateness"},
};
static clockid_t *proxy_clocks;
static size_t proxy_clock_count;
static bool window_open;
static int64_t window_ns, proxy_cpu_ns, own_cpu_ns;

void meter_reset(void) {
    window_ns = proxy_cpu_ns = own_cpu_ns = proxy_clock_count = 0;
    for (int name = 0; name < SERIES_COUNT; name++) all_series[name].count = all_series[name].total = 0;
}

/* A process's CPU clock counts nanoseconds, user and kernel, over all its threads, ended ones too. */
void meter_watch_process(pid_t pid) {
    proxy_clocks = resize(proxy_clocks, (proxy_clock_count + 1) * sizeof(clockid_t));
    if (clock_getcpuclockid(pid, &proxy_clocks[proxy_clock_count++]) != 0)
        fail("cannot read the CPU clock of process %d", pid);
}

static void add_clocks(int sign) {
    window_ns += sign * now_ns();
    own_cpu_ns += sign * clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    for (size_t i = 0; i < proxy_clock_count; i++) proxy_cpu_ns += sign * clock_ns(proxy_clocks[i]);
}

void meter_open_window(void) {
    add_clocks(-1);
    window_open = true;
}

void meter_close_window(void) {
    add_clocks(+1);
    window_open = false;
}

void meter_record(SeriesName name, int64_t duration_ns) {
    Series *series = &all_series[name];
    series->total++;
    if (!window_open) return;
    if (series->count == series->capacity) {
        series->capacity = series->capacity * 2 + 65536;
        series->values = resize(series->values, series->capacity * sizeof(int64_t));
    }
    series->values[series->count++] = duration_ns;
}

static int ascending(const void *left, const void *right) {
    int64_t a = *(const int64_t *)left, b = *(const int64_t *)right;
    return (a > b) - (a < b);
}

static void print_series(Series *series) {
    printf(", \"%s\": {\"total\": %zu, \"count\": %zu", series->name, series->total, series->count);
    if (series->count) {
        qsort(series->values, series->count, sizeof(int64_t), ascending);
        printf(", \"median_ns\": %" PRId64 ", \"p99_ns\": %" PRId64, series->values[series->count / 2],
               series->values[series->count * 99 / 100]);
        printf(", \"max_ns\": %" PRId64, series->values[series->count - 1]);
    }
    putchar('}');
}

void meter_print(size_t blocked_responses) {
    printf("{\"window_ns\": %" PRId64 ", \"proxy_cpu_ns\": %" PRId64 ", \"generator_cpu_ns\": %" PRId64,
           window_ns, proxy_cpu_ns, own_cpu_ns);
    printf(", \"blocked_responses\": %zu", blocked_responses);
    for (int name = 0; name < SERIES_COUNT; name++) print_series(&all_series[name]);
    puts("}");
    fflush(stdout);
}
