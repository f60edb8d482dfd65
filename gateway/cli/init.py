"""Does the duty of a container's first process, which inherits every orphan."""

import os
import signal

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}


def become_init_if_first() -> None:
    """Call before any thread starts. As process 1, it returns only in a child."""
    if os.getpid() != 1:
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited := _PASSED_ON | {signal.SIGCHLD})
    if (child := os.fork()) == 0:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, awaited)
        return
    while True:
        received = signal.sigwaitinfo(awaited)
        is_from_terminal = received.si_code > 0  # the child has then had it too
        if received.si_signo in _PASSED_ON and not is_from_terminal:
            os.kill(child, received.si_signo)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)
