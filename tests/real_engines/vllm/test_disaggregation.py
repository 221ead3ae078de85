"""A prefiller and a decoder in `vllm serve`, asked as vLLM's proxies ask them."""

import contextlib
import functools
import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from tests.real_engines.vllm.routers import Consumer
from tests.real_engines.vllm.server import BLOCK, Server, kvtier_config
from tests.real_engines.vllm.test_models import FLAGS, SIZES, assert_same, build, prompt_of
from tests.support.daemon import wait_until
from tests.support.fleet import Fleet, Valkey
from tests.support.s3 import seaweedfs_server
from tests.support.tls import free_port

pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def start(tmp_path):
    """Starts a server for each of the configurations, all at once."""
    build(transformers.LlamaConfig(**SIZES), tmp_path)

    def serve(transfer):
        nixl = {
            "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
            "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port()),
            "UCX_TLS": "tcp,sm,self",
            "UCX_NET_DEVICES": "lo",
        }
        flags = *FLAGS, "--kv-transfer-config", json.dumps(transfer)
        return servers.enter_context(Server(None, *flags, model=tmp_path, variables=nixl))

    with contextlib.ExitStack() as servers, ThreadPoolExecutor() as threads:
        yield lambda *transfers: list(threads.map(serve, transfers))


def prefill(server, prompt, session=None):
    parameters = {"do_remote_decode": True, "do_remote_prefill": False, "session_id": session}
    parameters |= dict.fromkeys(["remote_engine_id", "remote_block_ids", "remote_host"])
    body = {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": parameters}
    answer = json.loads(server.call("/v1/completions", body))
    details = answer["usage"]["prompt_tokens_details"]
    return answer["kv_transfer_params"], details["cached_tokens"] if details else 0


def computing(server, ask):
    """What `ask` gives, and how much of its prompt the server has computed."""

    def computed():
        return server.metric("prompt_tokens_by_source_total", source="local_compute")

    before, total = computed(), server.metric("prompt_tokens_total")
    answer = ask()
    wait_until(lambda: server.metric("prompt_tokens_total") > total)
    return answer, computed() - before


def decode(server, prompt, parameters):
    ask = functools.partial(server.complete, prompt, 40)
    reply, count = computing(server, lambda: ask(kv_transfer_params=parameters))
    assert_same(reply, ask(cache_salt=f"alone {uuid.uuid4()}"))
    return reply, count


def converse(prefiller, decoder, seed, session):
    """Two turns. Gives what the decoder has computed of each prompt."""
    prompt, counts = prompt_of(seed, 700), []
    for hit in (0, 736):
        parameters, cached = prefill(prefiller, prompt, session)
        reply, count = decode(decoder, prompt, parameters)
        # The second turn's prefiller loads the reply that the decoder has saved.
        assert cached == hit
        prompt, counts = prompt + reply.tokens + prompt_of(seed + 1, 50), [*counts, count]
        decoder.forget()
    return counts


def router(log, prefiller, decoder):
    flags = ["--vllm-pd-disaggregation", "--prefill", prefiller.address]
    flags += ["--decode", decoder.address, "--worker-startup-check-interval", 1]
    flags += ["--host", "127.0.0.1", "--prometheus-host", "127.0.0.1"]
    return Consumer(log, "vllm_router.launch_router", *flags, "--prometheus-port", free_port())


def test_kvtier_is_the_only_link(start, tmp_path):
    with (
        seaweedfs_server() as endpoint,
        Valkey() as directory,
        Fleet(endpoint, directory.url) as fleet,
    ):
        nodes = fleet.start(2, host_memory="256MiB")
        near, far = (kvtier_config(node.unix, handoff_timeout=15) for node in nodes)
        prefiller, *decoders = start(near, near, far)
        for seed, decoder in enumerate(decoders):
            for at, session in enumerate([None, f"chat-{seed}"]):
                counts = converse(prefiller, decoder, 10 * seed + 2 * at, session)
                assert counts == [700 % BLOCK, 790 % BLOCK]
        assert nodes[1].counter("hit_tokens.peer") >= 2 * 672

        # A delete reaches the prefiller's node, though only the decoder was given the id.
        def held():
            nodes[0].flush()
            status = nodes[0].status()
            return status["tiers"]["host"]["used_bytes"], status["history"]["sessions"]

        before, prompt = held(), prompt_of(30, 700)
        parameters = prefill(prefiller, prompt)[0] | {"session_id": "late"}
        assert decode(decoders[1], prompt, parameters)[1] == 700 % BLOCK
        wait_until(lambda: held()[1] > before[1])
        assert nodes[1].admin("delete", "late").returncode == 0
        wait_until(lambda: held() == before)

        with router(tmp_path / "router.log", prefiller, decoders[1]) as proxy:
            body = {"model": str(tmp_path), "prompt": prompt_of(40, 700), "max_tokens": 5}
            assert computing(decoders[1], lambda: proxy.call("/v1/completions", body))[1] == 28

        # The prefiller dies partway through a prompt that its decoder is waiting for.
        prompt = prompt_of(50, 700)
        prefill(prefiller, prompt[:300])
        prefiller.forget()
        prefiller.kill()
        assert decode(decoders[1], prompt, {"do_remote_prefill": True})[1] == 700 - 288


@pytest.mark.parametrize("order", [1, -1], ids=["nixl-first", "kvtier-first"])
def test_beside_nixl(start, make_daemon, order):
    daemon = make_daemon(host_memory="256MiB", disk_size=0).start()

    def multi(role):
        nixl = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
        extra = {"connectors": [nixl, kvtier_config(daemon.address)][::order]}
        return {
            "kv_connector": "MultiConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": extra,
        }

    prefiller, decoder = start(multi("kv_producer"), multi("kv_consumer"))
    for seed, session in enumerate([None, "chat"]):
        assert converse(prefiller, decoder, 2 * seed, session) == [0, 0]
    assert decoder.metric("nixl_bytes_transferred_count") == 4

    # kvtier has what NIXL can no longer fetch.
    saves, before = daemon.counter("saves"), daemon.counter("hit_tokens.host")
    parameters, _ = prefill(prefiller, prompt := prompt_of(9, 700))
    wait_until(lambda: daemon.counter("saves") > saves)
    daemon.assert_idle()
    prefiller.kill()
    decode(decoder, prompt, parameters)
    assert daemon.counter("hit_tokens.host") - before == 672
