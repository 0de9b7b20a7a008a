"""Judges answers outside the relay, and explains the verdict."""
