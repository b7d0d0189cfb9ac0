"""The Checkpointer: when to save, what to keep, and how to resume bit for bit."""
