"""Has a front kill its whole server at the nth step of a change to the store.

Chance would seldom hit these moments. A write is left half done.
"""

import itertools
import os
import signal
from pathlib import Path

from gateway.storage.files import FileStore
from gateway.storage.store import Store, _on_thread


def die_at(fatal, note):
    """The moment's name is written to the file `note`."""
    moments, write = itertools.count(1), FileStore.write

    def reach(moment, last_action=bool):
        if next(moments) == fatal:
            last_action()
            Path(note).write_text(moment)
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)

    def write_or_die(self, file_id, offset, data, **options):
        half = data[: len(data) // 2]
        reach("in a write", lambda: write(self, file_id, offset, half, **options))
        write(self, file_id, offset, data, **options)

    def guarded(method):
        def call(*args, **options):
            reach(f"before {method.__name__}")
            result = method(*args, **options)
            reach(f"after {method.__name__}")
            return result

        return call

    FileStore.write = write_or_die
    for name in ("add_file", "add_batch", "put_order", "advance", "add_results"):
        setattr(Store, name, _on_thread(guarded(getattr(Store, name).__wrapped__)))
    Store._put_batch = guarded(Store._put_batch)  # it is inside each transaction
