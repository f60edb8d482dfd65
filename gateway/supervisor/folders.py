"""Temporary folders that go when the supervisor does, however it ends."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

# A Unix socket's whole path must fit in about 100 bytes.
MAX_TEMP_DIR_BYTES = 50
# Its standard input closes when the supervisor ends.
_CLEANER = 'trap "" HUP INT TERM; read _; rm -rf -- "$0"'


def socket_folders() -> Path:
    """Where supervisors keep their sockets."""
    is_short = len(tempfile.gettempdirb()) <= MAX_TEMP_DIR_BYTES
    return Path(tempfile.gettempdir() if is_short else "/tmp")


class PrivateFolder:
    """No other user can enter it."""

    def __init__(self, parent: Path) -> None:
        self.path = Path(tempfile.mkdtemp(prefix=f"headrace-{os.getpid()}-", dir=parent))
        self._cleaner = subprocess.Popen(
            ["/bin/sh", "-c", _CLEANER, self.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.pathsep.join([*os.get_exec_path(), os.defpath])},
            start_new_session=True,
        )

    def restore(self) -> None:
        """A cleaner of temporary files may have removed it."""
        self.path.mkdir(0o700, exist_ok=True)
        if self.path.lstat().st_uid != os.geteuid():
            raise PermissionError(f"another user has taken {self.path}")

    def add(self) -> str:
        self.restore()
        return tempfile.mkdtemp(prefix="", dir=self.path)

    def remove(self, folder: str) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def close(self) -> None:
        self._cleaner.communicate()
        self.remove(str(self.path))  # someone may have killed the cleaner
