"""Compares the transport's management requests with those of Microsoft's SDK.

Usage: asb_requests.py NAMESPACE REQUESTS, where REQUESTS is JSON. The SDK's requests
for the same entities are intercepted before they are sent.
"""

import json
import sys
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

from azure.core.pipeline.transport import HttpTransport
from azure.servicebus.management import ServiceBusAdministrationClient


class InterceptedRequest(Exception):
    pass


class InterceptingTransport(HttpTransport):
    def send(self, request, **_):
        raise InterceptedRequest(request)

    def open(self):
        pass

    def close(self):
        pass

    def __exit__(self, *_):
        pass


def normalize_xml(element):
    children = [normalize_xml(child) for child in element]
    return element.tag, element.attrib, element.text, children


def normalize_request(target, headers, body):
    """Keeps the parts that the service reads. Paths are case-insensitive."""
    headers = {name.lower(): value for name, value in headers.items()}
    forward = headers.get("servicebussupplementaryauthorization")
    return {
        "path": urlsplit(target).path.lower(),
        "query": urlsplit(target).query,
        "content-type": headers["content-type"],
        "forward": forward and parse_qs(forward)["SharedAccessSignature sr"],
        "body": normalize_xml(ElementTree.fromstring(body)),
    }


def generate_sdk_requests(namespace):
    admin = ServiceBusAdministrationClient.from_connection_string(
        f"Endpoint=sb://{namespace};SharedAccessKeyName=k;SharedAccessKey=v",
        api_version="2021-05",
        transport=InterceptingTransport(),
    )
    sizes = {"max_size_in_megabytes": 2048, "max_message_size_in_kilobytes": 4096}
    queue = {
        "lock_duration": timedelta(seconds=90),
        "dead_lettering_on_message_expiration": True,
        "max_delivery_count": 10,
        **sizes,
    }
    detection = {
        "requires_duplicate_detection": True,
        "duplicate_detection_history_time_window": timedelta(days=1, hours=2),
    }
    expiry = {
        "default_message_time_to_live": timedelta(hours=1),
        "dead_lettering_on_message_expiration": False,
    }
    forwarding = {"forward_to": "work", "dead_lettering_on_message_expiration": True}
    for create, names, options in [
        (admin.create_queue, ["work"], queue | detection),
        (admin.create_queue, ["work_suspect"], queue),
        (admin.create_queue, ["work_skipped"], queue),
        (admin.create_queue, ["work_fault"], queue | expiry),
        (admin.create_topic, ["job"], sizes | {"support_ordering": True}),
        (admin.create_subscription, ["job", "work"], forwarding),
    ]:
        try:
            create(*names, **options)
        except InterceptedRequest as intercepted:
            [request] = intercepted.args
            yield normalize_request(request.url, request.headers, request.body)


def main(namespace, requests):
    normalized = (normalize_request(*request) for request in json.loads(requests))
    unmatched = {request["path"]: request for request in normalized}
    for expected in generate_sdk_requests(namespace):
        actual = unmatched.pop(expected["path"])
        assert actual == expected, f"actual:   {actual}\nexpected: {expected}"
        print(expected["path"])
    assert not unmatched, unmatched


if __name__ == "__main__":
    main(*sys.argv[1:])
