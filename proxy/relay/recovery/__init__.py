"""RECOVER: gives a request a second attempt when its worker is lost."""
