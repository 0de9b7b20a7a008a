"""Judges an answer from its bytes and their times. No I/O, no clock, and nothing else of ours."""
