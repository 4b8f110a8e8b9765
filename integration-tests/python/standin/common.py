"""Helpers for the checks. The Rust test that runs a check provides the server."""

import os
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from azure.servicebus import ServiceBusClient
from azure.servicebus.management import ServiceBusAdministrationClient

TIMEOUT_SECONDS = 60
CA_FILE = os.environ["STANDIN_CA"]


def create_client(url=os.environ["STANDIN_MANAGE"], **options):
    return ServiceBusClient.from_connection_string(url, retry_total=0, **options)


def create_admin_client(url=os.environ["STANDIN_MANAGE"]):
    """The admin client always uses HTTPS, at the connection string's Endpoint."""
    key = [field for field in url.split(";") if field.startswith("SharedAccessKey")]
    url = ";".join([f"Endpoint=sb://{os.environ['STANDIN_HTTPS']}", *key])
    return ServiceBusAdministrationClient.from_connection_string(
        url, connection_verify=CA_FILE, use_env_settings=False, retry_total=0
    )


def inject_fault(fault):
    """Asks the Rust test to inject `fault`, and waits until it has done so."""
    print(fault, flush=True)
    input()


def send_messages(bus, queue, *messages):
    with bus.get_queue_sender(queue) as sender:
        for message in messages:
            sender.send_messages(message)


def receive_exactly(receiver, count):
    messages, deadline = [], time.monotonic() + TIMEOUT_SECONDS
    while len(messages) < count:
        assert time.monotonic() < deadline, f"{len(messages)} of {count} arrived"
        messages += receiver.receive_messages(count - len(messages), max_wait_time=1)
    return messages


def receive_one(receiver):
    return receive_exactly(receiver, 1)[0]


def get_bodies(messages):
    return [str(message) for message in messages]


def peek_messages(bus, queue, **options):
    with bus.get_queue_receiver(queue, **options) as receiver:
        return receiver.peek_messages(100)


def get_time_after(seconds):
    return datetime.now(UTC) + timedelta(seconds=seconds)


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"timed out after {TIMEOUT_SECONDS}s"
        time.sleep(0.1)


def assert_equal(actual, expected):
    assert actual == expected, f"expected {expected!r}, got {actual!r}"


@contextmanager
def assert_raises(error_type, expected_text=""):
    try:
        yield
    except error_type as error:
        assert expected_text in str(error), error
    else:
        raise AssertionError(f"{error_type.__name__} was not raised")
