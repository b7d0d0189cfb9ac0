"""What runs first in a trainer's Python, also in one that is old or lacks suresave."""
