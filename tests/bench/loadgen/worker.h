/* The fake worker: answers probes, and replays a script to each request, on the plan's ticks. */
#pragma once
#include <stddef.h>

/* Listens on a free loopback port, and returns it. */
int worker_listen(void);

/* How many responses wait for the proxy to take more. */
size_t worker_blocked(void);
