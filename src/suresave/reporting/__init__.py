"""What a run's events tell its owner: for `status`, and in notifications."""
