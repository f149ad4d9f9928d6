"""Usage: client.py PORT CLIENTS 5|3.1.1.

Stock paho clients, each of which publishes at QoS 1 ten times a second, connected or not. A broker's retained
message on "broker" is its port. It reports as the testkit's `Clients` expects. When its input ends, it waits for
every acknowledgement.
"""

import select
import sys
import time

import ordered
from paho.mqtt import client as mqtt

PROTOCOL = {"5": mqtt.MQTTv5, "3.1.1": mqtt.MQTTv311}[sys.argv[3]]
PATIENCE = 30

published, acknowledged = set(), set()


def report(*words):
    # One write, since each client has a thread.
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()


def on_disconnect(_paho, client, reason, _properties=None):
    # A broker's reason is an object. A plain number is paho's own, such as 7 for a lost connection.
    report("closed", client, getattr(reason, "value", reason))


def start(client):
    paho = ordered.Client(f"client-{client}", userdata=client, protocol=PROTOCOL)
    paho.on_connect = lambda *_: paho.subscribe("broker")
    paho.on_message = lambda _paho, _client, message: report("connected", client, message.payload.decode())
    paho.on_publish = lambda _paho, _client, mid: acknowledged.add((client, mid))
    paho.on_disconnect = on_disconnect
    paho.connect("127.0.0.1", int(sys.argv[1]))
    paho.loop_start()
    return paho


clients = [start(client) for client in range(int(sys.argv[2]))]
while not select.select([sys.stdin], [], [], 0.1)[0]:
    for client, paho in enumerate(clients):
        published.add((client, paho.publish("readings", "21.5", qos=1).mid))

deadline = time.monotonic() + PATIENCE
while published - acknowledged and time.monotonic() < deadline:
    time.sleep(0.05)
for client, mid in published - acknowledged:
    report("failed", client, f"publish {mid} was not acknowledged")
report("succeeded", len(acknowledged))
