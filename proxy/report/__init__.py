"""Tells the operator what happened."""
