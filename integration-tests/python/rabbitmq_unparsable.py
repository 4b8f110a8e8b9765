"""Sends numbered notes; lapin cannot parse the odd ones: rabbitmq_unparsable.py URL QUEUE"""

import sys

import pika
from rabbitmq_client import encode_sized, preserve_header_types

BINARY = b"\xff\xfe"


def build_nested_array(depth):
    return encode_sized(b"A", build_nested_array(depth - 1) if depth > 1 else b"")


# The properties and the headers of each unparsable note.
UNPARSABLE_CASES = [
    (
        {
            "correlation_id": BINARY,
            "reply_to": BINARY,
            "content_type": BINARY,
            "app_id": BINARY,
        },
        {},
    ),
    ({"message_id": BINARY}, {}),
    ({"message_id": b"\xff" * 255}, {}),
    ({}, {BINARY: True}),
    ({}, {"inner": [{BINARY: 1}]}),
    ({}, {"deep": build_nested_array(64)}),
    ({"routing_key": BINARY}, {}),
    ({"type": BINARY}, {}),
]

url, queue = sys.argv[1:]
with pika.BlockingConnection(pika.URLParameters(url)) as connection:
    preserve_header_types()
    channel = connection.channel()
    channel.confirm_delivery()
    # Only an exchange that ignores the routing key routes a binary one.
    channel.exchange_declare(queue, "fanout", auto_delete=True)
    channel.queue_bind(queue, queue)
    notes = [note for case in UNPARSABLE_CASES for note in [({}, {}), case]]
    for number, (properties, headers) in enumerate(notes):
        all_headers = {"tenant": "acme", **headers}
        fields = {"type": "test.note", "headers": all_headers, **properties}
        key = fields.pop("routing_key", "")
        channel.basic_publish(queue, key, str(number), pika.BasicProperties(**fields))
