/* Measures CPU time and delays over the window, and prints them. */
#pragma once
#include <stdint.h>
#include <sys/types.h>

typedef enum {
    EVENT_DELAY,   /* from the worker's write to the client's read of the event's last byte */
    FIRST_BYTE,    /* from the start of a request to the first byte of its body */
    SEND_LATENESS, /* how far the worker ran behind its schedule */
    SERIES_COUNT,
} SeriesName;

void meter_reset(void);
void meter_watch_process(pid_t pid);
void meter_open_window(void);
void meter_close_window(void);

/* Always counted; the value is kept only while the window is open. */
void meter_record(SeriesName name, int64_t duration_ns);

/* One line of JSON on stdout. */
void meter_print(size_t blocked_responses);
