"""Starts a trainer, supervises it, and ends as it did."""
