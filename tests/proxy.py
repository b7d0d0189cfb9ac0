"""A slow and unreliable network before an HTTP server.

Headers pass unchanged, `Host` too, so signatures stay valid. `fault` may answer for each request:

    "503"         the server never sees it, and the client is told to slow down
    "cut"         the connection ends halfway through the request's body, or else the reply's
    "flip"        one bit changes in the request's body, or else in the reply's
    "lose-reply"  the server does the work, and the connection ends without a word
    "hang"        the server never sees it, and nothing happens until the client gives up
    "refuse"      the server never sees it, and the connection is reset at once
"""

import io
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from email.message import Message
from http.client import HTTPConnection, HTTPException
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FAULTS = "503", "cut", "flip", "lose-reply", "hang", "refuse"
_CHUNK_BYTES = 256 << 10
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Send fewer requests.</Message></Error>"


@dataclass(eq=False)
class Request:
    method: str
    path: str  # unquoted: "/bucket/a b.pt"
    query: str  # as sent: "partNumber=1&uploadId=..."
    headers: Message
    nbytes: int
    fault: str | None = None
    status: int | None = None  # the server's, if it has answered
    done: bool = False


class Proxy(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Connection)
        self.upstream = urlsplit(upstream).netloc
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.latency_seconds = 0.0  # before each request
        self.bytes_per_second = None  # for each connection
        self.fault = None
        self.requests = []
        self.sent_bytes = self.received_bytes = 0  # bodies, to and from the server
        self.lock = threading.Lock()
        self.clients = set()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        for client in list(self.clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)


class _Connection(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # with which the base class answers `Expect: 100-continue`
    disable_nagle_algorithm = True

    def handle(self):
        self.upstream = HTTPConnection(self.server.upstream)
        self.buffer = memoryview(bytearray(_CHUNK_BYTES))
        self.server.clients.add(self.connection)
        try:
            with suppress(OSError, HTTPException):  # one end has gone, and the other is to see it
                super().handle()
        finally:
            self.server.clients.discard(self.connection)
            self.upstream.close()

    def log_message(self, *_):
        pass

    def _serve(self):
        body, nbytes = self.rfile, int(self.headers.get("Content-Length", 0))
        if "chunked" in self.headers.get("Transfer-Encoding", ""):
            body, nbytes = self._chunks()
        path, _, query = self.path.partition("?")
        request = Request(self.command, unquote(path), query, self.headers, nbytes)
        self.server.requests.append(request)
        try:
            request.fault = self.server.fault(request) if self.server.fault else None
            assert request.fault in (None, *FAULTS), request.fault
            if self.server.latency_seconds:
                time.sleep(self.server.latency_seconds)
            self._answer(request, body)
        finally:
            request.done = True

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = _serve

    def _chunks(self):
        """A chunked body with its framing and trailers, and its length."""
        body = io.BytesIO()
        while True:
            body.write(line := self.rfile.readline())
            if not (nbytes := int(line.partition(b";")[0] or b"0", 16)):
                break
            body.write(self.rfile.read(nbytes + 2))
        while line.strip():
            body.write(line := self.rfile.readline())
        return io.BytesIO(body.getvalue()), body.tell()

    def _answer(self, request, body):
        fault = request.fault
        if fault == "refuse":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.rfile.close()
            self.connection.close()
            raise ConnectionResetError
        if fault == "hang":
            while self.rfile.readinto(self.buffer):
                pass
            raise ConnectionAbortedError
        if fault == "503":
            self._copy(body, len, request.nbytes)
            self._send_head(503, [("Content-Length", len(_SLOW_DOWN))])
            self.wfile.write(b"" if request.method == "HEAD" else _SLOW_DOWN)
            return
        reply = self._ask(request, body)
        request.status = reply.status
        self._relay(reply, None if request.nbytes and fault != "lose-reply" else fault)

    def _ask(self, request, body):
        upstream = self.upstream
        upstream.putrequest(self.command, self.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            if name.lower() != "expect":
                upstream.putheader(name, value)
        upstream.endheaders()

        def send(data):
            nonlocal listening
            try:
                if listening:
                    upstream.send(data)
            except ConnectionError:
                listening = False  # it has refused early, and its reply says why

        listening = True
        self._copy(body, send, request.nbytes, request.fault, "sent_bytes")
        return upstream.getresponse()

    def _relay(self, reply, fault):
        headers = [pair for pair in reply.getheaders() if pair[0].lower() != "transfer-encoding"]
        body, nbytes = reply, reply.length
        if nbytes is None:
            body = io.BytesIO(data := reply.read())
            headers.append(("Content-Length", nbytes := len(data)))
        if fault == "lose-reply" or (fault == "cut" and not nbytes):
            self._copy(body, len, nbytes, None, "received_bytes")
            raise ConnectionAbortedError
        self._send_head(reply.status, headers)
        self._copy(body, self.wfile.write, nbytes, fault, "received_bytes")
        reply.close()

    def _send_head(self, status, headers):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, str(value))
        self.end_headers()

    def _copy(self, source, write, nbytes, fault=None, counter=None):
        middle, position = nbytes // 2, 0
        end = middle if fault == "cut" else nbytes
        due = time.monotonic()
        while position < end:
            rate = self.server.bytes_per_second
            most = min(_CHUNK_BYTES, int(rate / 20) + 1) if rate else _CHUNK_BYTES
            count = source.readinto(self.buffer[: min(most, end - position)])
            if not count:
                raise ConnectionAbortedError
            if fault == "flip" and position <= middle < position + count:
                self.buffer[middle - position] ^= 1
            if rate:
                # A little credit makes up for sleeps that last too long, and allows no burst.
                due = max(due, time.monotonic() - 0.05) + count / rate
                time.sleep(max(0, due - time.monotonic()))
            if counter:
                with self.server.lock:
                    setattr(self.server, counter, getattr(self.server, counter) + count)
            write(self.buffer[:count])
            position += count
        if end < nbytes:
            raise ConnectionAbortedError
