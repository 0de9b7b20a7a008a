/* The clients: each request takes an idle connection or opens one, and its response is checked. */
#pragma once
#include "exchange.h"

void client_send(int port, Exchange *exchange, void (*on_complete)(void));
