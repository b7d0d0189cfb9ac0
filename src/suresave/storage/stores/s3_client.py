"""Requests to S3 through botocore: the one client, what is tried again, and what errors mean."""

import errno
import functools
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import botocore.config
import botocore.exceptions as errors
import botocore.session

from suresave.errors import StorageError
from suresave.storage.retries import Backoff, Result
from suresave.storage.stores.redaction import without_secrets, words_of
from suresave.storage.stores.store import failure

CONNECTIONS = 32
_SILENCE_SECONDS = 10.0  # without one byte moving. The second such silence ends a request
_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0)
_MOST_REFUSALS = 5
_UNSENT_BYTES = 128 << 10
_SLOWEST_STORE_BYTES_PER_SECOND = 50e6

_PASSING = {"RequestTimeout", "SlowDown", "InternalError", "OperationAborted", "IncompleteBody"}
_PASSING |= {"ConditionalRequestConflict", "ServiceUnavailable"}
_DAMAGED = {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken"}
_NO_CREDENTIALS = (
    errors.NoCredentialsError, errors.PartialCredentialsError, errors.ProfileNotFound,
    errors.CredentialRetrievalError, errors.SSOError, errors.TokenRetrievalError,
    errors.ConfigParseError, errors.InvalidConfigError,
)  # fmt: skip
_SET_KEYS = "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or log in again."
_CHECK_ENDPOINT = "A store other than Amazon's needs AWS_ENDPOINT_URL."


class Damaged(errors.BotoCoreError):  # type: ignore[misc]
    fmt = "what arrived differs from what was sent"


class Refused(Exception):
    """Stands for botocore's error, whose text and chain may hold a secret."""

    def __init__(self, error: Exception, *, is_repeat: bool) -> None:
        self.is_repeat = is_repeat  # an earlier try may have had its effect
        reply = getattr(error, "response", None) or {}
        self.code: str = reply.get("Error", {}).get("Code", "")
        self.status: int = reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        self.kind = type(error)
        self.is_silence = is_silence(error)
        text = reply.get("Error", {}).get("Message") or ""
        if isinstance(error, errors.ConnectionError | errors.HTTPClientError):
            text = _innermost_words(error)
        elif not reply:
            text = str(error)
        super().__init__(": ".join(filter(None, (self.code, words_of(text)))))

    @property
    def may_pass(self) -> bool:
        if self.status:
            is_busy = self.status in (408, 429) or (self.status >= 500 and self.status != 501)
            return not self._no_room and (is_busy or self.code in _PASSING | _DAMAGED)
        passing = (
            errors.ConnectionError,
            errors.HTTPClientError,
            errors.IncompleteReadError,
            Damaged,
        )
        return issubclass(self.kind, passing)

    @property
    def _no_room(self) -> bool:
        return self.status == 507 or "Quota" in self.code or "StorageFull" in self.code

    def explained(self, name: str, bucket: str) -> StorageError:
        code, kind = self.code, self.kind
        if issubclass(kind, _NO_CREDENTIALS):
            return failure(errno.EACCES, f"No credentials work for {name} ({self}).\n{_SET_KEYS}")
        at = _endpoint()
        if self._no_room:
            number = errno.EDQUOT if "Quota" in code else errno.ENOSPC
            words = f"There is no room for {name} ({self}).\nDelete objects, or get more room."
        elif code in _BAD_KEYS:
            number = errno.EACCES
            words = (
                f"{at} refuses the credentials for {name} ({self}).\n{_SET_KEYS} {_CHECK_ENDPOINT}"
            )
        elif code == "RequestTimeTooSkewed":
            number, words = (
                errno.EACCES,
                f"{at} refuses {name} ({self}).\nSet this machine's clock.",
            )
        elif self.status in (401, 403):
            number = errno.EACCES
            words = (
                f"Access to {name} is denied ({self}).\nCheck the bucket's name, and what these "
            )
            words += (
                "credentials may do there. Without s3:ListBucket a missing object is denied too."
            )
        elif code == "NoSuchBucket":
            number = errno.EINVAL
            words = (
                f"{at} has no bucket {bucket}.\nCreate it, or correct the URL. {_CHECK_ENDPOINT}"
            )
        elif code == "NoSuchKey":
            number, words = errno.ENOENT, f"There is no {name}."
        elif code == "EntityTooLarge":
            number, words = errno.EFBIG, f"{name} is too large for {at} ({self}).\nSave in shards."
        elif code == "NoSuchUpload":
            number = errno.EIO
            words = f"{at} no longer has the upload to {name}, and does not show that it is whole."
            words += "\nSend it again."
        elif code in _DAMAGED or kind is Damaged:
            number, words = errno.EIO, f"{name} is damaged on each way to {at}.\nCheck the network."
        elif self.may_pass:
            number = errno.ETIMEDOUT if self.is_silence else errno.EIO
            words = f"{at} fails or cannot be reached for {name} ({self}).\nCheck the network, and "
            words += "that the store is up at that address (AWS_ENDPOINT_URL)."
        else:
            number = errno.EINVAL
            words = f"The request for {name} is not accepted ({self}).\nCheck the URL, "
            words += "AWS_ENDPOINT_URL and AWS_DEFAULT_REGION."
        return failure(number, words)


def persistently(
    request: Callable[[Any], Result], progress: Callable[[], int] = lambda: 0
) -> Result:
    """Call `request` with the client until it works. Raises `Refused`, with nothing chained."""
    done, is_renewed, is_repeat = -1, False, False
    while True:
        try:
            return request(_client())
        except (errors.ClientError, errors.BotoCoreError) as error:
            refused, is_repeat = Refused(error, is_repeat=is_repeat), True
        if done < (done := progress()):
            backoff, silences, refusals = Backoff(_PAUSES_SECONDS), 0, 0
        silences += refused.is_silence
        refusals += issubclass(refused.kind, errors.ConnectionError)
        if refused.code in _BAD_KEYS or issubclass(refused.kind, _NO_CREDENTIALS):
            _client_for.cache_clear()  # a client reads the credentials file only once
            if not is_renewed and (is_renewed := refused.code in _BAD_KEYS):
                continue
        if not (
            refused.may_pass and silences < 2 and refusals < _MOST_REFUSALS and backoff.pause()
        ):
            raise refused


def once(request: Callable[[Any], Result]) -> Result | None:
    """For a request on which nothing depends."""
    with suppress(errors.ClientError, errors.BotoCoreError):
        return request(_client())
    return None


def is_silence(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, TimeoutError):
        error = error.__context__
    return error is not None


def _innermost_words(error: BaseException) -> str:
    while error.__context__ is not None and not isinstance(error, TimeoutError | ConnectionError):
        error = error.__context__
    # Only the system's own words are safe: a refused header, for one, is quoted whole.
    return str(error.strerror or error) if isinstance(error, OSError) else type(error).__name__


def _endpoint() -> str:
    return once(lambda client: without_secrets(client.meta.endpoint_url)) or "S3"


def _client() -> Any:
    # A forked child must not share its parent's connections.
    settings = frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))
    return _client_for(os.getpid(), settings, _SILENCE_SECONDS)


@functools.lru_cache(maxsize=1)
def _client_for(pid: int, settings: object, silence_seconds: float) -> Any:
    config = botocore.config.Config(
        connect_timeout=silence_seconds,
        read_timeout=silence_seconds,
        retries={"total_max_attempts": 1},
        max_pool_connections=CONNECTIONS,
        request_checksum_calculation="when_required",  # its defaults break compatible stores
        response_checksum_validation="when_required",
        s3={"payload_signing_enabled": False},  # each body has a checksum, in a signed header
    )
    try:
        client = botocore.session.Session().create_client("s3", config=config)
    except ValueError:  # which quotes it
        raise errors.UnknownEndpointError(service_name="s3", region_name="this region") from None
    client.meta.events.register("provide-client-params.s3", _allow_for_work)
    client.meta.events.register("before-sign.s3.UploadPart", _send_at_once)
    if option := getattr(socket, "TCP_NOTSENT_LOWAT", None):
        # Or a slow link is still draining the socket's buffer when the reply seems overdue.
        options = getattr(client._endpoint.http_session, "_socket_options", [])
        options.append((socket.IPPROTO_TCP, option, _UNSENT_BYTES))
    return client


def _allow_for_work(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    """`WorkBytes` is what the store must copy or join before it can answer."""
    if nbytes := params.pop("WorkBytes", 0):
        context["read_timeout"] = _SILENCE_SECONDS + min(
            nbytes / _SLOWEST_STORE_BYTES_PER_SECOND, 600
        )


def _send_at_once(request: Any, **_: Any) -> None:
    del request.headers["Expect"]  # a round trip for each part
