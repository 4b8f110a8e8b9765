"""The management API."""

import os
from datetime import timedelta

import requests
from azure.core.exceptions import (
    HttpResponseError,
    ResourceExistsError,
    ResourceNotFoundError,
)
from azure.servicebus import ServiceBusMessage as Message
from azure.servicebus._pyamqp.utils import generate_sas_token
from azure.servicebus.management import CorrelationRuleFilter
from common import (
    CA_FILE,
    assert_equal,
    assert_raises,
    get_bodies,
    get_time_after,
    receive_one,
    send_messages,
)

CONNECT = "http://schemas.microsoft.com/netservices/2010/10/servicebus/connect"


def settings_are_kept_and_can_be_updated(_, manager):
    settings = {
        "lock_duration": timedelta(seconds=90),
        "max_delivery_count": 3,
        "max_size_in_megabytes": 2048,
        "requires_duplicate_detection": True,
        "duplicate_detection_history_time_window": timedelta(days=1),
        "auto_delete_on_idle": timedelta(hours=1),
        "user_metadata": "<a> & b",
    }
    manager.create_queue("Sales/EU", **settings)
    queue = manager.get_queue("sales/eu")
    assert_equal({name: getattr(queue, name) for name in settings}, settings)
    manager.update_queue(queue, max_delivery_count=4)
    assert_equal(manager.get_queue("sales/eu").max_delivery_count, 4)
    with assert_raises(HttpResponseError, "cannot be changed"):
        manager.update_queue(queue, requires_session=True)

    manager.update_topic(manager.create_topic("t"), user_metadata="note")
    assert_equal(manager.get_topic("t").user_metadata, "note")
    manager.update_subscription(
        "t", manager.create_subscription("t", "s"), forward_to="sales/eu"
    )
    assert_equal(
        manager.get_subscription("t", "s").forward_to.endswith("/sales/eu"), True
    )
    manager.delete_topic("t")
    for operation in [
        lambda: manager.get_topic("t"),
        lambda: manager.get_subscription("t", "s"),
        lambda: manager.delete_topic("t"),
    ]:
        with assert_raises(ResourceNotFoundError):
            operation()


def invalid_names_and_settings_are_refused(_, manager):
    manager.create_topic("t" * 260)
    manager.create_topic("taken")
    manager.create_subscription("taken", "s" * 50)
    with assert_raises(ResourceExistsError):
        manager.create_queue("TAKEN")
    for name in ["q" * 261, "two words", "q-", "a:b"]:
        with assert_raises(HttpResponseError, "not a valid name"):
            manager.create_queue(name)
    with assert_raises(HttpResponseError, "not a valid name"):
        manager.create_subscription("taken", "s" * 51)
    for setting in [
        {"lock_duration": "PT301S"},
        {"auto_delete_on_idle": "PT299S"},
        {"max_delivery_count": 0},
    ]:
        with assert_raises(HttpResponseError, "is not valid"):
            manager.create_queue("q", **setting)
    with assert_raises(ResourceNotFoundError):
        manager.create_queue("q", forward_to="missing")
    assert_equal(list(manager.list_queues()), [])


def counts_distinguish_active_scheduled_and_dead_letters(bus, manager):
    manager.create_queue("q")
    later = [
        Message("", scheduled_enqueue_time_utc=get_time_after(3600)) for _ in range(2)
    ]
    send_messages(bus, "q", [Message("") for _ in range(4)] + later)
    with bus.get_queue_receiver("q") as receiver:
        receiver.dead_letter_message(receive_one(receiver))
    queue = manager.get_queue_runtime_properties("q")
    assert_equal(queue.active_message_count, 3)
    assert_equal(queue.scheduled_message_count, 2)
    assert_equal(queue.dead_letter_message_count, 1)
    assert_equal(queue.total_message_count, 6)


def a_long_list_is_paginated(_, manager):
    names = [f"q{number:03}" for number in range(105)]
    for name in names:
        manager.create_queue(name)
    manager.create_topic("t")
    pages = [[queue.name for queue in page] for page in manager.list_queues().by_page()]
    assert_equal(pages, [names[:100], names[100:]])


def a_rule_filters_the_messages_of_a_subscription(bus, manager):
    manager.create_topic("t")
    manager.create_subscription("t", "s")
    rule_filter = CorrelationRuleFilter(label="A", properties={"region": "eu"})
    manager.create_rule("t", "s", "only", filter=rule_filter)
    manager.delete_rule("t", "s", "$Default")
    [rule] = manager.list_rules("t", "s")
    assert_equal(
        (rule.name, rule.filter.label, rule.filter.properties),
        ("only", "A", {"region": "eu"}),
    )
    with bus.get_topic_sender("t") as sender:
        for subject, region in [("A", "us"), ("B", "eu"), ("A", "eu")]:
            properties = {"region": region}
            message = Message(
                subject + region, subject=subject, application_properties=properties
            )
            sender.send_messages(message)
    with bus.get_subscription_receiver("t", "s") as receiver:
        assert_equal(get_bodies(receiver.peek_messages(10)), ["Aeu"])


def malformed_and_unauthorized_requests_are_refused(_, manager):
    manager.create_queue("target")
    root = f"https://{os.environ['STANDIN_HTTPS']}"
    http = requests.Session()
    http.trust_env, http.verify = False, CA_FILE

    def put_queue(
        fields, query="api-version=2021-05", content="application/atom+xml", expiry=None
    ):
        token = generate_sas_token(
            root, "RootManageSharedAccessKey", "SAS_KEY_VALUE", expiry
        )
        body = (
            '<entry xmlns="http://www.w3.org/2005/Atom"><content type="application/xml">'
            f'<QueueDescription xmlns="{CONNECT}">{fields}</QueueDescription></content></entry>'
        )
        headers = {"Authorization": token, "Content-Type": content}
        return http.put(f"{root}/q?{query}", body, headers=headers).status_code

    lock = "<LockDuration>PT1M</LockDuration>"
    count = "<MaxDeliveryCount>5</MaxDeliveryCount>"
    for fields in [count + lock, lock + lock, "<Guess>1</Guess>", "<LockDuration>"]:
        assert_equal(put_queue(fields), 400)
    assert_equal(put_queue(lock, query=""), 400)
    assert_equal(put_queue(lock, content="text/plain"), 400)
    assert_equal(put_queue("<ForwardTo>target</ForwardTo>"), 401)
    assert_equal(put_queue(lock, expiry=1), 401)
    assert_equal(put_queue(lock + count), 201)
