"""Runs the billing scenario with Microsoft's SDK: asb_client.py URL ADMIN_URL CA_FILE"""

import sys
import uuid
from contextlib import ExitStack

from azure.servicebus import (
    ServiceBusClient,
    ServiceBusReceiveMode,
    ServiceBusSubQueue,
)
from azure.servicebus.amqp import AmqpAnnotatedMessage
from azure.servicebus.management import ServiceBusAdministrationClient
from billing_scenario import Message, run_scenario


def decode_text(value):
    """The SDK returns AMQP strings as bytes."""
    return value.decode() if isinstance(value, bytes) else value


class ServiceBus:
    def __init__(self, bus, admin, stack):
        self.bus, self.admin, self.stack = bus, admin, stack
        self.receivers = {}
        self.typed_headers = {
            "boolean": True,
            "int": -32,
            "double": 0.1,
            "uuid": uuid.UUID(int=7),
            "null": None,
            "text": "naïve",
            "empty": "",
        }

    def subscribe(self, topic):
        self.admin.create_topic(topic)
        self.admin.create_subscription(topic, "python")
        self.open_receiver(topic, self.bus.get_subscription_receiver, topic, "python")
        return topic

    def send(self, endpoint, message):
        properties = {
            "message_id": message.id,
            "subject": message.type,
            "content_type": message.content_type,
            "correlation_id": message.correlation_id,
        }
        annotated = AmqpAnnotatedMessage(
            data_body=[message.body],
            properties=properties,
            application_properties=dict(message.headers),
        )
        with self.bus.get_queue_sender(endpoint) as sender:
            sender.send_messages(annotated)

    def open_receiver(self, source, get_receiver, *names, **options):
        mode = ServiceBusReceiveMode.RECEIVE_AND_DELETE
        receiver = get_receiver(*names, receive_mode=mode, **options)
        self.receivers[source] = self.stack.enter_context(receiver)

    def receive(self, source):
        queue = source.removesuffix("_error")
        sub_queue = ServiceBusSubQueue.DEAD_LETTER if queue != source else None
        if source not in self.receivers:
            get_receiver = self.bus.get_queue_receiver
            self.open_receiver(source, get_receiver, queue, sub_queue=sub_queue)
        received = self.receivers[source].receive_messages(1, max_wait_time=0.5)
        if not received:
            return None
        [message] = received
        properties = message.application_properties or {}
        headers = {
            decode_text(name): decode_text(value) for name, value in properties.items()
        }
        if sub_queue:
            assert message.dead_letter_reason == headers["surebus-reason"], headers
            assert message.dead_letter_error_description == headers["surebus-error"]
            del headers["DeadLetterReason"], headers["DeadLetterErrorDescription"]
        return Message(
            b"".join(message.body),
            headers.get("surebus-id", message.message_id),
            message.subject,
            message.content_type,
            message.correlation_id,
            headers,
        )


def main(url, admin_url, ca_file):
    with ExitStack() as stack:
        bus = stack.enter_context(ServiceBusClient.from_connection_string(url))
        admin = ServiceBusAdministrationClient.from_connection_string(
            admin_url, connection_verify=ca_file, use_env_settings=False
        )
        run_scenario(ServiceBus(bus, stack.enter_context(admin), stack))


if __name__ == "__main__":
    main(*sys.argv[1:])
