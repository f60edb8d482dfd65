"""The one way from an exception to what a client is told."""

import logging

from shared.errors import INTERNAL_FAULT, failure_of, invalid

log = logging.getLogger("test")


def test_a_refusal_is_passed_on_and_not_logged(caplog):
    refusal = invalid("n", "Too many.")
    assert failure_of(ExceptionGroup("tasks", [refusal]), log) == refusal.failure
    assert not caplog.records


def test_any_other_exception_is_logged_and_not_shown(caplog):
    assert failure_of(error := KeyError("secret"), log, "mine") == INTERNAL_FAULT
    [record] = caplog.records
    assert (record.exc_info[1], record.request_id) == (error, "mine")
