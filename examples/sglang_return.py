"""A conversation that returns after SGLang has forgotten it, and gets its KV from kvtier.

This empties the server's own cache, so don't point it at one that is in use.

    kvtier serve &
    sglang serve --model-path MODEL --page-size 64 --hicache-storage-backend kvtier &
    python examples/sglang_return.py [http://127.0.0.1:30000]
"""

import json
import sys
import urllib.request
from typing import Any

SERVER = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:30000"


def post(path: str, body: object = None) -> bytes:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(SERVER + path, json.dumps(body).encode(), headers)
    with urllib.request.urlopen(request, timeout=300) as response:
        return bytes(response.read())


def turn(text: str) -> str:
    settings = {"temperature": 0, "max_new_tokens": 4}
    reply: Any = json.loads(post("/generate", {"text": text, "sampling_params": settings}))
    meta = reply["meta_info"]
    loaded = (meta["cached_tokens_details"] or {}).get("storage", 0)
    print(f"{reply['text']!r}: {loaded} of {meta['prompt_tokens']} tokens came from kvtier")
    return text + str(reply["text"])


# SGLang asks its storage only for 256 tokens or more.
notes = " ".join(f"Locker {number} holds {number * 7} books." for number in range(1, 41))
conversation = turn(f"{notes} Locker 3 holds")
# It waits for the writes to kvtier that are under way.
post("/flush_cache?timeout=60")
turn(f"{conversation} Locker 9 holds")
