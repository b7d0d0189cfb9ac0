"""What a file really is, from its first bytes."""

import struct
from typing import Literal

from suresave import phrasing
from suresave.errors import BadFileError, TruncatedFileError
from suresave.formats import zipspec

Format = Literal["zip", "legacy", "tar", "safetensors"]

HEADER_SIZE = struct.Struct("<Q")  # with which a safetensors file starts
HEAD_BYTES = 4096
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_LEGACY_MAGIC_SPELLINGS = (_LEGACY_MAGIC.to_bytes(10, "little"), str(_LEGACY_MAGIC).encode())
_LEGACY_START = b"\x80\x02\x8a\x0a" + _LEGACY_MAGIC_SPELLINGS[0]
_FOREIGN_STARTS = {
    b"\x1f\x8b": "gzip-compressed. Unpack it first",
    b"BZh": "bzip2-compressed. Unpack it first",
    b"\xfd7zXZ": "xz-compressed. Unpack it first",
    b"\x28\xb5\x2f\xfd": "zstd-compressed. Unpack it first",
    b"7z\xbc\xaf": "a 7-Zip archive. Unpack it first",
    b"Rar!": "a RAR archive. Unpack it first",
    b"\x93NUMPY": "a NumPy array. Read it with numpy.load",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF model",
}


def identify(head: bytes, nbytes: int) -> Format:
    """The format of a file of `nbytes` that starts with `head`. Raises what else it is."""
    if head.startswith(zipspec.LOCAL_SIGNATURE):
        return "zip"
    if any(spelling in head[:32] for spelling in _LEGACY_MAGIC_SPELLINGS):
        return "legacy"
    if head[257:262] == b"ustar":
        return "tar"
    if head[8:9] == b"{" and 2 <= HEADER_SIZE.unpack_from(head)[0] < 1 << 32:
        return "safetensors"
    raise _what_it_is(head, nbytes)


def is_torch_archive(head: bytes) -> bool:
    """Whether bytes start as torch.save starts them: with the record of the pickle."""
    if not head.startswith(zipspec.LOCAL_SIGNATURE) or len(head) < zipspec.LOCAL.size:
        return False
    name_bytes = zipspec.LOCAL.unpack_from(head)[-2]
    return head[zipspec.LOCAL.size :][:name_bytes].endswith(b"/data.pkl")


def _what_it_is(head: bytes, nbytes: int) -> BadFileError:
    if not head:
        return TruncatedFileError(
            "truncated-file",
            "It is empty (0 bytes): the save or download that made it ended before any data "
            "was written. Use an earlier checkpoint.",
        )
    is_header_size = 4 <= len(head) <= HEADER_SIZE.size and any(head) and not any(head[3:])
    if is_header_size or zipspec.LOCAL_SIGNATURE.startswith(head) or _LEGACY_START.startswith(head):
        return TruncatedFileError(
            "truncated-file", f"It ends after {phrasing.size(nbytes)}. Use an earlier checkpoint."
        )
    if not any(head):
        return BadFileError(
            "corrupt-file",
            f"It starts with nothing but zeros ({phrasing.size(nbytes)} in all). A power cut or "
            "an unfinished download leaves such a file. Use an earlier checkpoint.",
        )
    return BadFileError("not-a-checkpoint", f"It is {_foreign_kind(head)}.")


def _foreign_kind(head: bytes) -> str:
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"version https://git-lfs"):
        return "a Git LFS pointer, not the data. Run `git lfs pull` in its repository"
    if text.startswith(b"<") and any(
        tag in text for tag in (b"<!doctype html", b"<html", b"<body")
    ):
        return (
            "an HTML page: a download saved a web page, such as a login or an error, in its place"
        )
    for start, kind in _FOREIGN_STARTS.items():
        if head.startswith(start):
            return kind
    if head[:1] == b"\x80" and head[1:2] in (b"\x02", b"\x03", b"\x04", b"\x05"):
        return "a plain pickle, which torch.save did not write"
    if all(byte >= 32 or byte in b"\t\r\n" for byte in head):
        first_line = head.strip().partition(b"\n")[0][:60].decode(errors="replace").strip()
        return f"text that starts with {first_line!r}"
    return f"in no format that torch reads: it starts with the bytes {head[:8].hex(' ')}"
