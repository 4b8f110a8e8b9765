"""Runs the billing scenario with pika: rabbitmq_client.py URL"""

import sys
from struct import pack

import pika
from billing_scenario import Message, run_scenario
from pika import data


class EncodedValue(bytes):
    """An encoded header value. pika cannot write every type, and decodes several alike."""


def encode_sized(tag, content):
    return EncodedValue(tag + pack(">I", len(content)) + content)


TYPED_HEADERS = {
    "boolean": EncodedValue(b"t\x01"),
    "i8": EncodedValue(b"b" + pack(">b", -8)),
    "u8": EncodedValue(b"B" + pack(">B", 200)),
    "i16": EncodedValue(b"s" + pack(">h", -16)),
    "u16": EncodedValue(b"u" + pack(">H", 60_000)),
    "i32": EncodedValue(b"I" + pack(">i", -32)),
    "u32": EncodedValue(b"i" + pack(">I", 4_000_000_000)),
    "i64": EncodedValue(b"l" + pack(">q", -(2**62))),
    "float": EncodedValue(b"f" + pack(">f", 1.5)),
    "double": EncodedValue(b"d" + pack(">d", 0.1)),
    "decimal": EncodedValue(b"D" + pack(">BI", 2, 1999)),
    "timestamp": EncodedValue(b"T" + pack(">Q", 1_700_000_000)),
    "void": EncodedValue(b"V"),
    "text": "naïve",
    "empty": "",
    "binary-text": encode_sized(b"S", b"\xff\xfe\x00"),
    "bytes": encode_sized(b"x", b"plain"),
    "array": encode_sized(b"A", b"t\x00" + encode_sized(b"S", b"two")),
    "table": encode_sized(b"F", b"\x01a" + encode_sized(b"F", b"\x01bV")),
}


def preserve_header_types():
    """Makes pika write and read every non-text header value as `EncodedValue`."""
    encode, decode = data.encode_value, data.decode_value

    def encode_value(pieces, value):
        if not isinstance(value, EncodedValue):
            return encode(pieces, value)
        pieces.append(value)
        return len(value)

    def decode_value(encoded, start):
        value, end = decode(encoded, start)
        if isinstance(value, str):
            return value, end
        return EncodedValue(encoded[start:end]), end

    data.encode_value, data.decode_value = encode_value, decode_value


class RabbitMq:
    typed_headers = TYPED_HEADERS

    def __init__(self, connection):
        self.channel = connection.channel()
        self.channel.confirm_delivery()

    def subscribe(self, topic):
        self.channel.exchange_declare(topic, "fanout", durable=True)
        queue = self.channel.queue_declare("", exclusive=True).method.queue
        self.channel.queue_bind(queue, topic)
        return queue

    def send(self, endpoint, message):
        properties = pika.BasicProperties(
            message_id=message.id,
            type=message.type,
            content_type=message.content_type,
            correlation_id=message.correlation_id,
            headers=message.headers or None,
            delivery_mode=pika.DeliveryMode.Persistent,
        )
        self.channel.basic_publish(
            "", endpoint, message.body, properties, mandatory=True
        )

    def receive(self, source):
        method, properties, body = self.channel.basic_get(source, auto_ack=True)
        if method is None:
            return None
        assert properties.delivery_mode == pika.DeliveryMode.Persistent.value
        headers = dict(properties.headers or {})
        # The broker adds this header on delivery.
        headers.pop("x-delivery-count", None)
        return Message(
            body,
            properties.message_id,
            properties.type,
            properties.content_type,
            properties.correlation_id,
            headers,
        )


if __name__ == "__main__":
    with pika.BlockingConnection(pika.URLParameters(sys.argv[1])) as connection:
        # After connecting, because pika decodes the broker's capabilities with the same code.
        preserve_header_types()
        run_scenario(RabbitMq(connection))
