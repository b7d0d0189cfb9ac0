"""Places that hold files by name: a folder, S3, and whatever fsspec reaches."""
