"""Real vLLM's KV events, as Dynamo's indexer and vllm-router understand them."""

import contextlib
import json
import os
import subprocess
import sys
from types import SimpleNamespace

import peft
import pytest
import transformers

import kvtier
from tests.real_engines.vllm.routers import Indexer, Router, free_port
from tests.real_engines.vllm.server import Server
from tests.real_engines.vllm.test_models import FLAGS, SIZES, build, prompt_of
from tests.support.daemon import wait_until

pytestmark = pytest.mark.timeout(1800)

_ISOLATED = "TEST_HAS_OWN_NETWORK"
MODEL = "tiny"


def test_routers_see_what_kvtier_holds(request, make_daemon, tmp_path):
    """One test, since an engine takes a minute to start."""
    if _ISOLATED not in os.environ:
        # vLLM's publisher and the indexer listen on every interface, so they get only loopback.
        unshare = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && "$@"']
        command = [*unshare, "sh", sys.executable, "-m", "pytest", request.node.nodeid]
        assert subprocess.run(command, env=os.environ | {_ISOLATED: "1"}).returncode == 0
        return
    model = build(transformers.LlamaConfig(**SIZES), tmp_path / "model")
    lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    daemons = [make_daemon(host_memory="128MiB", write_delay=0).start() for _ in range(2)]
    rig = SimpleNamespace(folder=tmp_path, daemons=daemons, ports=[free_port(), free_port()])
    with contextlib.ExitStack() as stack:
        rig.indexer = stack.enter_context(Indexer(tmp_path / "indexer", rig.ports))
        rig.engines = [stack.enter_context(serve(rig, daemons[0], rig.ports[0]))]
        with serve(rig, daemons[1], rig.ports[1]) as second:
            rig.engines.append(second)
            check_a_session_s_life(rig)
            check_the_router(rig)
        check_a_restart(rig)


def serve(rig, daemon, port, *flags):
    events = json.dumps({"enable_kv_cache_events": True, "endpoint": f"tcp://*:{port}"})
    flags = (*FLAGS, "--served-model-name", MODEL, "--kv-events-config", events, *flags)
    return Server(daemon, *flags, model=rig.folder / "model")


def expect(indexer, tokens, seen, engine=0, **more):
    wait_until(lambda: indexer.sees(tokens, engine, **more) == seen, 120)


def reset(engine):
    """vLLM tells routers of it in its next step."""
    engine.forget()
    engine.complete([1, 2, 3], 1)


def delete(daemon, session):
    daemon.cache(kvtier.ModelSpec("any", 1, 1, 1, "uint8")).delete(session)


def check_a_session_s_life(rig):
    engine, daemon, indexer, prompt = rig.engines[0], rig.daemons[0], rig.indexer, prompt_of(1, 600)
    engine.complete(prompt, 1, "chat")
    expect(indexer, prompt, (576, 576, 576))
    for seed in range(2, 6):
        engine.complete(prompt_of(seed, 900), 1)
    expect(indexer, prompt, (0, 576, 576))
    daemon.move("chat", "disk")
    expect(indexer, prompt, (0, 0, 576))
    reset(engine)
    expect(indexer, prompt_of(5, 768), (0, 768, 768))
    daemon.kill()
    expect(indexer, prompt, (0, 0, 0))
    daemon.start()
    expect(indexer, prompt, (0, 0, 576))
    delete(daemon, "chat")
    expect(indexer, prompt, (0, 0, 0))

    engine.complete(prompt, 1, "chat")
    reset(engine)
    expect(indexer, prompt, (0, 576, 576))
    daemon.invalidate(MODEL)
    expect(indexer, prompt, (0, 0, 0))


def check_the_router(rig):
    """No GPU has any of these prompts, and the two daemons share nothing."""
    engines, indexer = rig.engines, rig.indexer
    sources = {engine.address: port for engine, port in zip(engines, rig.ports, strict=True)}
    with Router(rig.folder / "router", MODEL, sources) as router:
        homes = [0, 0, 1, 0, 1, 1, 1, 0]
        prompts = [prompt_of(20 + at, 513) for at in range(len(homes))]
        for prompt, home in zip(prompts, homes, strict=True):
            engines[home].complete(prompt, 1)
        # Engine 0 has had more of each of these, until a delete.
        deleted = [prompt_of(30 + at, 769) for at in range(4)]
        for at, prompt in enumerate(deleted):
            engines[0].complete(prompt, 1, f"gone-{at}")
            engines[1].complete(prompt[:257], 1)
        for engine in engines:
            reset(engine)
        for at, prompt in enumerate(deleted):
            expect(indexer, prompt, (0, 768, 768))
            delete(rig.daemons[0], f"gone-{at}")
            expect(indexer, prompt, (0, 0, 0))
        for prompt, home in zip(prompts, homes, strict=True):
            expect(indexer, prompt, (0, 512, 512), home)
        assert [router.cached_tokens(prompt) for prompt in prompts] == [512] * len(prompts)
        assert [router.cached_tokens(prompt) for prompt in deleted] == [256] * len(deleted)
        assert "rejected" not in router.log


def check_a_restart(rig):
    """The new engine has the first one's daemon, and a router that knows nothing yet."""
    prompt, salt, port = prompt_of(40, 769), "dynamo-cache-salt:acme", free_port()
    rig.engines[0].complete(prompt, 1)
    rig.engines[0].complete(prompt_of(41, 513), 1, cache_salt=salt)
    adapters = ("--enable-lora", "--lora-modules", f"tuned={rig.folder / 'adapter'}")
    with (
        Indexer(rig.folder / "early", [port]) as early,
        serve(rig, rig.daemons[0], port, *adapters) as engine,
    ):
        expect(early, prompt, (0, 768, 768))
        assert early.sees(prompt_of(41, 513), cache_salt="acme") == (0, 0, 0)
        # The indexer goes on from the GPU's last block only if both have the same hashes.
        engine.complete(prompt[:100], 1)
        expect(early, prompt, (96, 768, 768))
        salted, adapted = prompt_of(42, 513), prompt_of(43, 513)
        engine.complete(salted, 1, cache_salt=salt)
        engine.complete(adapted, 1, model="tuned")
        reset(engine)
        expect(early, salted, (0, 512, 512), cache_salt="acme")
        expect(early, adapted, (0, 512, 512), lora_name="tuned")
        assert early.sees(salted) == early.sees(adapted) == (0, 0, 0)
        with Indexer(rig.folder / "late", [port]) as late:
            expect(late, prompt, (0, 768, 768))
