"""SmolLM2 in real vLLM. Each scenario must give the greedy tokens of a vLLM without kvtier."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

import kvtier
from tests.real_engines.vllm.server import BLOCK, MODEL, Server
from tests.support.daemon import wait_until

pytestmark = pytest.mark.timeout(1800)

TOPICS = ["bees", "rivers", "bread", "glass", "comets", "trains", "chess", "whales"]
PROMPT, REPLY = 280, 48
# A first turn grows from 9 blocks to 11, so four start together and can't all go on.
SMALL_POOL = ("--num-gpu-blocks-override", 38)


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]


@pytest.fixture(scope="module")
def chats():
    """Two turns about each topic, as vLLM alone answers them."""

    def chat(topic):
        notes = "".join(f"Note {n} on {topic}: we counted {n * 7 % 31} today. " for n in range(30))
        first = alone.tokenize(f"{topic.title()}. {notes}")[:PROMPT]
        reply = alone.complete(first, REPLY).tokens
        second = first + reply + alone.tokenize(f"\nIn short, what we know of {topic} is that")
        return Turn(first, reply), Turn(second, alone.complete(second, REPLY).tokens)

    with Server(None) as alone, ThreadPoolExecutor(len(TOPICS)) as threads:
        return dict(zip(TOPICS, threads.map(chat, TOPICS), strict=True))


@pytest.fixture
def daemon(make_daemon):
    return make_daemon(host_memory="512MiB", disk_size="1GiB").start()


def ask(server, turn, session, **more):
    """How many of the prompt's tokens were not computed."""
    reply = server.complete(turn.prompt, REPLY, session, **more)
    assert reply.tokens == turn.reply
    return reply.cached


def ask_all(server, chats, number):
    with ThreadPoolExecutor(len(chats)) as threads:
        return list(threads.map(lambda topic: ask(server, chats[topic][number], topic), chats))


def blocks_of(tokens):
    return tokens - tokens % BLOCK


def test_the_second_turn_hits_also_after_a_restart(daemon, chats):
    first, second = chats["bees"]
    with Server(daemon) as server:
        assert ask(server, first, "bees") == 0
        assert ask(server, chats["rivers"][0], None) == 0
        server.forget()
        # More than the prompt: the reply's KV was saved too.
        assert ask(server, second, "bees") == blocks_of(PROMPT + REPLY - 1) > PROMPT
        server.forget()
    history = daemon.cache(kvtier.ModelSpec(MODEL, 1, 1, 1, "uint8")).history("bees")
    assert history == second.prompt + second.reply

    daemon.restart()
    with Server(daemon) as server:
        assert ask(server, second, "bees") == blocks_of(len(second.prompt) - 1)
        assert ask(server, chats["rivers"][1], None) == blocks_of(PROMPT + REPLY - 1)
        assert ask(server, first, None, cache_salt="another customer") == 0
        server.forget(external=True)
        assert ask(server, second, "bees") == blocks_of(len(second.prompt) - 1)
        server.forget()
        daemon.invalidate(MODEL)
        assert ask(server, second, "bees") == 0
        server.forget()
        assert ask(server, second, "bees") == blocks_of(len(second.prompt) - 1)
        server.forget()
        daemon.assert_sound()
        check_example(server)


def check_example(server):
    command = [sys.executable, Path(__file__).parents[3] / "examples/vllm_chat.py", server.address]
    for is_known in (False, True):
        said = subprocess.check_output(command, input="What is the capital of France?\n", text=True)
        assert "Paris" in said
        assert f"  {BLOCK * is_known} of " in said
        server.forget()


def test_eight_conversations_in_a_pool_that_forces_preemption(daemon, chats):
    with Server(daemon, *SMALL_POOL, "--max-num-batched-tokens", 192) as server:
        ask_all(server, chats, 0)
        assert server.metric("num_preemptions_total") > 0
        server.forget()
        assert ask_all(server, chats, 1) == [blocks_of(PROMPT + REPLY - 1)] * len(chats)
        server.forget()
    with Server(daemon, *SMALL_POOL) as server:
        assert ask_all(server, chats, 1) == [
            blocks_of(len(second.prompt) - 1) for _, second in chats.values()
        ]
        server.forget()
        daemon.assert_sound()


def test_every_request_completes_when_the_daemon_is_killed(daemon, chats):
    with Server(daemon, *SMALL_POOL) as server, ThreadPoolExecutor(1) as thread:
        ask_all(server, chats, 0)
        server.forget()
        daemon.flush()
        restores, found = daemon.counter("restores"), daemon.counter("lookup_tokens.stored")
        # All eight are told of a hit on arrival, and only some have room to load it.
        running = thread.submit(ask_all, server, chats, 1)
        found += len(chats) * blocks_of(PROMPT + REPLY - 1)
        wait_until(lambda: daemon.counter("lookup_tokens.stored") >= found, 120)
        wait_until(lambda: daemon.counter("restores") > restores, 120)
        daemon.kill()
        assert not running.done()
        running.result()
        assert "Recovered from KV load failure" in server.log

        daemon.start()
        wait_until(lambda: server.forget() or ask(server, chats["bees"][1], "bees") > PROMPT, 120)
