/* A non-blocking loopback TCP connection, as the clients and the worker both use it. */
#pragma once
#include <netinet/in.h>
#include <sys/types.h>

#include "loop.h"
#include "plan.h"

typedef struct {
    Watch watch;
    size_t piece_sent; /* how much of the current piece has been written */
    char *kept;        /* input held until a head or a request is whole; ends in NUL */
    size_t kept_length, kept_capacity;
} Connection;

struct sockaddr_in loopback(int port);
void connection_open(Connection *connection, int fd, void (*on_readable)(Watch *),
                     void (*on_writable)(Watch *));
void connection_close(Connection *connection);

/* True once the whole piece is written. Otherwise call again from on_writable. */
bool connection_send(Connection *connection, Piece *piece, const char *id);

/* Reads into a buffer that all connections share. Returns -1 once the other side has gone. */
ssize_t connection_receive(Connection *connection, const char **bytes);

void connection_keep(Connection *connection, const char *bytes, size_t length);

/* The length of the HTTP head in the kept input, or 0 while it is not whole. */
size_t connection_head_length(const Connection *connection);

/* The value of a header in the kept head, running on to the end of the input; "" when it is absent. */
const char *connection_header(const Connection *connection, const char *name);
bool connection_header_is(const Connection *connection, const char *name, const char *value);
