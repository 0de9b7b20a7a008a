"""What `make run` does: install a worker, serve it through tailrace, and show a request to try."""
