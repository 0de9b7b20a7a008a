/* What to send and when. ../plan.py writes the file and explains its fields. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define ID_LENGTH 16

/* The bytes of one write. */
typedef struct {
    char *bytes;
    size_t length;
    size_t event_start, event_length; /* what the client must get; may be empty, or lie past `length` */
    int64_t tick;
    size_t *id_offsets, id_count;
} Piece;

typedef struct {
    Piece request;
    Piece *response;
    size_t response_count;
    int64_t delay_ns;
    bool unread, own_connection;
} Script;

/* A fixed answer, for the probes that proxies send. */
typedef struct {
    Piece prefix, response;
} Route;

typedef struct {
    size_t request_count, at_once;
    int64_t spacing_ns, tick_ns, window_start_ns, window_ns, deadline_ns;
    bool count_only, in_step;
    Piece id_label;
    Route *routes;
    size_t route_count;
    Script *scripts;
    size_t script_count;
} Plan;

extern Plan plan; /* the one being run */

Plan plan_load(const char *path);

/* Writes a request's id into the piece. Requests share pieces, so stamp just before each use. */
void piece_stamp(Piece *piece, const char *id);
