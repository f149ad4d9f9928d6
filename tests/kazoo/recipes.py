"""Usage: recipes.py CONNECT_STRING.

For each input line "RECIPE PATH" it acquires with stock kazoo and prints "held PATH". At the next
line it releases.
"""

import sys

from kazoo.client import KazooClient


def hold(path):
    print("held", path, flush=True)
    sys.stdin.readline()


client = KazooClient(sys.argv[1])
client.start()
locks = {"mutex": client.Lock, "read": client.ReadLock, "write": client.WriteLock, "semaphore": client.Semaphore}
for line in iter(sys.stdin.readline, ""):
    recipe, path = line.split()
    if recipe == "lead":
        client.Election(path, "peer").run(hold, path)
    else:
        with locks[recipe](path):
            hold(path)
client.stop()
