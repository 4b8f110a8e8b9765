"""Limits, rights and tokens."""

import os
import time

from azure.core.credentials import AccessToken
from azure.core.exceptions import ClientAuthenticationError
from azure.servicebus import ServiceBusClient, TransportType
from azure.servicebus import ServiceBusMessage as Message
from azure.servicebus._pyamqp.utils import generate_sas_token
from azure.servicebus.amqp import AmqpAnnotatedMessage
from azure.servicebus.exceptions import (
    MessageSizeExceededError,
    MessagingEntityDisabledError,
    ServiceBusAuthenticationError,
    ServiceBusAuthorizationError,
    ServiceBusError,
)
from azure.servicebus.management import ServiceBusAdministrationClient
from common import (
    CA_FILE,
    assert_equal,
    assert_raises,
    create_admin_client,
    create_client,
    get_bodies,
    get_time_after,
    peek_messages,
    receive_one,
    send_messages,
)

MANAGE = os.environ["STANDIN_MANAGE"]
FIELDS = dict(field.split("=", 1) for field in MANAGE.split(";"))


def oversized_messages_and_properties_are_refused(bus, manager):
    manager.create_queue("q")
    with assert_raises(MessageSizeExceededError):
        send_messages(bus, "q", Message(b"x" * 256 * 1024))
    with assert_raises(ServiceBusError, "larger than 32768"):
        send_messages(
            bus, "q", Message("x", application_properties={"a": "x" * 33_000})
        )
    large_properties = {name: "x" * 30_000 for name in "abc"}
    with assert_raises(ServiceBusError, "larger than 65536"):
        send_messages(
            bus,
            "q",
            [Message("fine"), Message("x", application_properties=large_properties)],
        )
    for field in ["message_id", "group_id"]:
        message = AmqpAnnotatedMessage(data_body=b"x", properties={field: "i" * 129})
        with assert_raises(ServiceBusError, "longer than 128"):
            send_messages(bus, "q", message)
    assert_equal(peek_messages(bus, "q"), [])
    send_messages(bus, "q", Message("x"))
    with bus.get_queue_receiver("q") as receiver:
        message = receive_one(receiver)
        with assert_raises(ServiceBusError, "longer than 4096"):
            receiver.dead_letter_message(message, "r" * 4097)
    assert_equal(get_bodies(peek_messages(bus, "q")), ["x"])


def an_entity_that_cannot_serve_a_link_refuses_it(bus, manager):
    manager.create_queue("off", status="SendDisabled")
    manager.create_queue("forwards", forward_to="off")
    manager.create_topic("t")
    with assert_raises(ServiceBusError):
        send_messages(bus, "missing", Message("x"))
    with assert_raises(MessagingEntityDisabledError):
        send_messages(bus, "off", Message("x"))
    with assert_raises(ServiceBusError, "auto-forwarding"):
        peek_messages(bus, "forwards")
    with assert_raises(ServiceBusError, "from a topic"):
        peek_messages(bus, "t")


def a_key_has_only_its_own_rights(_, manager):
    manager.create_queue("q")
    send_only, listen_only = os.environ["STANDIN_SEND"], os.environ["STANDIN_LISTEN"]
    with (
        create_client(send_only) as send_client,
        create_client(listen_only) as listen_client,
    ):
        send_messages(send_client, "q", Message("x"))
        with send_client.get_queue_sender("q") as sender:
            sender.cancel_scheduled_messages(
                sender.schedule_messages(Message(""), get_time_after(99))
            )
        with assert_raises(ServiceBusAuthorizationError, "'Send' claim"):
            send_messages(listen_client, "q", Message("y"))
        with assert_raises(ServiceBusAuthorizationError, "'Listen' claim"):
            peek_messages(send_client, "q")
        assert_equal(get_bodies(peek_messages(listen_client, "q")), ["x"])
    with assert_raises(ClientAuthenticationError):
        create_admin_client(listen_only).get_queue("q")


def a_signature_must_be_valid_and_cover_the_entity(bus, manager):
    manager.create_queue("q")

    def send_with(path="q", key=FIELDS["SharedAccessKey"]):
        endpoint, name = FIELDS["Endpoint"], FIELDS["SharedAccessKeyName"]
        token = generate_sas_token(f"{endpoint}/{path}", name, key)
        url = f"Endpoint={endpoint};SharedAccessSignature={token}"
        with create_client(f"{url};UseDevelopmentEmulator=true") as signed:
            send_messages(signed, "q", Message(path))

    send_with()
    send_with(path="")
    for invalid_arguments in [{"key": "guess"}, {"path": "q2"}]:
        with assert_raises(ServiceBusAuthenticationError):
            send_with(**invalid_arguments)
    assert_equal(get_bodies(peek_messages(bus, "q")), ["q", ""])


class StaticTokenCredential:
    def __init__(self, token):
        self.token = token

    def get_token(self, *_scopes, **_options):
        return AccessToken(self.token, int(time.time()) + 3600)


def only_unexpired_bearer_tokens_are_accepted_over_tls(bus, _):
    def create_manager(token):
        return ServiceBusAdministrationClient(
            os.environ["STANDIN_HTTPS"],
            StaticTokenCredential(token),
            connection_verify=CA_FILE,
            use_env_settings=False,
        )

    def send_with(token):
        # The SDK accepts a TLS port only through custom_endpoint_address.
        route = {
            "custom_endpoint_address": os.environ["STANDIN_AMQPS"],
            "transport_type": TransportType.Amqp,
            "connection_verify": CA_FILE,
        }
        with ServiceBusClient(
            "localhost", StaticTokenCredential(token), retry_total=0, **route
        ) as secure:
            send_messages(secure, "q", Message(token))

    create_manager("current").create_queue("q")
    send_with("current")
    for token in ["expired", "unknown"]:
        # Behind a custom endpoint, the SDK reports a refused token as a connection error.
        with assert_raises(ServiceBusError, "amqp:client-error"):
            send_with(token)
        with assert_raises(ClientAuthenticationError):
            create_manager(token).get_queue("q")
    assert_equal(get_bodies(peek_messages(bus, "q")), ["current"])
