import sys

import pytest

from suresave.errors import StorageError
from suresave.storage.stores import locate, open_store, without_secrets
from suresave.storage.stores.redaction import words_of

SECRETS = {
    "sftp://me:hunter2@host:22/a.pt": "sftp://host:22/a.pt",
    "s3://AKIA:hun/ter2+@bucket/a.pt": "s3://bucket/a.pt",
    "ftp://me:p@ss?hunter2@host/a.pt": "ftp://host/a.pt",
    "ftp://me:1234hunter2@host/a.pt": "ftp://host/a.pt",
    "https://hunter2@host/a.pt": "https://host/a.pt",
    "https://me:a?hunter2@host/a.pt?x=hunter2": "https://host/a.pt",
    "az://box/a.pt?sv=2024&se=12:30&sig=hunter2%2F": "az://box/a.pt",
    "gs://b/a.pt?X-Goog-Signature=hunter2": "gs://b/a.pt",
    "cache::zip://a.pt::https://me:hunter2@host/b.zip?t=hunter2": "cache::zip://a.pt::https://host/b.zip",
}


@pytest.mark.parametrize("url", SECRETS)
def test_secrets_are_left_out(url):
    assert without_secrets(url) == SECRETS[url]
    assert "hunter2" not in words_of(f"Cannot open {url!r}", url)


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/why?lr=3 #1@12:30.pt",
        "abfs://box@account.dfs.core.windows.net/a.pt",
        "http://127.0.0.1:9000/me@work/a.pt",
        "http://[::1]:9000/a.pt",
        "file://C:/me@work/a.pt",
        "C:\\runs\\a?key=1.pt",
    ],
)
def test_other_names_stay_as_they_are(url):
    assert without_secrets(url) == url


def test_a_secret_that_is_quoted_alone_is_left_out(monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", "AccountName=lab;AccountKey=c2VjcmV0==")
    text = words_of("lab: c2VjcmV0== or a/b is wrong", "ftp://me:a%2Fb@host")
    assert text == "lab: *** or *** is wrong"


@pytest.mark.parametrize("url", ["s3://bucket", "s3://bucket/a/", "s3://me:a/hunter2@bucket"])
def test_a_url_without_a_file_is_refused(url):
    with pytest.raises(StorageError, match="names no file") as raised:
        locate(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.parametrize(
    ("url", "package", "command"),
    [
        ("s3://b", "botocore", 'pip install "suresave[s3]"'),
        ("gs://b", "fsspec", "pip install fsspec"),
    ],
)
def test_a_missing_client_is_named_with_its_command(url, package, command, monkeypatch):
    for name in list(sys.modules):
        if name.startswith((package, "suresave.storage.stores.s3_", "suresave.storage.stores.fss")):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(StorageError) as raised:
        open_store(url)
    assert (raised.value.cause, str(raised.value).endswith(command)) == ("bad-path", True)
