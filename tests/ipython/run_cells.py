"""Runs each line of input, a cell as JSON, in a real kernel, and prints what came of it."""

import json
import sys

from jupyter_client.manager import KernelManager

manager = KernelManager(transport="ipc")
manager.start_kernel()
client = manager.blocking_client()
client.start_channels()
client.wait_for_ready(120)
for line in sys.stdin:
    said = []
    client.execute_interactive(
        json.loads(line), stop_on_error=False, output_hook=lambda m, s=said: s.append(m["content"])
    )
    parts = (c.get("text") or c.get("ename") or c.get("data", {}).get("text/plain") for c in said)
    print(json.dumps("".join(filter(None, parts))), flush=True)
manager.shutdown_kernel(now=True)
