#include "connection.h"

#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "system.h"

#define MAX_KEPT_BYTES (256u << 20)

struct sockaddr_in loopback(int port) {
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

void connection_open(Connection *connection, int fd, void (*on_readable)(Watch *),
                     void (*on_writable)(Watch *)) {
    int on = 1;
    checked(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on), "TCP_NODELAY");
    *connection = (Connection){.watch = {.fd = fd, .on_readable = on_readable, .on_writable = on_writable}};
    loop_add(&connection->watch);
}

void connection_close(Connection *connection) {
    close(connection->watch.fd);
    free(connection->kept);
}

bool connection_send(Connection *connection, Piece *piece, const char *id) {
    piece_stamp(piece, id);
    size_t done = connection->piece_sent;
    /* A broken connection counts as a full one here: it turns readable, and the reader reports it. */
    ssize_t sent = send(connection->watch.fd, piece->bytes + done, piece->length - done, MSG_NOSIGNAL);
    if (sent > 0) done += sent;
    bool whole = done == piece->length;
    connection->piece_sent = whole ? 0 : done;
    loop_want_write(&connection->watch, !whole);
    return whole;
}

ssize_t connection_receive(Connection *connection, const char **bytes) {
    static char buffer[256 << 10];
    *bytes = buffer;
    ssize_t length = recv(connection->watch.fd, buffer, sizeof buffer, 0);
    if (length < 0 && errno == EAGAIN) return 0;
    return length > 0 ? length : -1;
}

void connection_keep(Connection *connection, const char *bytes, size_t length) {
    size_t total = connection->kept_length + length;
    if (total > MAX_KEPT_BYTES) fail("a head or a request passed %u MiB", MAX_KEPT_BYTES >> 20);
    if (total >= connection->kept_capacity) {
        connection->kept_capacity = 2 * total + 1;
        connection->kept = resize(connection->kept, connection->kept_capacity);
    }
    memcpy(connection->kept + connection->kept_length, bytes, length);
    connection->kept[total] = '\0';
    connection->kept_length = total;
}

size_t connection_head_length(const Connection *connection) {
    const char *end = strstr(connection->kept, "\r\n\r\n");
    return end ? end + 4 - connection->kept : 0;
}

const char *connection_header(const Connection *connection, const char *name) {
    size_t length = strlen(name);
    for (const char *line = connection->kept; *(line = strstr(line, "\r\n") + 2) != '\r';) {
        if (strncasecmp(line, name, length) != 0 || line[length] != ':') continue;
        const char *value = line + length + 1;
        return value + strspn(value, " \t");
    }
    return "";
}

bool connection_header_is(const Connection *connection, const char *name, const char *value) {
    return strncasecmp(connection_header(connection, name), value, strlen(value)) == 0;
}
