/* Decodes a chunked HTTP body, however it is split. A proxy is free to frame the bytes anew. */
#pragma once
#include <stddef.h>

typedef enum {
    CHUNK_SIZE_START,
    CHUNK_SIZE,
    CHUNK_SIZE_LF,
    CHUNK_DATA,
    CHUNK_DATA_CR,
    CHUNK_DATA_LF,
    CHUNK_LAST_CR,
    CHUNK_LAST_LF,
    CHUNK_DONE,
    CHUNK_BROKEN,
} ChunkState;

typedef struct {
    ChunkState state;
    size_t remaining;
} Chunked;

/* Moves *cursor past framing and one run of body bytes. Returns the length of that run, which ends at
   the new *cursor and may be empty. */
size_t chunked_next(Chunked *decoder, const char **cursor, const char *end);
