"""Verifying, inspecting, salvaging and exporting checkpoints. Nothing here imports torch."""
