#include "exchange.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "meter.h"
#include "system.h"

static Exchange *exchanges;
static unsigned begun_ever;

/* The last run's exchanges are not freed: the unread ones among them are still open. */
void exchange_start_run(void) { exchanges = allocate(plan.request_count, sizeof(Exchange)); }

Exchange *exchange_begin(size_t number, int64_t planned_ns) {
    Exchange *exchange = &exchanges[number];
    *exchange = (Exchange){.number = number,
                           .script = &plan.scripts[number % plan.script_count],
                           .planned_ns = planned_ns,
                           .begun_ns = now_ns()};
    /* The first half only makes ids differ from their first digit on, as real ones do. */
    snprintf(exchange->id, sizeof exchange->id, "%08x%08x", ++begun_ever * 2654435761u,
             (unsigned)number);
    return exchange;
}

Exchange *exchange_find(const char *id) {
    unsigned number;
    char digits[ID_LENGTH + 1] = {0};
    memcpy(digits, id, strnlen(id, ID_LENGTH));
    if (!exchanges || sscanf(digits, "%*8x%8x", &number) != 1 || number >= plan.request_count) return NULL;
    return strcmp(exchanges[number].id, digits) == 0 ? &exchanges[number] : NULL;
}

/* The piece that holds the next body byte, or NULL after the last. */
static Piece *expected(Exchange *exchange) {
    for (; exchange->expected_piece < exchange->script->response_count; exchange->expected_piece++) {
        Piece *piece = &exchange->script->response[exchange->expected_piece];
        if (piece->event_length) return piece;
    }
    return NULL;
}

static void compare(const Exchange *exchange, const char *sent, const char *got, size_t length) {
    if (memcmp(sent, got, length) == 0) return;
    size_t at = 0;
    while (sent[at] == got[at]) at++;
    fail("request %zu: body byte %zu is 0x%02hhx, but the worker sent 0x%02hhx", exchange->number,
         exchange->body_bytes + at, got[at], sent[at]);
}

/* Re-encoded events cannot be paired with the worker's, so they have a count but no delay. */
static void count_events(Exchange *exchange, const char *bytes, size_t length) {
    for (size_t i = 0; i < length; exchange->last_byte = bytes[i++]) {
        if (bytes[i] != '\n' || exchange->last_byte != '\n') continue;
        exchange->counted_events++;
        meter_record(EVENT_DELAY, 0);
    }
    exchange->body_bytes += length;
}

void exchange_check_body(Exchange *exchange, const char *bytes, size_t length, int64_t arrived_ns) {
    if (plan.count_only) {
        count_events(exchange, bytes, length);
        return;
    }
    while (length) {
        Piece *piece = expected(exchange);
        int64_t sent_ns = piece && exchange->sent_ns ? exchange->sent_ns[exchange->expected_piece] : 0;
        if (!sent_ns)
            fail("request %zu: body byte %zu was never sent by the worker", exchange->number,
                 exchange->body_bytes);

        size_t missing = piece->event_length - exchange->expected_offset;
        size_t taken = length < missing ? length : missing;
        piece_stamp(piece, exchange->id);
        compare(exchange, piece->bytes + piece->event_start + exchange->expected_offset, bytes, taken);
        if (exchange->body_bytes == 0) meter_record(FIRST_BYTE, arrived_ns - exchange->begun_ns);
        bytes += taken;
        length -= taken;
        exchange->body_bytes += taken;
        exchange->expected_offset += taken;
        if (taken < missing) return;

        meter_record(EVENT_DELAY, arrived_ns - sent_ns);
        exchange->expected_piece++;
        exchange->expected_offset = 0;
    }
}

void exchange_check_end(Exchange *exchange) {
    for (size_t i = 0; i < exchange->counted_events && expected(exchange); i++) exchange->expected_piece++;
    if (expected(exchange))
        fail("request %zu: the body ended early, after %zu bytes", exchange->number, exchange->body_bytes);
    free(exchange->sent_ns);
    exchange->sent_ns = NULL;
    exchange->id[0] = '\0';
}
