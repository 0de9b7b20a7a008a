/* A load generator that is both the worker and the clients, so one clock times both ends of an event.

   loadgen PLAN... prints the worker's port and answers probes. Each line "INDEX PORT PID..." on stdin runs
   one of the plans against that loopback port, and names the processes whose CPU time counts. Its result
   is one line of JSON. The worker stays up until stdin closes. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client.h"
#include "loop.h"
#include "meter.h"
#include "system.h"
#include "worker.h"

static Plan *plans;
static long plan_count;
static int target_port;
static int64_t start_ns;
static size_t scheduled, completed;
static bool running, window_closed;

static void report_if_finished(void) {
    if (completed < plan.request_count) return;
    if (plan.window_ns < 0) meter_close_window();
    else if (!window_closed) return;
    running = false;
    meter_print(worker_blocked());
}

static void on_complete(void);

static void fill_closed_loop(void) {
    while (scheduled < plan.request_count && scheduled - completed < plan.at_once)
        client_send(target_port, exchange_begin(scheduled++, now_ns()), on_complete);
}

static void on_complete(void) {
    completed++;
    if (plan.at_once) fill_closed_loop();
    report_if_finished();
}

static int64_t delay_ns(size_t number) { return plan.scripts[number % plan.script_count].delay_ns; }

static void begin_request(void *argument) {
    size_t number = (size_t)argument;
    Exchange *exchange = exchange_begin(number, start_ns + number * plan.spacing_ns + delay_ns(number));
    client_send(target_port, exchange, on_complete);
    if (exchange->script->unread) on_complete();
}

/* Outside a closed loop, requests begin by the clock alone: a slow proxy gets the same load. */
static void schedule_request(void *unused) {
    size_t number = scheduled++;
    int64_t slot_ns = start_ns + number * plan.spacing_ns;
    if (delay_ns(number)) loop_call_at(slot_ns + delay_ns(number), begin_request, (void *)number);
    else begin_request((void *)number);
    if (scheduled < plan.request_count) loop_call_at(slot_ns + plan.spacing_ns, schedule_request, NULL);
}

static void close_window(void *unused) {
    meter_close_window();
    window_closed = true;
    report_if_finished();
}

static void open_window(void *unused) {
    meter_open_window();
    if (plan.window_ns >= 0) loop_call_at(start_ns + plan.window_start_ns + plan.window_ns, close_window, NULL);
}

/* Timers cannot be cancelled, so an earlier run's deadline also comes here. */
static void on_deadline(void *unused) {
    if (completed < plan.request_count && now_ns() >= start_ns + plan.deadline_ns)
        fail("%zu of %zu requests were unfinished at the deadline", plan.request_count - completed,
             plan.request_count);
}

static void on_command(Watch *unused) {
    char line[4096], *cursor;
    if (!fgets(line, sizeof line, stdin)) exit(0);
    long index = strtol(line, &cursor, 10);
    if (running || index < 0 || index >= plan_count) fail("plan %ld cannot be run now", index);
    plan = plans[index];
    target_port = strtol(cursor, &cursor, 10);
    meter_reset();
    for (pid_t pid; (pid = strtol(cursor, &cursor, 10)) > 0;) meter_watch_process(pid);
    exchange_start_run();
    scheduled = completed = 0;
    running = true;
    window_closed = false;

    start_ns = now_ns();
    if (plan.window_start_ns) loop_call_at(start_ns + plan.window_start_ns, open_window, NULL);
    else open_window(NULL);
    if (plan.at_once) fill_closed_loop();
    else loop_call_at(start_ns, schedule_request, NULL);
    loop_call_at(start_ns + plan.deadline_ns, on_deadline, NULL);
}

static void raise_file_limit(void) {
    struct rlimit limit;
    checked(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
    limit.rlim_cur = limit.rlim_max;
    checked(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

int main(int argc, char **argv) {
    if (argc < 2) fail("usage: loadgen PLAN...");
    plan_count = argc - 1;
    plans = allocate(plan_count, sizeof(Plan));
    for (long i = 0; i < plan_count; i++) plans[i] = plan_load(argv[i + 1]);
    plan = plans[0];
    raise_file_limit();
    loop_init();
    Watch commands = {.fd = STDIN_FILENO, .on_readable = on_command};
    loop_add(&commands);
    printf("%d\n", worker_listen());
    fflush(stdout);
    loop_run();
}
