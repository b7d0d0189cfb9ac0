"""What to keep, whether it will fit, and whether a run is sound: decisions, with little I/O."""
