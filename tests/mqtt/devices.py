"""Usage: devices.py PORT CLIENTS 5|3.1.1 tcp|websockets.

Stock paho clients with a will on "wills", each of which publishes 50 numbered messages a second on "readings" at
QoS 2, connected or not. A broker's retained message on "broker" is its port. It reports as the testkit's `Clients`
expects. When its input ends, it waits for every acknowledgement and disconnects.
"""

import itertools
import select
import sys
import time

import ordered
from paho.mqtt import client as mqtt

PROTOCOL = {"5": mqtt.MQTTv5, "3.1.1": mqtt.MQTTv311}[sys.argv[3]]
PATIENCE = 30

published: set[tuple[int, int]] = set()
acknowledged: set[tuple[int, int]] = set()


def report(*words: object) -> None:
    # One write, since each client has a thread.
    sys.stdout.write(" ".join(map(str, words)) + "\n")
    sys.stdout.flush()


def start(number: int) -> mqtt.Client:
    device = ordered.Client(f"device-{number}", protocol=PROTOCOL, transport=sys.argv[4])
    device.will_set("wills", str(number), qos=1)
    device.on_connect = lambda *_: device.subscribe("broker")
    device.on_message = lambda _device, _data, message: report("connected", number, message.payload.decode())
    device.on_publish = lambda _device, _data, mid: acknowledged.add((number, mid))
    device.on_disconnect = lambda _device, _data, reason, *_: report("closed", number, getattr(reason, "value", reason))
    device.connect("127.0.0.1", int(sys.argv[1]))
    device.loop_start()
    return device


devices = [start(number) for number in range(int(sys.argv[2]))]
serials = itertools.count()
while not select.select([sys.stdin], [], [], 0.02)[0]:
    for number, device in enumerate(devices):
        published.add((number, device.publish("readings", str(next(serials)), qos=2).mid))

deadline = time.monotonic() + PATIENCE
while published - acknowledged and time.monotonic() < deadline:
    time.sleep(0.05)
for number, mid in published - acknowledged:
    report("failed", number, f"publish {mid} was not acknowledged")
for device in devices:
    device.on_disconnect = None
    device.disconnect()
    device.loop_stop()
report("succeeded", len(published))
