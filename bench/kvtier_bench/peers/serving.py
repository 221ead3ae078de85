"""The same requests to each arm, in turns: conversations that return, and prompts that never do.

SmolLM2-135M runs in float32, eager, on one thread, and the servers differ only in their connector.

- returning: after each turn, vLLM's own prefix cache is emptied in the arms with a store. Every
  whole chunk of the last prompt must hit, and three replies in four must equal those of vLLM alone.
- never-hits: batches of new prompts. Saves that outlast a batch are not timed, and a store has the
  core that vLLM leaves free. A second plain server shows how much two equal ones differ.
- overhead: the same batches go to all servers at once, pinned to one core with their stores, so
  that noise reaches all alike. It counts processor time until the saves are done, and sees no idle
  wait.
"""

import contextlib
import statistics
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from kvtier_bench.chat.conversations import Conversation, Shape, generate
from kvtier_bench.chat.endpoint import Message, Reply
from kvtier_bench.errors import require
from kvtier_bench.peers.drivers.pool import CHUNK_TOKENS
from kvtier_bench.peers.engines import ALONE, CONTROL, KVTIER, LMCACHE, Arm
from kvtier_bench.peers.processor import family, on_one_core, used_seconds
from kvtier_bench.peers.ratios import compare, describe_round, in_turns
from kvtier_bench.report import Progress
from kvtier_bench.stats import percentile, timed

# A turn adds 64 tokens with the template's, so four of them cover the offsets within a chunk.
RETURNING = Shape(1, 0, first_tokens=1500, later_tokens=45, output_tokens=8)
NEVER_HITS = Shape(3, 1, first_tokens=300, output_tokens=8)
_CONCURRENCY = 2
_WARM_TURNS = 2
_LONGEST_CONVERSATION = 32
# Rounding differs with where a prefill starts, and can turn a near tie. Wrong KV turns most.
_LEAST_EQUAL_SHARE = 0.75


def returning(arms: Mapping[str, Arm], repeats: int, progress: Progress) -> list[dict[str, Any]]:
    """A row for each arm. Its ratio is its time to first token over LMCache's.

    vLLM alone keeps its prefix cache, so it shows the best that a store could do.
    """
    names = [name for name in arms if name != CONTROL]
    replies: dict[str, list[Reply]] = {name: [] for name in names}
    for done in range(0, repeats, _LONGEST_CONVERSATION):
        turns = _WARM_TURNS + min(repeats - done, _LONGEST_CONVERSATION)
        (conversation,) = generate(replace(RETURNING, turns=turns), seed=done)
        history: list[Message] = []
        stored_tokens = 0
        for turn in range(turns):
            progress(f"returning: {describe_round(turn, _WARM_TURNS, turns - _WARM_TURNS)}")
            messages, latest = conversation.messages(turn, history), {}
            for name in in_turns(names, turn):
                reply = latest[name] = arms[name].complete(conversation, turn, messages)
                hit = reply.cached_tokens or 0
                require(hit >= stored_tokens, f"{name} hit {hit} tokens, not {stored_tokens}")
                if name != ALONE:
                    arms[name].forget()
                if turn >= _WARM_TURNS:
                    replies[name].append(reply)
            history = [*messages, {"role": "assistant", "content": latest[ALONE].text}]
            stored_tokens = (latest[ALONE].prompt_tokens or 0) // CHUNK_TOKENS * CHUNK_TOKENS
    seconds = {name: [r.first_token_seconds or r.seconds for r in replies[name]] for name in names}
    return [
        {
            "arm": name,
            "p50_seconds": statistics.median(seconds[name]),
            "p99_seconds": percentile(seconds[name], 99),
            "seconds": seconds[name],
            "prompt_tokens": [reply.prompt_tokens for reply in replies[name]],
            "cached_tokens": [reply.cached_tokens for reply in replies[name]],
            "equal_replies": _equal_replies(name, replies),
            **({} if name == LMCACHE else compare(seconds[name], seconds[LMCACHE])),
        }
        for name in names
    ]


def never_hits(arms: Mapping[str, Arm], repeats: int, progress: Progress) -> list[dict[str, Any]]:
    """A row for each arm. Its ratio is its throughput over that of vLLM alone."""
    seconds: dict[str, list[float]] = {name: [] for name in arms}
    tokens = dict.fromkeys(arms, 0)
    for number in range(1 + repeats):
        progress(f"never hits: {describe_round(number, 1, repeats)}")
        # Far from the seeds of the returning conversations.
        conversations = generate(NEVER_HITS, seed=2**32 + number)
        for name in in_turns(list(arms), number):
            arms[name].forget()
            with _saving(name, arms[name]):
                count, span = timed(partial(_serve_misses, name, arms[name], conversations))
                arms[name].forget()
            if number:
                seconds[name].append(span.seconds)
                tokens[name] += count
    return _throughputs(seconds, tokens)


def overhead(arms: Mapping[str, Arm], repeats: int, progress: Progress) -> list[dict[str, Any]]:
    """As `never_hits`, but per second of processor time, the store's own included.

    The arms run at once on one core, so a slow spell of the machine slows them all alike.
    """
    # The two arms of kvtier have one server. The one with session ids has more to do.
    names = [name for name in arms if name != KVTIER]
    pids = {name: [*family(arms[name].process.pid), *arms[name].store_pids] for name in names}
    seconds: dict[str, list[float]] = {name: [] for name in names}
    tokens = dict.fromkeys(names, 0)

    def serve(name: str, number: int) -> None:
        conversations = generate(NEVER_HITS, seed=2**33 + number)
        with _saving(name, arms[name]):
            before = used_seconds(pids[name])
            count = _serve_misses(name, arms[name], conversations)
            arms[name].forget()
            after = used_seconds(pids[name])
        if number:
            seconds[name].append(after - before)
            tokens[name] += count

    with on_one_core([pid for name in names for pid in pids[name]]):
        for number in range(1 + repeats):
            progress(f"overhead: {describe_round(number, 1, repeats)}")
            with ThreadPoolExecutor(len(names)) as threads:
                list(threads.map(partial(serve, number=number), in_turns(names, number)))
    return _throughputs(seconds, tokens)


@contextlib.contextmanager
def _saving(name: str, arm: Arm) -> Iterator[None]:
    """Around a batch. A connector whose saves all fail would seem to cost nothing."""
    before = arm.saved_tokens() if arm.saved_tokens else 0
    yield
    if arm.saved_tokens:
        saved, due = arm.saved_tokens() - before, NEVER_HITS.conversations * CHUNK_TOKENS
        require(saved >= due, f"{name} stored {saved} tokens of a batch, not {due}")


def _serve_misses(name: str, arm: Arm, conversations: list[Conversation]) -> int:
    """Returns the number of tokens, in and out."""
    replies = arm.serve(conversations, _CONCURRENCY)
    # The chat template's opening is the same in every prompt, but is less than a block.
    require(not any(reply.cached_tokens for reply in replies), f"{name} had a hit")
    return sum((reply.prompt_tokens or 0) + (reply.output_tokens or 0) for reply in replies)


def _throughputs(
    seconds: Mapping[str, list[float]], tokens: Mapping[str, int]
) -> list[dict[str, Any]]:
    require(len(set(tokens.values())) == 1, f"the arms did unequal work, in tokens: {tokens}")
    return [
        {
            "arm": name,
            "tokens_per_second": tokens[name] / sum(seconds[name]),
            "seconds": seconds[name],
            **({} if name == ALONE else compare(seconds[ALONE], seconds[name])),
        }
        for name in seconds
    ]


def _equal_replies(name: str, replies: Mapping[str, list[Reply]]) -> int:
    pairs = list(zip(replies[name], replies[ALONE], strict=True))
    equal = sum(ours.text == theirs.text for ours, theirs in pairs)
    require(
        equal >= _LEAST_EQUAL_SHARE * len(pairs),
        f"with {name}, only {equal} of {len(pairs)} replies equal those of {ALONE}",
    )
    return equal
