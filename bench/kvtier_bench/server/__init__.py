"""What one daemon spends on a busy server's calls, with engines and ranks as processes.

Each part has a daemon of its own, with the default policy and disk tier. The KV is 256 bytes a
token, so that the calls are what is measured. Daemon CPU is the processor time of all its threads
and child processes, until write-behind has drained. The loop's part is given apart, since it bounds
the turns a second however many cores there are.

- turn: conversations run at once with no pause. A turn restores 2,048 tokens on average, and saves
  256 more with the history. `full` does that in a full host tier.
- ranks: the same through the real vLLM connector, with one tensor rank and with eight. vLLM and the
  model are simulated. With fewer cores than ranks a step carries fewer turns, which raises the
  ratio.
- chunks: the difference in daemon CPU between sessions of 1,024 chunks and of 8, for each chunk.
- media: a conversation that grows to 65,536 media items takes turns with one that has few.
- latency: small restores, while in every other phase sessions of a million tokens come and go.
- memory: the slope of RssAnon while sessions are saved and deleted. It takes `--repeats 18` to tell
  a leak from a heap that is still warming up.
"""

from kvtier_bench.server.command import app

__all__ = ["app"]
