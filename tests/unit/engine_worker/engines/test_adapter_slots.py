from engine_worker.engines.vllm.adapter_slots import AdapterSlots
from shared.priority import Priority


def test_requests_share_the_slot_of_their_adapter_and_others_wait():
    slots = AdapterSlots(2)
    for key, adapter in enumerate([1, 2, 3, 1]):
        slots.add(key, adapter, Priority.BULK, key)
    assert (slots.admit(), slots.admit()) == ([0, 1, 3], [])
    slots.remove([0])
    assert slots.admit() == []
    slots.remove([3])
    assert slots.admit() == [2]


def test_bulk_work_cannot_keep_an_interactive_request_from_a_slot():
    slots = AdapterSlots(1)
    slots.add(0, 1, Priority.BULK, "running")
    assert slots.admit() == ["running"]
    slots.add(1, 1, Priority.BULK, "later")
    slots.add(2, 2, Priority.INTERACTIVE, "chat")
    assert slots.admit() == []
    slots.remove([0])
    assert slots.admit() == ["chat"]
    slots.remove([2])
    assert slots.admit() == ["later"]


def test_a_request_that_left_while_it_waited_is_never_admitted():
    slots = AdapterSlots(1)
    slots.add(0, 1, Priority.INTERACTIVE, "gone")
    slots.remove([0])
    assert slots.admit() == []
