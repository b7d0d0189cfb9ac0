"""A copy of a folder's checkpoints in a store, from which another machine can go on."""
