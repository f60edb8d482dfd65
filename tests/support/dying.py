"""`headrace`, but killed at the nth step of a change to the store: `dying.py N ARGUMENTS`.

Chance would seldom hit these moments. A write is left half done.
"""

import itertools
import os
import signal
import sys

from gateway.batches.shelf import Shelf
from gateway.batches.store import Store
from gateway.cli.main import main

_moments = itertools.count(1)
_fatal = int(sys.argv.pop(1))


def _pass(moment, last_deed=bool):
    if next(_moments) == _fatal:
        last_deed()
        print(f"Killed {moment}", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)


def _write(self, file_id, offset, data, write=Shelf.write, **options):
    _pass("in a write", lambda: write(self, file_id, offset, data[: len(data) // 2], **options))
    write(self, file_id, offset, data, **options)


def _guarded(method):
    def call(*args, **options):
        _pass(f"before {method.__name__}")
        result = method(*args, **options)
        _pass(f"after {method.__name__}")
        return result

    return call


Shelf.write = _write
# The last of these is inside each transaction.
for name in ("add_file", "add_batch", "advance", "add_results", "_put_batch"):
    setattr(Store, name, _guarded(getattr(Store, name)))
sys.exit(main())
