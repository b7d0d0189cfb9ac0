"""The operating system's way of doing what storage needs."""

import sys

from suresave.storage.os.portable import Portable

system: Portable
if sys.platform == "win32":
    from suresave.storage.os.windows import Windows

    system = Windows()
elif sys.platform == "linux":
    from suresave.storage.os.linux import Linux

    system = Linux()
elif sys.platform == "darwin":
    from suresave.storage.os.macos import MacOS

    system = MacOS()
else:
    from suresave.storage.os.posix import Posix

    system = Posix()
