"""Creates a queue in the namespace that $ASB names, passes a message through, and deletes it."""

import os
import uuid

import requests
from azure.servicebus import ServiceBusClient, ServiceBusMessage
from azure.servicebus._pyamqp.utils import generate_sas_token

QUEUE = """<entry xmlns="http://www.w3.org/2005/Atom"><content type="application/xml">
<QueueDescription xmlns="http://schemas.microsoft.com/netservices/2010/10/servicebus/connect"/>
</content></entry>"""

url, name = os.environ["ASB"], f"surebus-test-{uuid.uuid4().hex}"
fields = dict(field.split("=", 1) for field in url.rstrip(";").split(";"))
host = fields["Endpoint"].removeprefix("sb://").rstrip("/").split(":")[0]
plain = fields.get("UseDevelopmentEmulator") == "true"
root = fields.get(
    "ManagementEndpoint", f"http://{host}:5300" if plain else f"https://{host}"
)

# The SDK's admin client does not support plain HTTP.
http = requests.Session()
http.trust_env = not plain
http.headers["Content-Type"] = "application/atom+xml"
http.headers["Authorization"] = generate_sas_token(
    root, fields["SharedAccessKeyName"], fields["SharedAccessKey"]
)
queue = f"{root}/{name}?api-version=2021-05"
http.put(queue, QUEUE, timeout=60).raise_for_status()
try:
    with ServiceBusClient.from_connection_string(url) as bus:
        with bus.get_queue_sender(name) as sender:
            sender.send_messages(ServiceBusMessage("hello"))
        with bus.get_queue_receiver(name) as receiver:
            [message] = receiver.receive_messages(max_wait_time=60)
            assert str(message) == "hello"
finally:
    http.delete(queue, timeout=60).raise_for_status()
