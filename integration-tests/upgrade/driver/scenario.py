"""An upgrade, a period in which both versions run, and a rollback, on one deployment."""

import itertools
import json
import time
from collections import Counter

from programs import CURRENT, RELEASED, TIMEOUT_SECONDS, assert_equal, wait_until_equal

ENDPOINTS = ["plain", "inbox", "ordered"]
SHORT_DELAY_SECONDS = 6
# A message with this delay is still waiting when the scenario ends.
LONG_DELAY_SECONDS = 3000
# Above the claim check threshold of the fixture, and above that of the command.
LARGE_BYTES, CLI_LARGE_BYTES = 5000, 300_000


class Scenario:
    def __init__(self, deployment):
        self.deployment = deployment
        # For each label that must be handled: the handlers, and the fields that they must see.
        self.expected = {}
        self.due_times = {}
        self.labels_by_key = {}
        self.deposits = []
        self.switch_count = 0

    def run(self):
        deployment = self.deployment
        deployment.run_cli(RELEASED, "migrate")
        deployment.query("CREATE TABLE effects (label TEXT NOT NULL)")
        deployment.remove_endpoints_on_exit([*ENDPOINTS, {"late": 1}, {"late": 2}])
        current = self.switch_version(RELEASED, CURRENT)
        released = deployment.start_instance(RELEASED, endpoints=ENDPOINTS, relay=True)
        self.run_both_versions(released, current)
        released.shut_down()
        current.shut_down()
        self.switch_version(CURRENT, RELEASED).shut_down()
        self.check_calls()

    def switch_version(self, writer, reader):
        """Version `writer` stores messages in every state, and version `reader` handles them.

        Returns the running consumer of version `reader`.
        """
        deployment = self.deployment
        self.switch_count += 1
        endpoints = [*ENDPOINTS, {"late": self.switch_count}]
        old_consumer = deployment.start_instance(
            writer, endpoints=ENDPOINTS, relay=True, inject_failures=True
        )
        producer = deployment.start_instance(writer)
        completed = self.create_inbox_rows(producer)
        failed = self.create_failures(producer)
        old_ids = self.get_derived_ids(producer, old_consumer)
        old_consumer.shut_down()
        schedules = self.create_waiting_messages(producer)
        topology = deployment.write_topology(writer, endpoints)
        deployment.run_cli(writer, "provision", topology)

        # The producer keeps its connections and prepared statements through the migration.
        deployment.run_cli(reader, "migrate")
        self.send(producer, "row-after-migration", outbox=True)
        # With the database, `doctor` would report the dead row as a problem.
        deployment.run_cli(
            reader, "doctor", "--topology", topology, with_database=False
        )
        self.check_failures_are_listed(reader, failed)
        # `verify_only` shows that the reader needs nothing which the writer did not provision.
        consumer = deployment.start_instance(
            reader, endpoints=endpoints, relay=True, verify_only=True
        )
        for schedule in schedules:
            consumer.execute({"cancel": schedule})
        for command in ["errors", "skipped"]:
            deployment.run_cli(
                reader, command, "replay", self.get_endpoint_name("plain"), "--all"
            )
        deployment.run_cli(reader, "outbox", "retry", "--all")
        self.check_duplicates_are_dropped(producer, [consumer], completed)
        assert_equal("derived ids", self.get_derived_ids(producer, consumer), old_ids)
        response = self.send(producer, "request", "get-quote", "inbox")
        assert_equal("response", response, self.build_payload(f"{writer}-request"))
        producer.shut_down()

        self.wait_until_handled()
        repeated = [
            call["id"]
            for call in consumer.calls
            if call["handler"] == "audit" and call["id"] in failed
        ]
        assert_equal(
            "calls of a handler that had succeeded before the failure", repeated, []
        )
        redelivered = [
            call for call in consumer.calls if call["id"] == f"{writer}-redelivered"
        ]
        assert redelivered[0]["redeliveries"] > 0, (
            f"the redelivery count is lost: {redelivered}"
        )
        self.wait_until_drained(reader)
        return consumer

    def create_inbox_rows(self, producer):
        """Returns the names of the messages that the inbox has recorded."""
        self.send(producer, "completed", "deposit", "inbox")
        self.send(producer, "completed-large", "deposit", "inbox", size=LARGE_BYTES)
        self.wait_until_deposits_are_recorded()
        return ["completed", "completed-large"]

    def create_failures(self, producer):
        """Creates parked, skipped and redelivered messages, and a dead and a blocked outbox row.

        Returns the ids of the messages for which one handler succeeded and another failed.
        """
        version, late = producer.version, f"late-{self.switch_count}"
        self.send(producer, "parked", failure="permanent")
        self.send(producer, "parked-large", failure="permanent", size=LARGE_BYTES)
        self.send(producer, "redelivered", failure="transient", size=LARGE_BYTES)
        self.send(producer, "skipped", "refund")
        self.send(producer, "dead-row", "job", late, outbox=True, key=late)
        self.send(producer, "blocked-row", "job", late, outbox=True, key=late)
        wait_until_equal(
            "failures",
            lambda: self.get_status(version, "plain", "errors", "skipped", "delayed"),
            # Each earlier version switch has left one delayed message.
            {"errors": 2, "skipped": 1, "delayed": self.switch_count},
        )
        wait_until_equal(
            "outbox rows",
            lambda: self.get_outbox_status(version, "dead", "blocked"),
            {"dead": 1, "blocked": 1},
        )
        return [
            f"{version}-{name}" for name in ["parked", "parked-large", "redelivered"]
        ]

    def create_waiting_messages(self, producer):
        """Sends while no consumer or relay runs. Returns the schedules that must be cancelled."""
        schedules = []
        for path, outbox in [("direct", False), ("row", True)]:
            short_delay = {"outbox": outbox, "delay": SHORT_DELAY_SECONDS}
            long_delay = {"outbox": outbox, "delay": LONG_DELAY_SECONDS}
            self.send(producer, path, outbox=outbox)
            self.send(producer, f"{path}-large", outbox=outbox, size=LARGE_BYTES)
            self.send(producer, f"{path}-event", "event", None, outbox=outbox)
            self.send(producer, f"{path}-deposit", "deposit", "inbox", outbox=outbox)
            for index in range(4):
                self.send(
                    producer,
                    f"{path}-{index}",
                    "job",
                    "ordered",
                    outbox=outbox,
                    key=path,
                )
            self.send(producer, f"{path}-delayed", **short_delay)
            self.send(
                producer, f"{path}-delayed-large", size=LARGE_BYTES, **short_delay
            )
            self.send(producer, f"{path}-scheduled", cancellable=True, **short_delay)
            self.send(
                producer,
                f"{path}-scheduled-event",
                "event",
                None,
                cancellable=True,
                **short_delay,
            )
            self.send(producer, f"{path}-not-due", **long_delay)
            schedules.append(
                self.send(producer, f"{path}-cancelled", cancellable=True, **long_delay)
            )
        self.send_with_cli(producer.version)
        return schedules

    def send_with_cli(self, version):
        plain = self.get_endpoint_name("plain")
        for name, size, message_type, command in [
            ("cli", 0, "job", ["send", plain]),
            ("cli-large", CLI_LARGE_BYTES, "job", ["send", plain]),
            ("cli-event", 0, "event", ["publish", "--topic", "surebus-upgrade.events"]),
        ]:
            label = f"{version}-{name}"
            payload = self.build_payload(label, size=size)
            options = ["--type", message_type, "--id", label, "--header", "tenant=acme"]
            self.deployment.run_cli(
                version, *command, *options, stdin=json.dumps(payload)
            )
            self.expect_calls(
                message_type, "plain", payload=payload, id=label, tenant="acme"
            )

    def check_failures_are_listed(self, version, failed_ids):
        run_cli, plain = self.deployment.run_cli, self.get_endpoint_name("plain")
        small_id, large_id, _ = failed_ids
        parked = {
            message["id"]: message
            for message in run_cli(version, "errors", "show", plain, "--show-body")
        }
        assert_equal("parked ids", set(parked), {small_id, large_id})
        for label, message in parked.items():
            assert_equal(f"body_error of {label}", message.get("body_error"), None)
            expected_payload = self.expected[label][1]["payload"]
            assert_equal(
                f"body of {label}", json.loads(message["body"]), expected_payload
            )
            assert_equal(f"reason of {label}", message["reason"], "permanent")
        assert parked[large_id]["claim_check"], f"{large_id} is not in the claim check"
        fault_ids = {fault["id"] for fault in run_cli(version, "faults", "show", plain)}
        assert small_id in fault_ids, f"{small_id} has no fault among {fault_ids}"
        dead_ids = [row["id"] for row in run_cli(version, "outbox", "list")]
        assert_equal("dead rows", dead_ids, [small_id.replace("parked", "dead-row")])

    def run_both_versions(self, *instances):
        """Both versions send, relay and consume, until each has handled messages from both."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        missing = set(
            itertools.product([RELEASED, CURRENT], instances, ["process", "record"])
        )
        names = []
        for batch in itertools.count():
            for sender, index in itertools.product(instances, range(3)):
                name, outbox = f"shared-{batch}-{index}", index == 0
                self.send(
                    sender, f"{name}-job", outbox=outbox, size=LARGE_BYTES * (index % 2)
                )
                self.send(sender, f"{name}-deposit", "deposit", "inbox", outbox=outbox)
                self.send(
                    sender, f"{name}-keyed", "job", "ordered", outbox=True, key="shared"
                )
                names.append(f"{name}-deposit")
            self.wait_until_handled()
            missing -= {
                (call["id"].split("-")[0], instance, call["handler"])
                for instance in instances
                for call in instance.calls
                if "-shared-" in call["id"] and call["key"] is None
            }
            if not missing:
                break
            cases = [
                (sender, consumer.version, handler)
                for sender, consumer, handler in missing
            ]
            assert time.monotonic() < deadline, (
                f"no call for (sender, consumer, handler) {cases}"
            )
        self.wait_until_deposits_are_recorded()
        for sender in instances:
            self.check_duplicates_are_dropped(
                sender, instances, sorted(set(names))[-6:]
            )

    def check_duplicates_are_dropped(self, sender, consumers, names):
        def count_duplicates():
            return sum(
                consumer.execute("get_counters")["duplicates"] for consumer in consumers
            )

        expected_count = count_duplicates() + len(names)
        for name in names:
            label = f"{sender.version}-{name}"
            command = self.build_command(
                self.expected[label][1]["payload"], "deposit", "inbox"
            )
            sender.execute({"send": command})
        wait_until_equal(
            "duplicates that the inbox dropped",
            lambda: min(count_duplicates(), expected_count),
            expected_count,
        )

    def get_derived_ids(self, producer, consumer):
        """Returns the ids that `consumer` gives to the sends of one fixed message's handler."""

        def get_ids():
            return [call["sent_ids"] for call in consumer.calls if call["sent_ids"]]

        producer.execute(
            {
                "send": self.build_command(
                    self.build_payload("fan-out"), "fan-out", "plain"
                )
            }
        )
        wait_until_equal(
            "whether the fan-out handler ran", lambda: bool(get_ids()), True
        )
        ids = get_ids()[0]
        # No handler takes the type of `typed_key_send`.
        handled_ids = set(ids.values()) - {ids["typed_key_send"]}
        wait_until_equal(
            "derived ids that did not arrive",
            lambda: handled_ids - {call["id"] for call in consumer.calls},
            set(),
        )
        return ids

    def send(
        self,
        sender,
        name,
        message_type="job",
        endpoint="plain",
        *,
        size=0,
        failure=None,
        **options,
    ):
        """Sends a message, or publishes it if `endpoint` is None, and records the expected calls."""
        label = f"{sender.version}-{name}"
        payload = self.build_payload(label, size=size, failure=failure)
        command = self.build_command(payload, message_type, endpoint, **options)
        delay = command["delay_seconds"] or 0
        self.due_times[label] = time.time() + delay
        if delay != LONG_DELAY_SECONDS:
            fields = {
                field: command[field]
                for field in ["id", "key", "correlation_id", "tenant", "payload"]
            }
            self.expect_calls(message_type, endpoint or "plain", **fields)
        if endpoint == "ordered":
            self.labels_by_key.setdefault(command["key"], []).append(label)
        if message_type == "deposit":
            self.deposits.append(label)
            receipt = payload | {"label": f"{label}-receipt"}
            self.expect_calls(
                "job",
                "plain",
                payload=receipt,
                correlation_id=command["correlation_id"],
            )
        return sender.execute({"send": command})

    def expect_calls(self, message_type, endpoint, **fields):
        handlers = {
            "job": ["process", "audit"] if endpoint == "plain" else ["process"],
            "deposit": ["record", "notify"],
            "get-quote": ["quote"],
        }.get(message_type, [message_type])
        fields["endpoint"] = self.get_endpoint_name(endpoint)
        self.expected[fields["payload"]["label"]] = (handlers, fields)

    def build_payload(self, label, *, size=0, failure=None):
        padding = (f"{label} é " * size)[:size]
        return {
            "prefix": self.deployment.prefix,
            "label": label,
            "failure": failure,
            "padding": padding,
        }

    def build_command(
        self,
        payload,
        message_type,
        endpoint,
        *,
        key=None,
        delay=None,
        outbox=False,
        cancellable=False,
    ):
        return {
            "message_type": message_type,
            "endpoint": endpoint and self.get_endpoint_name(endpoint),
            "payload": payload,
            "id": payload["label"],
            "key": key,
            "correlation_id": f"correlation-{payload['label']}",
            "tenant": "acme",
            "delay_seconds": delay,
            "outbox": outbox,
            "cancellable": cancellable,
        }

    def wait_until_handled(self):
        def get_missing_calls():
            actual = {
                (call["payload"]["label"], call["handler"]) for call in self.get_calls()
            }
            return [
                (label, handler)
                for label, (handlers, _) in self.expected.items()
                for handler in handlers
                if (label, handler) not in actual
            ]

        wait_until_equal("missing handler calls", get_missing_calls, [])

    def wait_until_deposits_are_recorded(self):
        """A duplicate that arrived earlier would wait for the inbox's lease to expire."""
        sql = "SELECT message_id FROM surebus_inbox WHERE owner IS NULL AND handler IN ('record', 'notify')"
        wait_until_equal(
            "deposits with no inbox row",
            lambda: Counter(2 * self.deposits) - Counter(self.deployment.query(sql)),
            Counter(),
        )

    def wait_until_drained(self, version):
        """Only the `not-due` messages may remain: one on the broker and one row per version switch."""
        for endpoint in ENDPOINTS:
            delayed = self.switch_count if endpoint == "plain" else 0
            expected = {"waiting": 0, "delayed": delayed, "errors": 0, "skipped": 0}
            wait_until_equal(
                f"status of {endpoint}",
                lambda endpoint=endpoint, fields=expected: self.get_status(
                    version, endpoint, *fields
                ),
                expected,
            )
        rows = {"waiting": 0, "scheduled": self.switch_count, "blocked": 0, "dead": 0}
        wait_until_equal(
            "outbox rows", lambda: self.get_outbox_status(version, *rows), rows
        )

    def check_calls(self):
        calls = sorted(self.get_calls(), key=lambda call: call["time"])
        for call in calls:
            label = call["payload"]["label"]
            if label in {"fan-out", "derived"}:
                continue
            assert call["time"] >= self.due_times.get(label, 0), (
                f"{label} was handled early"
            )
            for field, expected in self.expected[label][1].items():
                assert_equal(f"{field} of {label}", call[field], expected)
        for key, labels in self.labels_by_key.items():
            first_calls = dict.fromkeys(
                call["id"] for call in calls if call["key"] == key
            )
            assert_equal(f"order of key {key}", list(first_calls), labels)
        effects = self.deployment.query("SELECT label FROM effects")
        assert_equal("transactional effects", sorted(effects), sorted(self.deposits))
        leased_calls = [call["id"] for call in calls if call["handler"] == "notify"]
        assert_equal(
            "calls of the leased handler", sorted(leased_calls), sorted(self.deposits)
        )

    def get_calls(self):
        return [
            call for instance in self.deployment.instances for call in instance.calls
        ]

    def get_endpoint_name(self, endpoint):
        return f"{self.deployment.prefix}-{endpoint}"

    def get_status(self, version, endpoint, *fields):
        [status] = self.deployment.run_cli(
            version, "status", self.get_endpoint_name(endpoint)
        )
        return {field: status[field] for field in fields}

    def get_outbox_status(self, version, *fields):
        [status] = self.deployment.run_cli(version, "outbox", "status")
        return {field: status[field] for field in fields}
