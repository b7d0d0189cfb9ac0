"""What happens inside a trainer's process under `suresave run` or `install()`."""
