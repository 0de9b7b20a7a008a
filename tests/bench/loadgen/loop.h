/* The event loop: sockets through epoll, and one-shot timers exact to the nanosecond. */
#pragma once
#include <stdbool.h>
#include <stdint.h>

/* Put first in a struct, so that a callback can cast back to it. Only its own callbacks or a timer may
   free a watch: another watch's callback could leave a stale entry in the batch being dispatched. */
typedef struct Watch {
    int fd;
    void (*on_readable)(struct Watch *);
    void (*on_writable)(struct Watch *);
    bool wants_write, deaf;
} Watch;

void loop_init(void);
void loop_add(Watch *watch);
void loop_want_write(Watch *watch, bool wanted);
void loop_stop_reading(Watch *watch);
void loop_call_at(int64_t due_ns, void (*callback)(void *), void *argument);
_Noreturn void loop_run(void);
