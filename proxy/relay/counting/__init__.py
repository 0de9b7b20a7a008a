"""COUNT_TOKENS: asks the worker for usage on every stream, and hides it from clients that did not ask."""
