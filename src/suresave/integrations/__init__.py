"""Entry points that other programs import by name, so they never move."""
