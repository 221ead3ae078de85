"""A prefiller and a decoder on two nodes, in the scripted vLLM."""

import contextlib

import pytest

from tests.engines.vllm.engine import Engine
from tests.engines.vllm.linked import prefill
from tests.engines.vllm.test_disaggregation import MODELS, MORE, PROMPT, hold_saves
from tests.support.daemon import wait_until
from tests.support.kv import SPEC


@pytest.mark.parametrize("named", [False, True], ids=["bare", "session"])
@pytest.mark.parametrize("specs", MODELS.values(), ids=MODELS)
def test_the_prompt_goes_to_the_decoder_and_the_reply_back(request, trio, session, specs, named):
    patient = {"lookup_timeout": 30, "timeout": 30, "handoff_timeout": 30}
    with contextlib.ExitStack() as stack:
        prefiller, decoder = (
            stack.enter_context(
                contextlib.closing(
                    Engine(request.node.nodeid, patient | {"address": node.unix}, specs=specs)
                )
            )
            for node in trio[:2]
        )
        may_save, prompt = hold_saves(prefiller), PROMPT
        before = trio[1].counter("hit_tokens.peer")
        for _ in range(3):
            may_save.clear()
            parameters = prefill(prefiller, prompt, session if named else None)
            reply = decoder.add(prompt, 20, kv_transfer_params=parameters)
            decoder.step()
            may_save.set()
            prefiller.drain()
            decoder.drain()
            assert reply.promised >= len(prompt) - 16
            prompt = reply.all_token_ids + MORE
        assert decoder.failed_requests == decoder.failed_blocks == 0
        assert trio[1].counter("hit_tokens.peer") - before >= 684


def test_a_delete_reaches_a_prefiller_that_never_had_the_id(fleet):
    nodes, patient = fleet.start(2), {"lookup_timeout": 30, "timeout": 30, "handoff_timeout": 30}

    def begin_turn(prompt):
        parameters = prefill(prefiller, prompt) | {"session_id": "chat"}
        prefiller.drain()
        return decoder.add(prompt, 20, kv_transfer_params=parameters)

    def have_one_history():
        return len({node.status()["history"]["used_bytes"] for node in nodes}) == 1

    def is_gone():
        nodes[0].flush()
        return not any(node.status()["tiers"]["host"]["used_bytes"] for node in nodes)

    for model, is_running in [("full", False), ("hybrid", False), ("full", True)]:
        prefiller, decoder = (
            Engine(f"{model} {is_running}", patient | {"address": node.unix}, specs=MODELS[model])
            for node in nodes
        )
        with contextlib.closing(prefiller), contextlib.closing(decoder):
            # The second turn is an edit, so the last history does not lead to the first one's end.
            for prompt in (PROMPT, PROMPT[:400] + MORE):
                reply = begin_turn(prompt)
                decoder.drain()
                wait_until(have_one_history)
            if is_running:
                begin_turn(reply.all_token_ids + PROMPT).arrival_time -= 600
                decoder.await_lookups()
            assert nodes[0].status()["tiers"]["host"]["used_bytes"]
            assert nodes[1].cache(SPEC).delete("chat")
            decoder.drain()
            wait_until(is_gone)
