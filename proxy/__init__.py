"""tailrace: the sidecar between nginx and one vLLM worker."""
