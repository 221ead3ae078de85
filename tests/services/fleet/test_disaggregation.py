"""A prefiller and a decoder on two nodes, in the scripted vLLM."""

import contextlib

import pytest

from tests.engines.vllm.engine import Engine
from tests.engines.vllm.linked import prefill
from tests.engines.vllm.test_disaggregation import MODELS, MORE, PROMPT, hold_saves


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
