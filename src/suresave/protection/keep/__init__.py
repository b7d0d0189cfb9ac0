"""`--keep`: which files a run has written, which are steps of one training, and which may go."""
