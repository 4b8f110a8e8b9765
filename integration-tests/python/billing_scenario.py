"""Tests `examples/billing` as a non-Rust service would, using only docs/wire.md.

The scenario is broker-independent. A client implements `Client` and calls `run_scenario`.
"""

import codecs
import json
import time
import uuid
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

CHARGE = "billing.charge-card"
CHARGED = "billing.card-charged"
COLLECT_TIMEOUT_SECONDS = 60


@dataclass
class Message:
    body: bytes
    id: str | None = field(default_factory=lambda: str(uuid.uuid4()))
    type: str | None = CHARGE
    content_type: str | None = "application/json"
    correlation_id: str | None = None
    headers: dict = field(default_factory=dict)


class Client(Protocol):
    # One header per value type that the broker supports, as `receive` returns them.
    typed_headers: dict

    def subscribe(self, topic: str) -> str:
        """Subscribes to `topic`, and returns the source name to pass to `receive`."""

    def send(self, endpoint: str, message: Message) -> None:
        """Returns once the broker has confirmed the message."""

    def receive(self, source: str) -> Message | None:
        """Receives from a subscription, or from a queue such as `billing_error`."""


def encode_order(order_id, card="ok", **extra_fields):
    fields = {"order_id": order_id, "amount_cents": 1200, "card": card, **extra_fields}
    return json.dumps(fields, ensure_ascii=False).encode()


def build_chargeable(typed_headers):
    """Messages that must be charged, by order id."""
    latin1 = encode_order("Zoë").decode().encode("latin-1")
    return {
        "good": Message(encode_order("good"), correlation_id="checkout-7"),
        "flaky": Message(encode_order("flaky", "flaky"), headers=typed_headers),
        "no-id": Message(encode_order("no-id"), id=None),
        "no-id-either": Message(encode_order("no-id-either", "flaky"), id=None),
        "more-fields": Message(encode_order("more-fields", coupon={"code": [1]})),
        "bom": Message(codecs.BOM_UTF8 + encode_order("bom")),
        "utf-8": Message(
            encode_order("utf-8"), content_type="application/json; charset=UTF-8"
        ),
        "Zoë": Message(latin1, content_type="application/json; charset=ISO-8859-1"),
        "no-content-type": Message(encode_order("no-content-type"), content_type=None),
    }


def build_unchargeable(typed_headers):
    """Messages that must be parked, as (queue suffix, reason, message)."""
    headers = {"tenant": "acme", **typed_headers}
    nested = b'{"order_id": ' + b"[" * 50_000 + b"]" * 50_000 + b"}"
    cases = [
        (
            "error",
            "permanent",
            Message(encode_order("declined", "declined"), correlation_id="c-8"),
        ),
        (
            "error",
            "permanent",
            Message(codecs.BOM_UTF8 + encode_order("anon", "declined"), id=None),
        ),
        ("error", "undecodable", Message(b'{"order_id": "broken", ')),
        ("error", "undecodable", Message(nested)),
        ("error", "undecodable", Message(bytes(range(256)), content_type=None)),
        ("error", "undecodable", Message(b"")),
        (
            "skipped",
            "unknown-type",
            Message(encode_order("refund"), type="billing.refund"),
        ),
        ("skipped", "unknown-type", Message(encode_order("untyped"), type=None)),
    ]
    for _, _, message in cases:
        message.headers = headers
    return cases


def collect_messages(client, source, count):
    messages, deadline = [], time.monotonic() + COLLECT_TIMEOUT_SECONDS
    while len(messages) < count:
        assert time.monotonic() < deadline, (
            f"{source} returned {len(messages)} of {count} messages"
        )
        if message := client.receive(source):
            messages.append(message)
        else:
            time.sleep(0.02)
    return messages


def check_charged(client, subscription, sent):
    events = {
        json.loads(event.body)["order_id"]: event
        for event in collect_messages(client, subscription, len(sent))
    }
    assert events.keys() == sent.keys(), events.keys()
    for order_id, command in sent.items():
        event = events[order_id]
        cause = event.headers["surebus-causation-id"]
        assert (event.type, event.content_type) == (CHARGED, "application/json"), event
        assert cause and cause == (command.id or cause), event
        assert event.correlation_id == (command.correlation_id or cause), event
        print("charged", order_id)


def check_parked(copy, original, reason):
    sender_headers = {
        name: value
        for name, value in copy.headers.items()
        if not name.startswith("surebus-")
    }
    assert sender_headers == original.headers, (sender_headers, original.headers)
    assert copy.id and copy.id == (original.id or copy.id), copy.id
    for name in ["type", "content_type", "correlation_id"]:
        assert getattr(copy, name) == getattr(original, name), name
    assert copy.headers["surebus-reason"] == reason, copy.headers
    assert copy.headers["surebus-error"] and copy.headers["surebus-host"], copy.headers
    datetime.fromisoformat(copy.headers["surebus-parked-at"])


def check_fault(fault, parked):
    reason = parked.headers["surebus-reason"]
    assert (fault["endpoint"], fault["message_type"]) == ("billing", CHARGE), fault
    [failure] = fault["failures"]
    assert (failure["handler"], failure["reason"]) == ("charge", reason), fault
    if reason == "permanent":
        assert fault["message"] == json.loads(parked.body), fault
        assert (failure["attempts"], failure["errors"]) == (
            1,
            ["the card was declined"],
        ), fault
    else:
        assert fault["message"] is None and failure["errors"], fault
    datetime.fromisoformat(fault["time"])


def run_scenario(client: Client):
    """Checks where each message ends up, and prints the expected service output."""
    subscription = client.subscribe(CHARGED)
    good, bad = (
        build_chargeable(client.typed_headers),
        build_unchargeable(client.typed_headers),
    )
    for message in [*(message for _, _, message in bad), *good.values()]:
        client.send("billing", message)
    check_charged(client, subscription, good)

    parked = {}
    for queue in ["error", "skipped"]:
        cases = [
            (reason, message)
            for expected_queue, reason, message in bad
            if expected_queue == queue
        ]
        parked[queue] = collect_messages(client, f"billing_{queue}", len(cases))
        by_body = {copy.body: copy for copy in parked[queue]}
        for reason, original in cases:
            assert original.body in by_body, (
                f"{original.body[:40]} is not in billing_{queue}"
            )
            check_parked(by_body[original.body], original, reason)

    errors = {copy.id: copy for copy in parked["error"]}
    for report in collect_messages(client, "billing_fault", len(errors)):
        assert report.type == f"{CHARGE}_fault", report.type
        fault = json.loads(report.body)
        check_fault(fault, errors.pop(fault["message_id"]))

    last = {"last": Message(encode_order("last"))}
    client.send("billing", last["last"])
    check_charged(client, subscription, last)
    for source in [subscription, "billing_error", "billing_skipped", "billing_fault"]:
        assert client.receive(source) is None, f"{source} has an unexpected message"
