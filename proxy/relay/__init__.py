"""Moves bytes between the client and the worker."""
