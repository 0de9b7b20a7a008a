"""The benchmark: `python -m tests.bench`. README.md beside this file has the method."""
