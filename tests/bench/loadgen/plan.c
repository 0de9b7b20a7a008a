#include "plan.h"

#include <stdio.h>
#include <string.h>

#include "system.h"

Plan plan;

static void read_exactly(FILE *file, void *into, size_t length) {
    if (fread(into, 1, length, file) != length) fail("the plan file is cut short");
}

static int64_t read_number(FILE *file) {
    int64_t number;
    read_exactly(file, &number, sizeof number);
    return number;
}

static Piece read_piece(FILE *file) {
    Piece piece;
    size_t stored_length = read_number(file);
    piece.length = read_number(file);
    piece.event_start = read_number(file);
    piece.event_length = read_number(file);
    piece.tick = read_number(file);
    piece.id_count = read_number(file);
    piece.id_offsets = allocate(piece.id_count, sizeof(size_t));
    for (size_t i = 0; i < piece.id_count; i++) piece.id_offsets[i] = read_number(file);
    piece.bytes = allocate(stored_length, 1);
    read_exactly(file, piece.bytes, stored_length);
    return piece;
}

static Script read_script(FILE *file) {
    Script script;
    script.delay_ns = read_number(file);
    script.unread = read_number(file);
    script.own_connection = read_number(file);
    script.request = read_piece(file);
    script.response_count = read_number(file);
    script.response = allocate(script.response_count, sizeof(Piece));
    for (size_t i = 0; i < script.response_count; i++) script.response[i] = read_piece(file);
    return script;
}

Plan plan_load(const char *path) {
    Plan plan;
    FILE *file = fopen(path, "rb");
    if (!file) fail("cannot open the plan file %s", path);
    plan.request_count = read_number(file);
    plan.at_once = read_number(file);
    plan.spacing_ns = read_number(file);
    plan.tick_ns = read_number(file);
    plan.window_start_ns = read_number(file);
    plan.window_ns = read_number(file);
    plan.deadline_ns = read_number(file);
    plan.count_only = read_number(file);
    plan.in_step = read_number(file);
    plan.id_label = read_piece(file);

    plan.route_count = read_number(file);
    plan.routes = allocate(plan.route_count, sizeof(Route));
    for (size_t i = 0; i < plan.route_count; i++) {
        plan.routes[i].prefix = read_piece(file);
        plan.routes[i].response = read_piece(file);
    }

    plan.script_count = read_number(file);
    plan.scripts = allocate(plan.script_count, sizeof(Script));
    for (size_t i = 0; i < plan.script_count; i++) plan.scripts[i] = read_script(file);
    fclose(file);
    return plan;
}

void piece_stamp(Piece *piece, const char *id) {
    for (size_t i = 0; i < piece->id_count; i++) memcpy(piece->bytes + piece->id_offsets[i], id, ID_LENGTH);
}
