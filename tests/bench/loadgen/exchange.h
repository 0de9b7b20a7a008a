/* One request as both ends see it: what the worker has sent, and how much of it the client has had. */
#pragma once
#include "plan.h"

typedef struct {
    size_t number;
    char id[ID_LENGTH + 1];
    Script *script;
    int64_t planned_ns, begun_ns;
    int64_t *sent_ns; /* when the worker began to write each piece; NULL until it has the request */
    size_t expected_piece, expected_offset, body_bytes;
    size_t counted_events; /* these two serve a plan that only counts */
    char last_byte;
} Exchange;

void exchange_start_run(void);

Exchange *exchange_begin(size_t number, int64_t planned_ns);

/* The open exchange with this id, or NULL. */
Exchange *exchange_find(const char *id);

/* Each fails the run unless the client has had exactly what the worker sent. */
void exchange_check_body(Exchange *exchange, const char *bytes, size_t length, int64_t arrived_ns);
void exchange_check_end(Exchange *exchange);
