"""No asyncio and no FlatBuffers: threads, JSON messages and string IDs."""

import json
import queue
import threading

from taskreg import TaskError, TaskRegistry

tasks = TaskRegistry()
inbox = queue.Queue()


def replica(name, free_bytes, request):
    fits = len(request["value"]) <= free_bytes
    reply = json.dumps({"id": request["id"], "from": name, "stored": fits, "reason": None if fits else "disk full"})
    # This network delivers everything twice.
    inbox.put(reply)
    inbox.put(reply)


def receive():
    while True:
        reply = json.loads(inbox.get())
        tasks.process_response(reply["id"], reply, sender=reply["from"], ok=reply["stored"])


def write(request_id, value):
    task = tasks.schedule_once(request_id, 2, timeout=0.5)
    for name, free_bytes in {"a": 100, "b": 10, "c": 0}.items():
        threading.Thread(target=replica, args=(name, free_bytes, {"id": request_id, "value": value})).start()
    try:
        print(request_id, "is on", sorted(reply["from"] for reply in task.result()))
    except TaskError as error:
        print(request_id, "failed:", error)


threading.Thread(target=receive, daemon=True).start()
write("write-1", "short")
write("write-2", "too long for b and c")
