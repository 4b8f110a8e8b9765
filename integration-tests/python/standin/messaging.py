"""Sending, receiving and settling."""

import uuid
from datetime import timedelta

from azure.servicebus import ServiceBusMessage as Message
from azure.servicebus import ServiceBusMessageState as State
from azure.servicebus.exceptions import MessageNotFoundError, ServiceBusError
from common import (
    assert_equal,
    assert_raises,
    get_bodies,
    get_time_after,
    peek_messages,
    receive_exactly,
    receive_one,
    send_messages,
    wait_until,
)

DEAD_LETTER_QUEUE = {"sub_queue": "deadletter"}


def a_message_arrives_unchanged_and_is_removed_on_completion(bus, manager):
    manager.create_queue("Orders")
    body = bytes(range(256)) * 800
    fields = {
        "message_id": "m-1",
        "subject": "Charge",
        "correlation_id": "c-1",
        "content_type": "application/json",
        "reply_to": "replies",
    }
    properties = {b"text": b"x", b"int": 7, b"flag": True, b"id": uuid.uuid4()}
    send_messages(
        bus, "ORDERS", Message(body, application_properties=dict(properties), **fields)
    )
    with bus.get_queue_receiver("orders") as receiver:
        message = receive_one(receiver)
        assert_equal(b"".join(message.body), body)
        assert_equal({name: getattr(message, name) for name in fields}, fields)
        assert_equal(message.application_properties, properties)
        assert_equal((message.sequence_number, message.delivery_count), (1, 0))
        assert_equal(message.locked_until_utc > message.enqueued_time_utc, True)
        receiver.complete_message(message)
    assert_equal(peek_messages(bus, "orders"), [])


def batches_arrive_in_order_and_peeks_are_paginated(bus, manager):
    manager.create_queue("q")
    sent = [str(number) for number in range(600)]
    send_messages(bus, "q", [Message(body) for body in sent])
    with bus.get_queue_receiver("q", receive_mode="receiveanddelete") as receiver:
        pages = [receiver.peek_messages(1000) for _ in range(4)]
        assert_equal([len(page) for page in pages], [250, 250, 100, 0])
        assert_equal([body for page in pages for body in get_bodies(page)], sent)
        assert_equal(get_bodies(receive_exactly(receiver, 600)), sent)
    assert_equal(peek_messages(bus, "q"), [])


def abandoning_dead_letters_at_the_max_delivery_count(bus, manager):
    manager.create_queue("q", max_delivery_count=3)
    send_messages(bus, "q", Message("poison"))
    with bus.get_queue_receiver("q") as receiver:
        for delivery_count in range(3):
            message = receive_one(receiver)
            assert_equal(message.delivery_count, delivery_count)
            receiver.abandon_message(message)
    assert_equal(peek_messages(bus, "q"), [])
    assert_equal(
        peek_messages(bus, "q", **DEAD_LETTER_QUEUE)[0].dead_letter_reason,
        "MaxDeliveryCountExceeded",
    )


def a_dead_letter_keeps_its_reason_and_rejects_dead_lettering(bus, manager):
    manager.create_queue("q")
    send_messages(bus, "q", Message("bad"))
    with bus.get_queue_receiver("q") as receiver:
        message = receive_one(receiver)
        receiver.dead_letter_message(message, "declined", "d" * 4096)
    with bus.get_queue_receiver("q", **DEAD_LETTER_QUEUE) as receiver:
        message = receive_one(receiver)
        assert_equal(message.dead_letter_reason, "declined")
        assert_equal(message.dead_letter_error_description, "d" * 4096)
        with assert_raises(ServiceBusError, "cannot be dead-lettered"):
            receiver.dead_letter_message(message)


def a_scheduled_message_is_delivered_when_due_unless_cancelled(bus, manager):
    manager.create_queue("q")
    with bus.get_queue_sender("q") as sender, bus.get_queue_receiver("q") as receiver:
        numbers = sender.schedule_messages(
            [Message("a"), Message("b")], get_time_after(3600)
        )
        assert_equal(
            [message.state for message in peek_messages(bus, "q")],
            [State.SCHEDULED] * 2,
        )
        sender.cancel_scheduled_messages(numbers)
        with assert_raises(MessageNotFoundError):
            sender.cancel_scheduled_messages(numbers)
        due = get_time_after(1)
        sender.send_messages(Message("soon", scheduled_enqueue_time_utc=due))
        message = receive_one(receiver)
        assert_equal(get_time_after(0.001) >= due, True)
        receiver.complete_message(message)
    assert_equal((str(message), peek_messages(bus, "q")), ("soon", []))


def a_deferred_message_is_received_only_by_sequence_number(bus, manager):
    manager.create_queue("q")
    send_messages(bus, "q", Message("later"), Message("now"))
    with bus.get_queue_receiver("q") as receiver:
        later = receive_one(receiver)
        receiver.defer_message(later)
        now = receive_one(receiver)
        assert_equal(str(now), "now")
        with assert_raises(MessageNotFoundError):
            receiver.receive_deferred_messages(now.sequence_number)
        [again] = receiver.receive_deferred_messages(later.sequence_number)
        assert_equal((str(again), again.state), ("later", State.DEFERRED))
        receiver.dead_letter_message(again, "why", "how")
    [dead] = peek_messages(bus, "q", **DEAD_LETTER_QUEUE)
    assert_equal(
        (dead.dead_letter_reason, dead.dead_letter_error_description), ("why", "how")
    )


def duplicates_are_dropped_even_when_scheduled(bus, manager):
    manager.create_queue("q", requires_duplicate_detection=True)
    with bus.get_queue_sender("q") as sender:
        sender.send_messages([Message(body, message_id="a") for body in "12"])
        sender.schedule_messages(Message("3", message_id="a"), get_time_after(3600))
        sender.schedule_messages(Message("4", message_id="b"), get_time_after(3600))
        sender.send_messages(Message("5", message_id="b"))
    assert_equal(get_bodies(peek_messages(bus, "q")), ["1", "4"])


def an_expired_message_is_dropped_or_dead_lettered(bus, manager):
    second = timedelta(seconds=1)
    manager.create_queue("drops", default_message_time_to_live=second)
    manager.create_queue("keeps", dead_lettering_on_message_expiration=True)
    send_messages(bus, "drops", Message("x", time_to_live=3600 * second))
    send_messages(bus, "keeps", Message("x", time_to_live=second), Message("stays"))
    wait_until(lambda: peek_messages(bus, "keeps", **DEAD_LETTER_QUEUE))
    assert_equal(
        peek_messages(bus, "keeps", **DEAD_LETTER_QUEUE)[0].dead_letter_reason,
        "TTLExpiredException",
    )
    assert_equal(get_bodies(peek_messages(bus, "keeps")), ["stays"])
    assert_equal(manager.get_queue_runtime_properties("drops").total_message_count, 0)


def a_subscription_forwards_until_its_target_is_deleted(bus, manager):
    manager.create_queue("q")
    manager.create_topic("t")
    manager.create_subscription("t", "forwards", forward_to="q")
    manager.create_subscription("t", "keeps")
    with bus.get_topic_sender("t") as sender:
        sender.send_messages(Message("first"))
        assert_equal(get_bodies(peek_messages(bus, "q")), ["first"])
        manager.delete_queue("q")
        sender.send_messages(Message("second"))
    with bus.get_subscription_receiver("t", "keeps") as receiver:
        assert_equal(get_bodies(receive_exactly(receiver, 2)), ["first", "second"])
    with bus.get_subscription_receiver(
        "t", "forwards", **DEAD_LETTER_QUEUE
    ) as receiver:
        assert_equal(str(receive_one(receiver)), "second")
