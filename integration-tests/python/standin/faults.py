"""Locks, and injected faults."""

from azure.core.exceptions import HttpResponseError
from azure.servicebus import ServiceBusMessage as Message
from azure.servicebus.exceptions import (
    MessageLockLostError,
    ServiceBusError,
    ServiceBusServerBusyError,
)
from common import (
    TIMEOUT_SECONDS,
    assert_equal,
    assert_raises,
    get_bodies,
    inject_fault,
    peek_messages,
    receive_one,
    send_messages,
    wait_until,
)


def a_lock_can_be_renewed_until_it_is_lost(bus, manager):
    manager.create_queue("q")
    send_messages(bus, "q", Message("x"))
    with bus.get_queue_receiver("q") as receiver:
        message = receive_one(receiver)
        locked_until = message.locked_until_utc
        assert_equal(receiver.renew_message_lock(message) > locked_until, True)
        inject_fault("lose locks")
        with assert_raises(MessageLockLostError):
            receiver.renew_message_lock(message)
        with assert_raises(MessageLockLostError):
            receiver.complete_message(message)
        assert_equal(receive_one(receiver).delivery_count, 0)


def lock_expiry_counts_as_a_delivery_but_link_closure_does_not(bus, manager):
    manager.create_queue("q")
    send_messages(bus, "q", Message("x"))
    with bus.get_queue_receiver("q") as receiver:
        receive_one(receiver)
    inject_fault("shorten locks")
    with bus.get_queue_receiver("q") as slow, bus.get_queue_receiver("q") as other:
        assert_equal(receive_one(slow).delivery_count, 0)
        assert_equal(receive_one(other).delivery_count, 1)


def a_dropped_connection_counts_as_a_delivery(bus, manager):
    manager.create_queue("q")
    send_messages(bus, "q", Message("x"))
    with bus.get_queue_receiver("q") as receiver:
        receive_one(receiver)
        inject_fault("drop connections")
        with bus.get_queue_receiver("q") as other:
            assert_equal(receive_one(other).delivery_count, 1)


def a_throttled_request_has_no_effect(bus, manager):
    manager.create_queue("q")
    inject_fault("throttle two")
    with assert_raises(ServiceBusServerBusyError):
        send_messages(bus, "q", Message("refused"))
    with assert_raises(HttpResponseError, "throttled"):
        manager.delete_queue("q")
    send_messages(bus, "q", Message("taken"))
    assert_equal(get_bodies(peek_messages(bus, "q")), ["taken"])


def assert_fault_fails_receive(bus, fault, expected_text):
    with (
        assert_raises(ServiceBusError, expected_text),
        bus.get_queue_receiver("q") as receiver,
    ):
        inject_fault(fault)
        receiver.receive_messages(max_wait_time=TIMEOUT_SECONDS)


def a_link_is_detached_when_forced_or_idle(bus, manager):
    manager.create_queue("q")
    assert_fault_fails_receive(bus, "detach links", "force detached")
    assert_fault_fails_receive(bus, "shorten idle", "IdleTimerExpired")


def a_link_is_detached_when_its_token_expires(bus, manager):
    manager.create_queue("q")
    inject_fault("shorten tokens")
    with (
        assert_raises(ServiceBusError, "ExpiredToken"),
        bus.get_queue_receiver("q") as receiver,
    ):
        receiver.receive_messages(max_wait_time=TIMEOUT_SECONDS)


def an_idle_entity_is_deleted_only_with_auto_delete_on_idle(_, manager):
    manager.create_queue("temporary", auto_delete_on_idle="PT5M")
    manager.create_queue("lasting")
    inject_fault("shorten auto-delete")
    wait_until(lambda: [queue.name for queue in manager.list_queues()] == ["lasting"])


def a_transfer_without_credit_is_refused(bus, manager):
    manager.create_queue("q")
    inject_fault("withhold credit")
    # This SDK assumes credit until it receives a flow frame.
    with assert_raises(ServiceBusError):
        send_messages(bus, "q", Message("x"))
    assert_equal(peek_messages(bus, "q"), [])
