/* Clocks, memory and the one way to fail. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#define NS_PER_S 1000000000
#define NEVER INT64_MAX

/* Any fault spoils the measurement, so it ends the run: one line on stderr, exit status 1. */
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
int checked(int result, const char *call);

void *allocate(size_t count, size_t size); /* zeroed */
void *resize(void *memory, size_t bytes);

int64_t clock_ns(clockid_t clock);
int64_t now_ns(void);
