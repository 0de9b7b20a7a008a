#include "loop.h"

#include <errno.h>
#include <sys/epoll.h>
#include <sys/timerfd.h>

#include "system.h"

#define BATCH 256

typedef struct {
    int64_t due_ns;
    void (*callback)(void *);
    void *argument;
} Timer;

static int epoll_fd;
static Watch alarm_watch; /* a timerfd, since epoll_wait's own timeout counts whole milliseconds */
static int64_t alarm_ns = NEVER;
static Timer *heap;
static size_t heap_count, heap_capacity;

static void control(int operation, Watch *watch) {
    struct epoll_event event = {(watch->deaf ? 0 : EPOLLIN) | (watch->wants_write ? EPOLLOUT : 0),
                                {.ptr = watch}};
    checked(epoll_ctl(epoll_fd, operation, watch->fd, &event), "epoll_ctl");
}

void loop_add(Watch *watch) { control(EPOLL_CTL_ADD, watch); }

void loop_want_write(Watch *watch, bool wanted) {
    if (watch->wants_write == wanted) return;
    watch->wants_write = wanted;
    control(EPOLL_CTL_MOD, watch);
}

void loop_stop_reading(Watch *watch) {
    watch->deaf = true;
    control(EPOLL_CTL_MOD, watch);
}

void loop_init(void) {
    epoll_fd = checked(epoll_create1(0), "epoll_create1");
    alarm_watch.fd = checked(timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK), "timerfd_create");
    loop_add(&alarm_watch);
}

void loop_call_at(int64_t due_ns, void (*callback)(void *), void *argument) {
    if (heap_count == heap_capacity) {
        heap_capacity = heap_capacity * 2 + 64;
        heap = resize(heap, heap_capacity * sizeof(Timer));
    }
    size_t hole = heap_count++;
    for (; hole > 0 && heap[(hole - 1) / 2].due_ns > due_ns; hole = (hole - 1) / 2)
        heap[hole] = heap[(hole - 1) / 2];
    heap[hole] = (Timer){due_ns, callback, argument};
}

static Timer pop_earliest(void) {
    Timer earliest = heap[0], last = heap[--heap_count];
    size_t hole = 0;
    for (size_t child = 1; child < heap_count; hole = child, child = 2 * hole + 1) {
        if (child + 1 < heap_count && heap[child + 1].due_ns < heap[child].due_ns) child++;
        if (last.due_ns <= heap[child].due_ns) break;
        heap[hole] = heap[child];
    }
    heap[hole] = last;
    return earliest;
}

static void run_timers(void) {
    int64_t now = now_ns();
    while (heap_count && heap[0].due_ns <= now) {
        Timer timer = pop_earliest();
        timer.callback(timer.argument);
    }
    /* Setting the alarm also clears its last expiry, so it is never read. */
    int64_t due = heap_count ? heap[0].due_ns : NEVER;
    if (due == alarm_ns) return;
    alarm_ns = due;
    struct itimerspec setting = {0};
    if (due != NEVER) setting.it_value = (struct timespec){due / NS_PER_S, due % NS_PER_S};
    checked(timerfd_settime(alarm_watch.fd, TFD_TIMER_ABSTIME, &setting, NULL), "timerfd_settime");
}

void loop_run(void) {
    struct epoll_event events[BATCH];
    for (;;) {
        int count = epoll_wait(epoll_fd, events, BATCH, -1);
        if (count < 0 && errno == EINTR) continue;
        checked(count, "epoll_wait");
        for (int i = 0; i < count; i++) {
            Watch *watch = events[i].data.ptr;
            if (watch == &alarm_watch) continue;
            /* One callback a turn, as it may free the watch. Level triggering brings the other back. */
            if (events[i].events == EPOLLOUT) watch->on_writable(watch);
            else watch->on_readable(watch);
        }
        run_timers();
    }
}
