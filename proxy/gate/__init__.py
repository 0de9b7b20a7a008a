"""Decides whether a request may go in."""
