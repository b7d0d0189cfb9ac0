"""The catalogue of causes. An id is permanent once released: programs branch on it."""

from typing import Literal

Cause = Literal[
    # Storage
    "disk-full",
    "quota-exceeded",
    "file-too-large",
    "permission-denied",
    "bad-path",
    "file-locked",
    "rename-refused",
    "link-unsupported",
    "temp-staging",
    "storage-lost",
    # Memory
    "host-memory",
    "device-memory",
    # State
    "unpicklable",
    "shared-tensors",
    "hollow-tensor",
    "optimizer-state",
    "non-finite",
    "steps-skipped",
    # Ranks
    "rank-race",
    "rank-hang",
    # Files
    "truncated-file",
    "corrupt-file",
    "incomplete-directory",
    "not-a-checkpoint",
    "weights-only",
    "key-mismatch",
    # None of these
    "unclassified",
]

# Each completes a sentence such as "Cannot save last.pt: ...".
SUMMARIES: dict[Cause, str] = {
    "disk-full": "the disk is full",
    "quota-exceeded": "the disk quota is used up",
    "file-too-large": "the file is larger than the file system or a limit allows",
    "permission-denied": "permission is denied",
    "bad-path": "the path is not usable",
    "file-locked": "another program has the file open",
    "rename-refused": "the file system refuses to rename the file into place",
    "link-unsupported": "the file system has no links",
    "temp-staging": "the file was staged in a temporary folder that could not take it",
    "storage-lost": "the storage failed or went away",
    "host-memory": "the machine is out of memory",
    "device-memory": "the GPU is out of memory",
    "unpicklable": "a value cannot be pickled",
    "shared-tensors": "tensors share memory in a way that the format cannot hold",
    "hollow-tensor": "a tensor has no data behind it",
    "optimizer-state": "the optimizer's state does not fit the checkpoint's layout",
    "non-finite": "the values are NaN or infinite",
    "steps-skipped": "the optimizer's updates are being skipped",
    "rank-race": "several ranks changed the same path at once",
    "rank-hang": "ranks are waiting for each other",
    "truncated-file": "the file is cut short",
    "corrupt-file": "the file is damaged",
    "incomplete-directory": "the checkpoint's folder is incomplete",
    "not-a-checkpoint": "the file is not a checkpoint",
    "weights-only": "the file holds objects that weights_only=True refuses",
    "key-mismatch": "the checkpoint does not fit the model",
    "unclassified": "an unexpected error occurred",
}
