"""Sessions."""

from azure.servicebus import NEXT_AVAILABLE_SESSION as NEXT
from azure.servicebus import ServiceBusMessage as Message
from azure.servicebus.exceptions import (
    OperationTimeoutError,
    ServiceBusError,
    SessionCannotBeLockedError,
)
from common import (
    assert_equal,
    assert_raises,
    get_bodies,
    inject_fault,
    receive_exactly,
    receive_one,
    send_messages,
)


def accept_session(bus, session, **options):
    return bus.get_queue_receiver("q", session_id=session, **options)


def a_session_has_one_receiver_and_keeps_its_order(bus, manager):
    manager.create_queue("q", requires_session=True)
    send_messages(
        bus, "q", *(Message(body, session_id=body[0]) for body in ["b1", "a1", "b2"])
    )
    with accept_session(bus, NEXT) as b, accept_session(bus, NEXT) as a:
        assert_equal((b.session.session_id, a.session.session_id), ("b", "a"))
        with assert_raises(SessionCannotBeLockedError), accept_session(bus, "b"):
            pass
        with (
            assert_raises(OperationTimeoutError),
            accept_session(bus, NEXT, max_wait_time=1),
        ):
            pass
        b.abandon_message(receive_one(b))
        assert_equal(get_bodies(receive_exactly(b, 2)), ["b1", "b2"])
        assert_equal(str(receive_one(a)), "a1")
        b.session.set_state("kept")
        locked_until = b.session.locked_until_utc
        assert_equal(b.session.renew_lock() > locked_until, True)
    with accept_session(bus, "b") as b:
        assert_equal(b.session.get_state(), b"kept")
        assert_equal(
            [message.delivery_count for message in receive_exactly(b, 2)], [1, 0]
        )


def a_waiting_receiver_gets_the_session_whose_lock_expires(bus, manager):
    manager.create_queue("q", requires_session=True)
    send_messages(bus, "q", Message("x", session_id="s"))
    with accept_session(bus, "s") as slow:
        receive_one(slow)
        inject_fault("shorten locks")
        slow.session.renew_lock()
        inject_fault("restore locks")
        with accept_session(bus, NEXT) as other:
            assert_equal(receive_one(other).delivery_count, 1)
        with assert_raises(ServiceBusError, "lock"):
            slow.session.renew_lock()


def session_use_must_match_requires_session(bus, manager):
    manager.create_queue("q", requires_session=True)
    manager.create_queue("plain")
    with assert_raises(ServiceBusError, "SessionId was not set"):
        send_messages(bus, "q", Message("x"))
    with assert_raises(ServiceBusError, "non-sessionful"), accept_session(bus, None):
        pass
    receiver = bus.get_queue_receiver("plain", session_id="s")
    with assert_raises(ServiceBusError, "does not require sessions"), receiver:
        pass
