"""Helpers that the tests share. Nothing here imports the code under test, except `inprocess`."""
