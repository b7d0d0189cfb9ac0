"""S3 and the stores that speak its protocol."""

import errno
import http.client
import itertools
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

import botocore.exceptions
from zlib_ng.zlib_ng import crc32

from suresave.storage.buffers import CHUNK_BYTES
from suresave.storage.pipeline import Contents, gather
from suresave.storage.retries import Result
from suresave.storage.stores.redaction import without_secrets
from suresave.storage.stores.s3_client import Damaged, Refused, Request, once, persistently
from suresave.storage.stores.s3_parts import Body, Parts, SourceChanged, part_bytes_for
from suresave.storage.stores.store import Store, Stored, failure
from suresave.storage.workers import for_each_index, in_time

_TOKEN = "suresave-token"  # in an object's metadata: by it a writer knows its own
_LARGEST_PART_BYTES = 5 << 30
_COPY_PART_BYTES = 64 << 20  # one request may copy 5 GB, but is silent for all that time
_COPY_THREADS = 8
_READ_BYTES = 1 << 20  # of which a broken connection leaves no count
_ABORT_SECONDS = 3


class _NoPartCopies(Exception):
    """rclone takes the request for an empty part."""


class S3Store(Store):
    def __init__(self, url: str) -> None:
        self.shown = without_secrets(url).rstrip("/")
        if without_secrets(url) != url:
            advice = "Leave them out, and set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            raise failure(errno.EINVAL, f"The URL {self.shown} holds credentials.\n{advice}")
        self._bucket, _, prefix = url.partition("://")[2].rstrip("/").partition("/")
        if not re.fullmatch(r"[\w.:-]+", self._bucket, re.ASCII):
            raise failure(errno.EINVAL, f"{url} names no bucket.\nWrite s3://BUCKET/FOLDER.")
        self._prefix = prefix and f"{prefix}/"
        self._takes_crc = True

    def stat(self, key: str) -> Stored | None:
        with self._explained(key):
            reply = self._head(key)
        return reply and Stored(key, reply["ContentLength"], _version(reply))

    def list(self, folder: str = "") -> Iterator[Stored]:
        prefix = self._prefix + (folder and f"{self._checked(folder.rstrip('/'))}/")
        page, skipped = {"Bucket": self._bucket, "Prefix": prefix}, len(self._prefix)

        def next_page(s3: Any) -> Any:
            reply = s3.list_objects_v2(**page)
            entries = reply.get("Contents", [])
            found = [
                Stored(each["Key"][skipped:], each["Size"], _version(each)) for each in entries
            ]
            return found, reply["IsTruncated"] and reply["NextContinuationToken"]

        while True:
            with self._explained(folder):
                found, page["ContinuationToken"] = persistently(next_page)
            yield from (each for each in found if each.key[-1:] not in "/")  # no folder's mark
            if not page["ContinuationToken"]:
                return

    def read_into(self, stored: Stored, offset: int, *views: memoryview) -> None:
        at, stop = self._at(stored.key), offset + sum(map(len, views))
        left = deque(filter(None, views))

        def read_the_rest(s3: Any) -> None:
            nonlocal offset
            pin = {"IfMatch": f'"{stored.version}"'} if stored.version else {}
            reply = s3.get_object(**at, Range=f"bytes={offset}-{stop - 1}", **pin)
            try:
                if _version(reply) != stored.version:
                    raise self._changed(stored.key)
                if reply["ContentLength"] != stop - offset:
                    raise failure(errno.EIO, f"{self._name(stored.key)} does not give that range.")
                while left:
                    count = _receive(reply["Body"], left[0][:_READ_BYTES])
                    offset += count
                    if rest := left.popleft()[count:]:
                        left.appendleft(rest)
                reply["Body"]._raw_stream.release_conn()
            finally:
                reply["Body"].close()

        if left:
            with self._explained(stored.key, if_unmet=self._changed):
                persistently(read_the_rest, lambda: offset)

    def put(self, key: str, contents: Contents, *, exclusive: bool = False) -> None:
        if part_bytes_for(contents.nbytes) > _LARGEST_PART_BYTES:
            raise failure(errno.EFBIG, f"{self._name(key)} is too large for S3.\nSave in shards.")
        condition = {"IfNoneMatch": "*"} if exclusive else {}
        with self._explained(key, if_unmet=self._taken):
            if contents.nbytes <= CHUNK_BYTES:
                return self._put_whole(key, memoryview(gather(contents)), condition)
            refill, with_crc = True, self._takes_crc
            while True:
                try:
                    self._put_parts(key, Parts(contents, refill=refill), condition, with_crc)
                    self._takes_crc = with_crc
                    return None
                except SourceChanged:  # as by another thread's training, which stock torch allows
                    if not (refill and contents.hold()):
                        raise
                    refill = False
                except Refused as refused:
                    if not (with_crc and refused.is_not_understood and contents.hold()):
                        raise
                    with_crc = False

    def copy(self, source: str, target: str) -> None:
        if (stored := self.stat(source)) is None:
            raise self._missing(source)
        at, nbytes = self._at(target), stored.nbytes
        step = max(_COPY_PART_BYTES, part_bytes_for(nbytes))
        at_once = min(nbytes, step * _COPY_THREADS)
        origin: dict[str, Any] = {"CopySource": self._at(source), "WorkBytes": at_once}
        if stored.version:
            origin["CopySourceIfMatch"] = f'"{stored.version}"'

        def copy_parts(upload: dict[str, str], done: dict[int, Any]) -> None:
            def copy_part(index: int) -> None:
                span = f"bytes={index * step}-{min(index * step + step, nbytes) - 1}"
                part = upload | origin | {"PartNumber": index + 1, "CopySourceRange": span}
                reply = persistently(lambda s3: s3.upload_part_copy(**part), done.__len__)
                if not (etag := reply.get("CopyPartResult", {}).get("ETag")):
                    raise _NoPartCopies
                done[index + 1] = {"ETag": etag}

            for_each_index(-(-nbytes // step), copy_part, _COPY_THREADS)

        with (
            suppress(_NoPartCopies),
            self._explained(target, lambda _: self._changed(source)),
        ):
            try:
                if nbytes > step:
                    return self._upload(target, nbytes, copy_parts, {}, {})
                mark = _new_mark()
                copy = at | origin | mark | {"MetadataDirective": "REPLACE"}
                return self._commit(target, mark, lambda s3: s3.copy_object(**copy))
            except Refused as refused:
                if refused.code == "NoSuchKey":
                    raise self._missing(source) from None
                if not refused.is_not_understood:
                    raise
        return self._copy_through_here(stored, target)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._explained(key):
            persistently(lambda s3: s3.delete_object(**self._at(key)))

    def sweep(self, key: str) -> None:
        with self._explained(key):
            for upload_id in _uploads_to(at := self._at(key)):
                _abort(at | {"UploadId": upload_id})

    def _put_whole(self, key: str, data: memoryview, condition: dict[str, str]) -> None:
        mark, body = _new_mark(), Body(len(data), crc32(data), lambda: iter([data]))
        put = self._at(key) | mark | body.checksum(with_crc=False)

        def request(s3: Any) -> None:
            if not _is_intact(s3.put_object(**put, **condition, Body=body.seek(0)), body):
                condition.clear()  # what is there now is ours
                raise Damaged

        self._commit(key, mark, request, lambda reply: _is_intact(reply, body))

    def _put_parts(self, key: str, parts: Parts, condition: dict[str, str], with_crc: bool) -> None:
        def send_all(upload: dict[str, str], done: dict[int, Any]) -> None:
            def send(number: int, body: Body) -> None:
                checksum, tries = body.checksum(with_crc), itertools.count()

                def request(s3: Any) -> None:
                    if next(tries):  # which may be why the store has refused it
                        body.require_unchanged()
                    with parts.connection():
                        part = upload | checksum | {"PartNumber": number, "Body": body.seek(0)}
                        reply = s3.upload_part(**part)
                    # A store that knows this checksum sends it back.
                    is_checked = with_crc and checksum.items() <= reply.items()
                    if not (is_checked or _is_intact(reply, body)):
                        raise Damaged
                    done[number] = {"ETag": reply["ETag"], **(checksum if with_crc else {})}

                persistently(request, progress=done.__len__)

            parts.run(send)

        options = {"ChecksumAlgorithm": "CRC32"} if with_crc else {}
        self._upload(key, parts.nbytes, send_all, options, condition)

    def _upload(
        self,
        key: str,
        nbytes: int,
        send_all: Callable[[dict[str, str], dict[int, Any]], None],
        options: dict[str, str],
        condition: dict[str, str],
    ) -> None:
        """In parts. `send_all` is given what names the upload, and enters each part's receipt."""
        at, mark, done = self._at(key), _new_mark(), dict[int, Any]()
        tries: deque[float] = deque()

        def begin(s3: Any) -> Any:
            tries.append(time.monotonic())
            return s3.create_multipart_upload(**at, **mark, **options)["UploadId"]

        upload, twins = at | {"UploadId": persistently(begin)}, []
        try:
            if len(tries) > 1:
                twins = _twins_of(at, upload["UploadId"], time.monotonic() - tries[0])
            send_all(upload, done)
            parts = [{"PartNumber": number, **done[number]} for number in sorted(done)]
            end = upload | condition | {"MultipartUpload": {"Parts": parts}, "WorkBytes": nbytes}
            self._commit(key, mark, lambda s3: s3.complete_multipart_upload(**end))
        except BaseException:
            _briefly(lambda: _abort(upload))
            raise
        finally:
            for twin in twins:
                _briefly(partial(_abort, at | {"UploadId": twin}, only_if_empty=True))

    def _commit(
        self,
        key: str,
        mark: dict[str, Any],
        request: Request[Any],
        is_intact: Callable[[Any], bool] = bool,
    ) -> None:
        """A repeated request fails against what the first has done, if only its reply was lost."""
        try:
            persistently(request)
        except Refused as refused:
            reply = None
            if refused.may_pass:
                reply = once(lambda s3: s3.head_object(**self._at(key)))
            elif refused.is_repeat:
                try:
                    reply = self._head(key)
                except Refused as unread:
                    if unread.may_pass:
                        raise
            metadata = {
                name.lower(): value for name, value in (reply or {}).get("Metadata", {}).items()
            }
            if not (mark["Metadata"].items() <= metadata.items() and is_intact(reply)):
                raise

    def _head(self, key: str) -> Any:
        at = self._at(key)
        try:
            return persistently(lambda s3: s3.head_object(**at))
        except Refused as refused:
            if refused.kind != "unsaid":
                raise
        try:  # the reply to HEAD has no body, which would say what is wrong
            persistently(lambda s3: s3.get_object(**at, Range="bytes=0-0")["Body"].close())
        except Refused as refused:
            if refused.code == "NoSuchKey":
                return None
            if refused.code != "InvalidRange":
                raise
        return persistently(lambda s3: s3.head_object(**at))  # it has just come

    def _at(self, key: str) -> dict[str, str]:
        if re.search("[\ud800-\udfff]", key):
            raise failure(errno.EINVAL, f"{key!r} is not valid UTF-8.\nRename it.")
        return {"Bucket": self._bucket, "Key": self._prefix + self._checked(key)}

    @contextmanager
    def _explained(
        self, key: str, if_unmet: Callable[[str], Exception] | None = None
    ) -> Iterator[None]:
        try:
            yield
        except Refused as refused:
            if refused.status in (412, 416) and if_unmet:
                raise if_unmet(key) from None
            raise refused.explained(self._name(key)) from None


def _receive(body: Any, view: memoryview) -> int:
    """Straight from the socket. botocore's and urllib3's reads copy, and hold the GIL for it."""
    try:
        if count := body._raw_stream._fp.readinto(view):
            return int(count)
        raise ConnectionError("the reply ends early")
    except (OSError, http.client.HTTPException) as error:
        raise botocore.exceptions.ResponseStreamingError(error="") from error


def _new_mark() -> dict[str, Any]:
    return {"Metadata": {_TOKEN: os.urandom(16).hex()}}


def _version(reply: dict[str, Any]) -> str:
    return str(reply.get("ETag", "")).strip('"')


def _is_intact(reply: dict[str, Any], body: Body) -> bool:
    """As far as the ETag tells. It is the MD5 of what has arrived, unless that is encrypted."""
    is_md5 = re.fullmatch("[0-9a-f]{32}", etag := _version(reply).lower())
    is_encrypted = reply.get("ServerSideEncryption") or reply.get("SSECustomerAlgorithm")
    if is_md5 and not is_encrypted:
        return etag == body.md5.hex()
    body.require_unchanged()
    return True


def _uploads_to(at: dict[str, str]) -> dict[str, datetime]:
    """When each began, by its id. They are listed in the order of their keys, so these first."""

    def request(s3: Any) -> dict[str, datetime]:
        found = s3.list_multipart_uploads(Bucket=at["Bucket"], Prefix=at["Key"]).get("Uploads", [])
        return {each["UploadId"]: each["Initiated"] for each in found if each["Key"] == at["Key"]}

    return _unless_gone(request) or {}


def _twins_of(at: dict[str, str], upload_id: str, seconds: float) -> list[str]:
    """The uploads that may be this one's earlier tries, whose replies were lost."""
    with suppress(Refused, KeyError):  # writing may be all that is allowed
        began = (uploads := _uploads_to(at)).pop(upload_id)
        return [id for id, at in uploads.items() if 0 <= (began - at).total_seconds() < seconds + 1]
    return []


def _abort(upload: dict[str, str], *, only_if_empty: bool = False) -> None:
    if not (only_if_empty and _unless_gone(lambda s3: s3.list_parts(**upload).get("Parts"))):
        _unless_gone(lambda s3: s3.abort_multipart_upload(**upload))


def _unless_gone(request: Request[Result]) -> Result | None:
    try:
        return persistently(request)
    except Refused as refused:
        if refused.code != "NoSuchUpload":
            raise
    return None


def _briefly(tidy: Callable[[], None]) -> None:
    """Neither Ctrl+C nor an error waits long for it. A sweep gets what it leaves."""
    with suppress(Refused, TimeoutError):
        in_time(tidy, _ABORT_SECONDS)
