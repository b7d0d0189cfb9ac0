import functools
import itertools
import os
import signal
import sys
from contextlib import ExitStack

import pytest

# Tests run side by side and fork, and a child cannot use its parent's pool of threads.
os.environ["OMP_NUM_THREADS"] = "1"
# LLVM's OpenMP, which conda's torch has, makes a file in /dev/shm in each forked child. If a test
# kills the child just then, the file stays empty, and the next process with that id dies of SIGBUS.
os.environ["KMP_INIT_AT_FORK"] = "FALSE"
# torch looks up the name of each connection to a store, and a lost query stalls a rank for 5 s.
os.environ["RES_OPTIONS"] = "timeout:1 attempts:5"
if loopback := {"linux": "lo", "darwin": "lo0"}.get(sys.platform):
    os.environ["GLOO_SOCKET_IFNAME"] = loopback

# No test may find the developer's cloud account, or ask the network for one.
for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
    del os.environ[name]
os.environ["AWS_CONFIG_FILE"] = os.environ["AWS_SHARED_CREDENTIALS_FILE"] = os.devnull
os.environ["AWS_EC2_METADATA_DISABLED"] = os.environ["NO_GCE_CHECK"] = "true"

# A shell's background job starts with these ignored, which every child would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGQUIT"):
    signal.signal(signal.SIGQUIT, signal.SIG_DFL)

pytest.register_assert_rewrite("tests.gpus", "tests.rigs", "tests.states")

from tests import rigs, servers  # noqa: E402
from tests.proxy import Proxy  # noqa: E402

if sys.platform != "win32":
    collect_ignore = ["windows"]


def pytest_collection_modifyitems(config, items):
    """Whatever `-m` selects, no cloud client is made where it could reach another machine."""
    with_clients = [item for item in items if item.get_closest_marker("stores")]
    if with_clients and not servers.is_isolated():
        items[:] = [item for item in items if not item.get_closest_marker("stores")]
        config.hook.pytest_deselected(items=with_clients)


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        from tests import gpus

        metafunc.parametrize("gpu", ["simulated", gpus.on("cuda")], indirect=True)


@pytest.fixture
def gpu(request, monkeypatch):
    """The test runs on a simulated CUDA device, and on a real one if there is one."""
    from tests import gpus

    device = gpus.start(request.param, monkeypatch)
    yield device
    device.close()


@pytest.fixture
def mount(tmp_path):
    """Mounts a file system for this test: `mount("-t", "ramfs", "ramfs")`."""
    numbers = itertools.count()
    with ExitStack() as stack:
        yield lambda *arguments: stack.enter_context(
            rigs.mounted(tmp_path / f"disk{next(numbers)}", *arguments)
        )


@pytest.fixture
def small_disk(mount):
    """Makes an empty disk of so many MB, and returns its folder."""
    drives = iter(rigs.spare_drives())

    def make(size_mb, options=""):
        nbytes = int(size_mb * rigs.MB)
        if sys.platform == "win32" and not options:
            return stack.enter_context(rigs.shrunk(next(drives, None), nbytes))
        return mount("-t", "tmpfs", "-o", f"size={nbytes},{options}", "tmpfs")

    with ExitStack() as stack:
        yield make


@pytest.fixture(scope="session")
def _endpoint_of(tmp_path_factory):
    """Starts a server when the first test asks for it."""
    with ExitStack() as stack:
        yield functools.cache(
            lambda server: stack.enter_context(server(tmp_path_factory.mktemp(server.__name__)))
        )


def _in_use(bucket, monkeypatch):
    for name, value in bucket.variables.items():
        monkeypatch.setenv(name, value)
    return bucket


@pytest.fixture
def s3(_endpoint_of, monkeypatch):
    return _in_use(servers.S3Bucket(_endpoint_of(servers.minio)), monkeypatch)


@pytest.fixture
def plain_s3(_endpoint_of, monkeypatch):
    return _in_use(servers.S3Bucket(_endpoint_of(servers.rclone_s3)), monkeypatch)


@pytest.fixture
def azure(_endpoint_of, monkeypatch):
    return _in_use(servers.AzureBucket(_endpoint_of(servers.azurite)), monkeypatch)


@pytest.fixture
def proxy(s3, monkeypatch):
    """Stands between `s3` and every client but the bucket's own."""
    with Proxy(s3.endpoint) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        yield proxy


@pytest.fixture(autouse=True, scope="session")
def _journals_stay_out_of_the_home_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches:
        patches.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _no_state_outlives_its_test():
    from suresave import events
    from suresave.storage import room

    yield
    room._spells.clear()
    events._topics.clear()
