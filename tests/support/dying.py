"""`headrace`, but killed at the nth step of a change to the store: `dying.py N ARGUMENTS`.

Chance would seldom hit these moments. A write is left half done.
"""

import itertools
import os
import signal
import sys

from gateway.cli.main import main
from gateway.storage.files import FileStore
from gateway.storage.store import Store, _on_thread

_moments = itertools.count(1)
_fatal = int(sys.argv.pop(1))


def _pass(moment, last_action=bool):
    if next(_moments) == _fatal:
        last_action()
        print(f"Killed {moment}", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def _write(self, file_id, offset, data, write=FileStore.write, **options):
    _pass("in a write", lambda: write(self, file_id, offset, data[: len(data) // 2], **options))
    write(self, file_id, offset, data, **options)


def _guarded(method):
    def call(*args, **options):
        _pass(f"before {method.__name__}")
        result = method(*args, **options)
        _pass(f"after {method.__name__}")
        return result

    return call


FileStore.write = _write
for name in ("add_file", "add_batch", "advance", "add_results"):
    setattr(Store, name, _on_thread(_guarded(getattr(Store, name).__wrapped__)))
Store._put_batch = _guarded(Store._put_batch)  # it is inside each transaction
sys.exit(main())
