#include "client.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/socket.h>

#include "chunked.h"
#include "connection.h"
#include "system.h"

typedef struct Client {
    Connection connection;
    Exchange *exchange; /* NULL while idle */
    void (*on_complete)(void);
    bool in_body, close_after, chunked;
    Chunked body;
    size_t plain_left; /* what is still to come of a body that has a Content-Length */
    LIST_ENTRY(Client) idle_link;
} Client;

static LIST_HEAD(, Client) idle_clients;

static void drop(Client *client) {
    connection_close(&client->connection);
    free(client);
}

static void complete(Client *client) {
    exchange_check_end(client->exchange);
    client->exchange = NULL;
    void (*on_complete)(void) = client->on_complete;
    if (client->close_after) drop(client);
    else LIST_INSERT_HEAD(&idle_clients, client, idle_link);
    /* Last, so that a request which begins now finds this connection idle. */
    on_complete();
}

static void read_plain_body(Client *client, const char *bytes, size_t length) {
    if (length > client->plain_left)
        fail("request %zu: the body is longer than its Content-Length", client->exchange->number);
    exchange_check_body(client->exchange, bytes, length, now_ns());
    client->plain_left -= length;
    if (client->plain_left == 0) complete(client);
}

static void read_chunked_body(Client *client, const char *cursor, const char *end) {
    int64_t arrived_ns = now_ns();
    while (cursor < end) {
        size_t length = chunked_next(&client->body, &cursor, end);
        exchange_check_body(client->exchange, cursor - length, length, arrived_ns);
    }
    if (client->body.state == CHUNK_BROKEN)
        fail("request %zu: the chunked framing is broken", client->exchange->number);
    if (client->body.state == CHUNK_DONE) complete(client);
}

static void read_body(Client *client, const char *cursor, const char *end) {
    if (client->chunked) read_chunked_body(client, cursor, end);
    else read_plain_body(client, cursor, end - cursor);
}

static void read_head(Client *client) {
    Connection *connection = &client->connection;
    size_t head_length = connection_head_length(connection);
    if (!head_length) return;
    const char *content_length = connection_header(connection, "content-length");
    client->chunked = connection_header_is(connection, "transfer-encoding", "chunked");
    if (strncmp(connection->kept, "HTTP/1.1 200", 12) != 0 || client->chunked == (*content_length != '\0'))
        fail("request %zu: expected a 200 with either chunks or a Content-Length, but got:\n%.1000s",
             client->exchange->number, connection->kept);
    client->plain_left = strtoull(content_length, NULL, 10);
    client->close_after =
        client->exchange->script->own_connection || connection_header_is(connection, "connection", "close");
    client->in_body = true;
    client->body = (Chunked){0};
    read_body(client, connection->kept + head_length, connection->kept + connection->kept_length);
}

static void on_readable(Watch *watch) {
    Client *client = (Client *)watch;
    const char *bytes;
    ssize_t length = connection_receive(&client->connection, &bytes);
    if (length == 0) return;
    if (!client->exchange) {
        if (length > 0) fail("bytes arrived after the end of a response");
        LIST_REMOVE(client, idle_link);
        drop(client);
    } else if (length < 0) {
        fail("request %zu: the connection broke after %zu body bytes", client->exchange->number,
             client->exchange->body_bytes);
    } else if (client->in_body) {
        read_body(client, bytes, bytes + length);
    } else {
        connection_keep(&client->connection, bytes, length);
        read_head(client);
    }
}

static void send_request(Watch *watch) {
    Client *client = (Client *)watch;
    connection_send(&client->connection, &client->exchange->script->request, client->exchange->id);
}

/* With loopback's 64 KiB segments the kernel would take megabytes for a client that does not read,
   and the proxy would have nothing to hold. */
static void narrow(int fd) {
    int segment = 1400, buffer = 4096;
    checked(setsockopt(fd, IPPROTO_TCP, TCP_MAXSEG, &segment, sizeof segment), "TCP_MAXSEG");
    checked(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &buffer, sizeof buffer), "SO_RCVBUF");
}

static Client *connect_client(int port, bool unread) {
    struct sockaddr_in address = loopback(port);
    int fd = checked(socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), "socket");
    if (unread) narrow(fd);
    if (connect(fd, (struct sockaddr *)&address, sizeof address) < 0 && errno != EINPROGRESS)
        fail("connect to port %d: %s", port, strerror(errno));
    Client *client = allocate(1, sizeof(Client));
    connection_open(&client->connection, fd, on_readable, send_request);
    if (unread) loop_stop_reading(&client->connection.watch);
    return client;
}

void client_send(int port, Exchange *exchange, void (*on_complete)(void)) {
    bool unread = exchange->script->unread;
    Client *client = unread || exchange->script->own_connection ? NULL : LIST_FIRST(&idle_clients);
    if (client) LIST_REMOVE(client, idle_link);
    else client = connect_client(port, unread);
    client->exchange = exchange;
    client->on_complete = on_complete;
    client->in_body = false;
    client->connection.kept_length = 0;
    send_request(&client->connection.watch);
}
