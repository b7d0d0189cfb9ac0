"""Requests to S3 through botocore: the one client, what is tried again, and what errors mean."""

import errno
import functools
import os
import socket
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import botocore.config
import botocore.exceptions as errors
import botocore.parsers
import botocore.session

from suresave.errors import StorageError
from suresave.storage.retries import Backoff, Result
from suresave.storage.stores.redaction import without_secrets, words_of
from suresave.storage.stores.store import chain_of, failure

CONNECTIONS = 32
_SILENCE_SECONDS = 10.0  # without one byte moving. The second such silence ends a request
_PAUSES_SECONDS = (0.05, 0.1, 0.2, 0.5, 1.0, 2.0, 3.0, 4.0, 5.0)
_MOST_UNHEARD = 6
_UNSENT_BYTES = 128 << 10
_SLOWEST_STORE_BYTES_PER_SECOND = 50e6

_NO_CREDENTIALS = (
    errors.NoCredentialsError, errors.PartialCredentialsError, errors.ProfileNotFound,
    errors.CredentialRetrievalError, errors.SSOError, errors.TokenRetrievalError,
    errors.ConfigParseError, errors.InvalidConfigError,
)  # fmt: skip
_EXPIRED = "Credentials were refreshed, but"  # botocore has no class for it
_BROKEN_OFF = errors.HTTPClientError, errors.IncompleteReadError
_GARBLED = botocore.parsers.ResponseParserError, KeyError, ValueError  # of a reply's fields
_ERRORS = errors.ClientError, errors.BotoCoreError, *_GARBLED
_CODES = {
    "outage": "RequestTimeout SlowDown InternalError OperationAborted IncompleteBody "
    "ConditionalRequestConflict ServiceUnavailable",
    "damaged": "BadDigest XAmzContentChecksumMismatch XAmzContentSHA256Mismatch",
    "bad keys": "InvalidAccessKeyId SignatureDoesNotMatch ExpiredToken InvalidToken",
    "clock": "RequestTimeTooSkewed",
    "no bucket": "NoSuchBucket",
    "no key": "NoSuchKey",
    "no upload": "NoSuchUpload",
    "too large": "EntityTooLarge",
}
_KINDS = {code: kind for kind, codes in _CODES.items() for code in codes.split()}
_SET_KEYS = "\nSet AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or log in again."
_OTHERS = " A store other than Amazon's needs AWS_ENDPOINT_URL."
_NO_ROOM = "{at} has no room for {name} ({said}).\nDelete objects there, or get more room."
_MESSAGES = {
    "outage": (errno.EIO, "{at} fails or cannot be reached for {name} ({said}).\nCheck the "
               "network, and that the store is up at that address."),
    "damaged": (errno.EIO, "{name} does not reach {at} whole ({said}).\nCheck the network."),
    "no keys": (errno.EACCES, "There are no usable credentials for {name} ({said})." + _SET_KEYS),
    "bad keys": (errno.EACCES, "{at} refuses the credentials for {name} ({said})." + _SET_KEYS
                 + _OTHERS),
    "clock": (errno.EACCES, "{at} refuses {name} ({said}).\nSet this machine's clock."),
    "denied": (errno.EACCES, "Access to {name} is denied ({said}).\nCheck the bucket's name, and "
               "what these credentials may do. Without s3:ListBucket a missing key is denied too."),
    "no bucket": (errno.EINVAL, "{at} does not have the bucket of {name}.\nCreate it, or correct "
                  "the URL." + _OTHERS),
    "no key": (errno.ENOENT, "There is no {name}."),
    "no upload": (errno.EIO, "{at} no longer has the upload to {name}, and does not show that it "
                  "became the object.\nSend it again."),
    "too large": (errno.EFBIG, "{name} is too large for {at} ({said}).\nSave it in shards."),
    "full": (errno.ENOSPC, _NO_ROOM),
    "quota": (errno.EDQUOT, _NO_ROOM),
    "other": (errno.EINVAL, "The request for {name} is not accepted ({said}).\nCheck the URL, "
              "AWS_ENDPOINT_URL and AWS_DEFAULT_REGION."),
}  # fmt: skip

Request = Callable[[Any], Result]  # is given the client
_answered = weakref.WeakSet[Any]()
_making: dict[int, threading.Lock] = {}  # by process


class Damaged(errors.BotoCoreError):  # type: ignore[misc]
    fmt = "what arrived differs from what was sent, and a small object may now be damaged"


class _BadSettings(errors.BotoCoreError):  # type: ignore[misc]
    fmt = "the endpoint or the region is not valid"


class Refused(Exception):
    """Stands for botocore's error, whose text and chain may hold a secret."""

    def __init__(self, chain: list[BaseException], *, is_repeat: bool) -> None:
        error = chain[0]
        reply = getattr(error, "response", None) or {}
        code = self.code = str(reply.get("Error", {}).get("Code", ""))
        status = self.status = int(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
        text = (reply.get("Error", {}).get("Message") or "") if reply else str(error)
        self.is_repeat = is_repeat  # an earlier try may have had its effect
        self.is_silence = is_silence(chain)
        self.is_unheard = isinstance(error, errors.ConnectionError)
        if isinstance(error, _NO_CREDENTIALS) or text.startswith(_EXPIRED):
            self.kind = "no keys"
        elif "Invalid header value" in text:  # which it quotes
            self.kind, text = "no keys", "they hold a line break"
        elif self.is_unheard or isinstance(error, _BROKEN_OFF):
            self.kind, text = "outage", _innermost_words(chain)
        elif isinstance(error, _GARBLED) and not isinstance(error, errors.BotoCoreError):
            self.kind, text = "outage", "its reply is not that of S3"
        elif isinstance(error, Damaged):
            self.kind = "damaged"
        elif status == 507 or "Quota" in code:
            self.kind = "quota" if "Quota" in code else "full"
        elif status in (400, 403, 404) and getattr(error, "operation_name", "") == "HeadObject":
            self.kind = "unsaid"
        elif status in (408, 429) or (status >= 500 and status != 501) or code == "404":
            self.kind = "outage"  # a bare number is a reply whose words were cut off
        else:
            self.kind = _KINDS.get(code, "denied" if status in (401, 403) else "other")
        self.may_pass = self.kind in ("outage", "damaged")
        self.is_not_understood = self.kind == "other" and status in (400, 405, 411, 501)
        super().__init__(": ".join(filter(None, (code, words_of(text)))))

    def explained(self, name: str) -> StorageError:
        number, words = _MESSAGES.get(self.kind, _MESSAGES["other"])
        at = once(lambda s3: without_secrets(s3.meta.endpoint_url)) if "{at}" in words else None
        return failure(number, words.format(name=name, at=at or "The store", said=self))


def persistently(request: Request[Result], progress: Callable[[], int] = lambda: 0) -> Result:
    """Call `request` with the client until it works. Raises `Refused`, with nothing chained."""
    client, done, doubts, is_repeat = None, -1, 1, False
    outer = sys.exc_info()[1]
    while True:
        try:
            result = request(client := _client())
            _answered.add(client)
            return result
        except (*_ERRORS, RuntimeError) as error:
            if isinstance(error, RuntimeError) and not str(error).startswith(_EXPIRED):
                raise
            refused, is_repeat = Refused(chain_of(error, outer), is_repeat=is_repeat), True
        if done < (done := progress()):
            backoff, silences, unheard = Backoff(_PAUSES_SECONDS), 0, 0
        silences += refused.is_silence
        # An address that has never answered is more likely wrong than down.
        unheard += refused.is_unheard and client not in _answered
        if refused.kind in ("bad keys", "no keys") and client is once(lambda current: current):
            _client_for.cache_clear()  # a client reads the credentials file only once
        # New keys may do, and an unknown answer may be a damaged one.
        if doubts and refused.kind in ("bad keys", "other") and refused.status != 412:
            doubts -= 1
            continue
        if not (refused.may_pass and silences < 2 and unheard < _MOST_UNHEARD and backoff.pause()):
            raise refused


def once(request: Request[Result]) -> Result | None:
    """For a request on which nothing depends."""
    with suppress(*_ERRORS, RuntimeError):
        return request(_client())
    return None


def is_silence(chain: list[BaseException]) -> bool:
    return any(isinstance(error, TimeoutError) for error in chain)


def _innermost_words(chain: list[BaseException]) -> str:
    """Only the system's own words are safe. The others quote the request."""
    error = next((e for e in chain if isinstance(e, TimeoutError | ConnectionError)), chain[-1])
    return str(error.strerror or error) if isinstance(error, OSError) else type(error).__name__


def _client() -> Any:
    # A forked child must not share its parent's connections.
    settings = frozenset(pair for pair in os.environ.items() if pair[0].startswith("AWS_"))
    with _making.setdefault(pid := os.getpid(), threading.Lock()):  # each would take 30 MiB
        return _client_for(pid, settings, _SILENCE_SECONDS)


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
        raise _BadSettings from None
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
