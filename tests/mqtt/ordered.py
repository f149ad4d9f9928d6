"""A paho client whose first packet on a connection is always its CONNECT.

paho 1.6 makes a new socket visible before it queues the CONNECT. A publish from another thread can come between the
two, and the broker then hangs up.
"""

import threading

from paho.mqtt import client as mqtt

TURN = threading.RLock()


class Client(mqtt.Client):  # type: ignore[misc]
    def reconnect(self) -> object:
        with TURN:
            return super().reconnect()

    def publish(self, topic: str, payload: str, qos: int) -> mqtt.MQTTMessageInfo:
        with TURN:
            return super().publish(topic, payload, qos)
