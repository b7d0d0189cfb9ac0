"""The rigs themselves: a fault that the proxy fails to inject would let other tests pass."""

import http.client
import random
import time

import pytest

from tests import rigs

pytestmark = pytest.mark.stores

DATA = random.Random(0).randbytes(1 << 20)


@pytest.mark.parametrize("kind", ["s3", "plain_s3", "azure"])
def test_a_bucket_holds_what_is_written(request, kind):
    bucket = request.getfixturevalue(kind)
    for key in "a/b c.pt", "d":
        bucket.write(key, DATA)
    bucket.delete("d")
    assert bucket.keys() == ["a/b c.pt"]
    assert bucket.read("a/b c.pt") == DATA


def test_signed_requests_pass_through_the_proxy(s3, proxy):
    import botocore.session

    client = botocore.session.Session().create_client("s3")
    client.put_object(Bucket=s3.name, Key="a b+c", Body=DATA)
    assert client.head_object(Bucket=s3.name, Key="a b+c")["ContentLength"] == len(DATA)
    assert client.get_object(Bucket=s3.name, Key="a b+c")["Body"].read() == DATA
    assert proxy.requests[0].headers["Expect"] == "100-continue"
    assert [(r.method, r.status) for r in proxy.requests] == [
        (method, 200) for method in ("PUT", "HEAD", "GET")
    ]
    assert proxy.sent_bytes == proxy.received_bytes == len(DATA)


def ask(s3, proxy, fault, body=None, timeout=60):
    """One request with no retry and no checksum: a put if there is a body, or else a get."""
    method = "PUT" if body else "GET"
    url = s3.client.generate_presigned_url(
        f"{method.lower()}_object", {"Bucket": s3.name, "Key": "a"}
    )
    proxy.fault = lambda request: fault
    connection = http.client.HTTPConnection("127.0.0.1", proxy.server_port, timeout=timeout)
    try:
        headers = {"Host": s3.endpoint.removeprefix("http://")}
        connection.request(method, url.removeprefix(s3.endpoint), body, headers)
        reply = connection.getresponse()
        return reply.status, reply.read()
    finally:
        connection.close()
        rigs.wait_until(lambda: proxy.requests and proxy.requests[-1].done)


def changed_bits(data):
    return (int.from_bytes(data, "big") ^ int.from_bytes(DATA, "big")).bit_count()


def test_a_flip_changes_one_bit_of_the_request_or_else_of_the_reply(s3, proxy):
    assert ask(s3, proxy, "flip", DATA)[0] == 200
    assert changed_bits(s3.read("a")) == 1
    s3.write("a", DATA)
    assert changed_bits(ask(s3, proxy, "flip")[1]) == 1


@pytest.mark.parametrize(("fault", "keys"), [("cut", []), ("refuse", []), ("lose-reply", ["a"])])
def test_a_put_whose_connection_ends(s3, proxy, fault, keys):
    with pytest.raises(ConnectionError):
        ask(s3, proxy, fault, DATA)
    assert s3.keys() == keys


def test_a_cut_get_brings_half(s3, proxy):
    s3.write("a", DATA)
    with pytest.raises(http.client.IncompleteRead) as caught:
        ask(s3, proxy, "cut")
    assert caught.value.partial == DATA[: len(DATA) // 2]


def test_a_503_and_a_hang_never_reach_the_server(s3, proxy):
    assert ask(s3, proxy, "503", DATA)[0] == 503
    with pytest.raises(TimeoutError):
        ask(s3, proxy, "hang", DATA, timeout=0.1)
    assert s3.keys() == []


def test_latency_and_a_cap_add_up(s3, proxy):
    proxy.latency_seconds, proxy.bytes_per_second = 0.1, len(DATA) / 0.2
    began = time.monotonic()
    assert ask(s3, proxy, None, DATA)[0] == 200
    assert time.monotonic() - began > 0.29
