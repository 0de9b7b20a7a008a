#include "worker.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#include "connection.h"
#include "exchange.h"
#include "meter.h"
#include "system.h"

typedef struct {
    Connection connection;
    Exchange *exchange;  /* NULL for a probe */
    Piece *next, *end;   /* what is left of the response; equal between requests */
    int64_t tick_zero_ns;
    bool close_after;
} Replay;

static size_t blocked;

size_t worker_blocked(void) { return blocked; }

static void drop(Replay *replay) {
    connection_close(&replay->connection);
    free(replay);
}

static void send_due_pieces(void *argument) {
    Replay *replay = argument;
    Exchange *exchange = replay->exchange;
    for (; replay->next < replay->end; replay->next++) {
        if (exchange && !replay->connection.watch.wants_write) {
            int64_t now = now_ns(), due = replay->tick_zero_ns + replay->next->tick * plan.tick_ns;
            if (due > now) {
                loop_call_at(due, send_due_pieces, replay);
                return;
            }
            if (replay->next->tick > 0) meter_record(SEND_LATENESS, now - due);
            exchange->sent_ns[replay->next - exchange->script->response] = now;
        }
        blocked -= replay->connection.watch.wants_write;
        bool whole = connection_send(&replay->connection, replay->next, exchange ? exchange->id : NULL);
        blocked += !whole;
        if (!whole) return;
    }
    replay->exchange = NULL;
    if (replay->close_after) drop(replay);
}

static void on_writable(Watch *watch) { send_due_pieces(watch); }

static bool choose_script(Replay *replay, const char *id) {
    Exchange *exchange = exchange_find(id);
    if (!exchange) fail("the worker got a request with an unknown id");
    /* A router may also send the prompt to another route, to have it tokenized. */
    const char *request = exchange->script->request.bytes;
    if (strncmp(replay->connection.kept, request, strcspn(request, "\r")) != 0) return false;
    if (exchange->sent_ns) fail("request %zu: it reached the worker twice", exchange->number);
    if (exchange->script->unread) {
        int size = 16384;
        checked(setsockopt(replay->connection.watch.fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size), "SO_SNDBUF");
    }
    exchange->sent_ns = allocate(exchange->script->response_count, sizeof(int64_t));
    replay->exchange = exchange;
    replay->next = exchange->script->response;
    replay->end = replay->next + exchange->script->response_count;
    /* A request that arrives late slips by whole ticks, so the streams keep their planned phases
       whatever the proxy does. Bunched events are cheaper to relay. */
    int64_t now = now_ns();
    replay->tick_zero_ns = now - (now - exchange->planned_ns) % plan.tick_ns;
    if (plan.in_step) replay->tick_zero_ns = exchange->planned_ns;
    return true;
}

static void choose_route(Replay *replay) {
    for (Route *route = plan.routes; route < plan.routes + plan.route_count; route++) {
        if (strncmp(replay->connection.kept, route->prefix.bytes, route->prefix.length) != 0) continue;
        replay->next = &route->response;
        replay->end = replay->next + 1;
        return;
    }
    fail("the plan has no answer to: %.60s", replay->connection.kept);
}

static void answer_if_whole(Replay *replay) {
    Connection *connection = &replay->connection;
    size_t head_length = connection_head_length(connection);
    if (!head_length) return;
    if (*connection_header(connection, "transfer-encoding")) fail("the worker reads no chunked request");
    size_t body_length = strtoull(connection_header(connection, "content-length"), NULL, 10);
    if (connection->kept_length < head_length + body_length) return;

    const char *label =
        memmem(connection->kept + head_length, body_length, plan.id_label.bytes, plan.id_label.length);
    if (!label || !choose_script(replay, label + plan.id_label.length)) choose_route(replay);
    replay->close_after = connection_header_is(connection, "connection", "close");
    connection->kept_length = 0;
    send_due_pieces(replay);
}

static void on_readable(Watch *watch) {
    Replay *replay = (Replay *)watch;
    const char *bytes;
    ssize_t length = connection_receive(&replay->connection, &bytes);
    if (length == 0) return;
    if (replay->exchange)
        fail("request %zu: the proxy %s before the worker had finished", replay->exchange->number,
             length < 0 ? "hung up" : "sent more");
    if (length < 0) {
        blocked -= watch->wants_write;
        drop(replay);
        return;
    }
    connection_keep(&replay->connection, bytes, length);
    answer_if_whole(replay);
}

static void on_connection(Watch *listener) {
    int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK);
    if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return;
    Replay *replay = allocate(1, sizeof(Replay));
    connection_open(&replay->connection, checked(fd, "accept"), on_readable, on_writable);
}

int worker_listen(void) {
    static Watch listener = {.on_readable = on_connection};
    struct sockaddr_in address = loopback(0);
    socklen_t size = sizeof address;
    listener.fd = checked(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");
    checked(bind(listener.fd, (struct sockaddr *)&address, size), "bind");
    checked(listen(listener.fd, SOMAXCONN), "listen");
    checked(getsockname(listener.fd, (struct sockaddr *)&address, &size), "getsockname");
    loop_add(&listener);
    return ntohs(address.sin_port);
}
