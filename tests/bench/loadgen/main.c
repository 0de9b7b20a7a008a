/* A load generator that is both the worker and the clients, so one clock times both ends of an event.

   loadgen PLAN prints the worker's port and answers probes. The line "PORT PID..." on stdin starts the
   load against that loopback port, and names the processes whose CPU time counts. The result is one
   line of JSON. The worker stays up until stdin closes, so that the proxy can be stopped first. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>
#include <unistd.h>

#include "client.h"
#include "loop.h"
#include "meter.h"
#include "system.h"
#include "worker.h"

static int target_port;
static int64_t start_ns;
static size_t begun, completed;
static bool window_closed;

static void report_if_finished(void) {
    if (window_closed && completed == plan.request_count) meter_print();
}

static void on_complete(void) {
    completed++;
    report_if_finished();
}

/* Requests begin by the clock, never because another ended: a slow proxy gets the same load. */
static void begin_request(void *unused) {
    int64_t planned_ns = start_ns + (int64_t)begun * plan.spacing_ns;
    client_send(target_port, exchange_begin(begun++, planned_ns), on_complete);
    if (begun < plan.request_count) loop_call_at(planned_ns + plan.spacing_ns, begin_request, NULL);
}

static void close_window(void *unused) {
    meter_close_window();
    window_closed = true;
    report_if_finished();
}

static void open_window(void *unused) {
    meter_open_window();
    loop_call_at(start_ns + plan.window_start_ns + plan.window_ns, close_window, NULL);
}

static void on_deadline(void *unused) {
    if (completed < plan.request_count)
        fail("%zu of %zu requests were unfinished at the deadline", plan.request_count - completed,
             plan.request_count);
}

static void on_command(Watch *unused) {
    char line[4096], *cursor;
    if (!fgets(line, sizeof line, stdin)) exit(0);
    if (start_ns) fail("a generator runs its plan once");
    target_port = strtol(line, &cursor, 10);
    for (pid_t pid; (pid = strtol(cursor, &cursor, 10)) > 0;) meter_watch_process(pid);

    start_ns = now_ns();
    loop_call_at(start_ns, begin_request, NULL);
    loop_call_at(start_ns + plan.window_start_ns, open_window, NULL);
    loop_call_at(start_ns + plan.deadline_ns, on_deadline, NULL);
}

static void raise_file_limit(void) {
    struct rlimit limit;
    checked(getrlimit(RLIMIT_NOFILE, &limit), "getrlimit");
    limit.rlim_cur = limit.rlim_max;
    checked(setrlimit(RLIMIT_NOFILE, &limit), "setrlimit");
}

int main(int argc, char **argv) {
    if (argc != 2) fail("usage: loadgen PLAN");
    plan_load(argv[1]);
    raise_file_limit();
    loop_init();
    Watch commands = {.fd = STDIN_FILENO, .on_readable = on_command};
    loop_add(&commands);
    printf("%d\n", worker_listen());
    fflush(stdout);
    loop_run();
}
