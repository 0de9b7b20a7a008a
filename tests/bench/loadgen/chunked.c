#include "chunked.h"

#include <ctype.h>

static ChunkState expect(char byte, char wanted, ChunkState next) {
    return byte == wanted ? next : CHUNK_BROKEN;
}

static ChunkState after_framing_byte(Chunked *decoder, unsigned char byte) {
    switch (decoder->state) {
    case CHUNK_SIZE_START:
    case CHUNK_SIZE:
        if (isxdigit(byte)) {
            int digit = isdigit(byte) ? byte - '0' : tolower(byte) - 'a' + 10;
            decoder->remaining = decoder->remaining * 16 + digit;
            return CHUNK_SIZE;
        }
        return decoder->state == CHUNK_SIZE ? expect(byte, '\r', CHUNK_SIZE_LF) : CHUNK_BROKEN;
    case CHUNK_SIZE_LF: return expect(byte, '\n', decoder->remaining ? CHUNK_DATA : CHUNK_LAST_CR);
    case CHUNK_DATA_CR: return expect(byte, '\r', CHUNK_DATA_LF);
    case CHUNK_DATA_LF: return expect(byte, '\n', CHUNK_SIZE_START);
    case CHUNK_LAST_CR: return expect(byte, '\r', CHUNK_LAST_LF);
    case CHUNK_LAST_LF: return expect(byte, '\n', CHUNK_DONE);
    default: return CHUNK_BROKEN;
    }
}

size_t chunked_next(Chunked *decoder, const char **cursor, const char *end) {
    while (*cursor < end && decoder->state != CHUNK_DATA)
        decoder->state = after_framing_byte(decoder, *(*cursor)++);
    if (decoder->state != CHUNK_DATA) return 0;

    size_t available = end - *cursor;
    size_t length = available < decoder->remaining ? available : decoder->remaining;
    *cursor += length;
    decoder->remaining -= length;
    if (decoder->remaining == 0) decoder->state = CHUNK_DATA_CR;
    return length;
}
