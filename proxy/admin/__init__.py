"""The admin port, and what an operator can ask of a running tailrace."""
