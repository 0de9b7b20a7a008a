/* The fake worker: answers probes, and replays a script to each request, on the plan's ticks. */
#pragma once

/* Listens on a free loopback port, and returns it. */
int worker_listen(void);
