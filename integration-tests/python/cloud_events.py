"""Sends CloudEvents as the official SDK writes them: cloud_events.py URL DESTINATION

With no arguments, it prints them in the format of the SDK's AMQP 1.0 binding.
"""

import json
import sys
from base64 import b64encode

import pika
from cloudevents.core.bindings import amqp, kafka, rabbitmq
from cloudevents.core.v1.event import CloudEvent
from confluent_kafka import Producer


def generate_messages(binding):
    """Yields the same ids from two sources. Data is an object, then bytes."""
    for source, encode in [
        ("/binary", binding.to_binary_event),
        ("/structured", binding.to_structured_event),
    ]:
        data = {"text": "Zoë", "cents": 2**64 + 1}
        for number, payload in enumerate([data, json.dumps(data).encode()]):
            attributes = {
                "id": str(number),
                "source": source,
                "type": "com.example.paid",
                "datacontenttype": "application/json",
                "tenant": "acme",
            }
            yield encode(CloudEvent(attributes, payload))


def send_to_rabbitmq(url, exchange):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for message in generate_messages(rabbitmq):
            properties = pika.BasicProperties(
                content_type=message.content_type, headers=message.headers
            )
            channel.basic_publish(
                exchange, "paid", message.body, properties, mandatory=True
            )


def send_to_kafka(url, topic):
    producer = Producer({"bootstrap.servers": url.removeprefix("kafka://")})
    errors = []
    for message in generate_messages(kafka):
        producer.produce(
            topic,
            message.value,
            message.key,
            headers=message.headers,
            on_delivery=lambda error, _: errors.append(error),
        )
    producer.flush(60)
    assert errors == [None] * 4, errors


def print_amqp_messages():
    for message in generate_messages(amqp):
        headers = {
            name: str(value) for name, value in message.application_properties.items()
        }
        body = b64encode(message.application_data).decode()
        print(json.dumps([message.properties["content-type"], headers, body]))


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            print_amqp_messages()
        case [url, topic] if url.startswith("kafka"):
            send_to_kafka(url, topic)
        case [url, exchange]:
            send_to_rabbitmq(url, exchange)
