import itertools
import threading
import time

import pytest
from llguidance import LLTokenizer

from engine_worker.processing.grammars.compiler import GrammarCompiler
from shared.sampling import Grammar


@pytest.mark.skipif(not hasattr(time, "pthread_getcpuclockid"), reason="needs a thread's clock")
def test_other_threads_run_while_a_long_forced_text_is_found():
    """It goes by the compiler's own CPU time, which a busy machine does not change."""
    clock, readings, is_over = time.pthread_getcpuclockid(threading.get_ident()), [], False

    def watch():
        while not is_over:
            readings.append(time.clock_gettime(clock))
            time.sleep(0.001)
        readings.append(time.clock_gettime(clock))

    compiler = GrammarCompiler(LLTokenizer("byte"))
    readings.append(time.thread_time())
    (watcher := threading.Thread(target=watch)).start()
    try:
        compiler.matcher(Grammar("regex", "(a{400}){400}b", "field"))
    finally:
        is_over = True
        watcher.join()
    longest = max(later - earlier for earlier, later in itertools.pairwise(readings))
    assert longest < 0.7 * (readings[-1] - readings[0])
