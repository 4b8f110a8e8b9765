"""Runs the billing scenario with confluent-kafka: kafka_client.py URL"""

import sys
from contextlib import closing

from billing_scenario import Message, run_scenario
from confluent_kafka import (
    OFFSET_BEGINNING,
    Consumer,
    KafkaError,
    KafkaException,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import AdminClient, NewTopic

PROPERTIES = ["message-id", "message-type", "content-type", "correlation-id"]
TYPED_HEADERS = {"text": "naïve", "empty": "", "null": None, "binary": b"\xff\xfe\x00"}


def decode_if_utf8(value):
    try:
        return None if value is None else value.decode()
    except UnicodeDecodeError:
        return value


class Kafka:
    typed_headers = TYPED_HEADERS

    def __init__(self, servers):
        self.servers = {"bootstrap.servers": servers}
        self.producer = Producer(self.servers | {"enable.idempotence": True})
        self.readers = {}

    def close(self):
        for reader in self.readers.values():
            reader.close()

    def subscribe(self, topic):
        admin = AdminClient(self.servers)
        try:
            admin.create_topics([NewTopic(topic, 2)])[topic].result()
        except KafkaException as error:
            if error.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                raise
        return topic

    def send(self, endpoint, message):
        values = [
            message.id,
            message.type,
            message.content_type,
            message.correlation_id,
        ]
        headers = [pair for pair in zip(PROPERTIES, values) if pair[1] is not None]
        errors = []
        self.producer.produce(
            endpoint,
            message.body,
            headers=headers + list(message.headers.items()),
            on_delivery=lambda error, _: errors.append(error),
        )
        self.producer.flush(60)
        assert errors == [None], errors

    def receive(self, source):
        if source not in self.readers:
            reader = Consumer(self.servers | {"group.id": "python"})
            partitions = reader.list_topics(source, 60).topics[source].partitions
            if not partitions:
                reader.close()
                return None
            reader.assign(
                [
                    TopicPartition(source, index, OFFSET_BEGINNING)
                    for index in partitions
                ]
            )
            self.readers[source] = reader
        record = self.readers[source].poll(0.5)
        if record is None:
            return None
        assert record.error() is None, record.error()
        headers = {name: decode_if_utf8(value) for name, value in record.headers()}
        properties = [headers.pop(name, None) for name in PROPERTIES]
        return Message(record.value(), *properties, headers)


if __name__ == "__main__":
    with closing(Kafka(sys.argv[1].removeprefix("kafka://"))) as client:
        run_scenario(client)
