"""A proxy's two requests, and kvtier in a `MultiConnector` beside a stand-in for NIXL."""

import json

from tests.engines.vllm.configs import BLOCK


def prefill(engine, prompt, session=None, **fields):
    """The parameters for the decoder, as soon as the prefiller has answered."""
    parameters = {"do_remote_decode": True, "do_remote_prefill": False, "session_id": session}
    request = engine.add(prompt, 1, kv_transfer_params=parameters, **fields)
    engine.step_until(lambda: request.stop)
    return json.loads(json.dumps(request.answer))


class Linked:
    """For the scheduler of an engine with one rank. The KV travels in the parameters."""

    def __init__(self, engine, kvtier, *, is_first, cuts_prompts=False):
        self.sub_connectors = [kvtier, object()]
        self.linked_tokens = 0
        self._engine, self._kvtier = engine, kvtier
        self._is_first, self._cuts_prompts = is_first, cuts_prompts
        self._is_chosen, self._ended = False, []

    def __getattr__(self, name):
        return getattr(self._kvtier, name)

    def on_new_request(self, request):
        self._kvtier.on_new_request(request)
        if self._cuts_prompts and (request.kv_transfer_params or {}).get("do_remote_decode"):
            del request.all_token_ids[-1], request.states[-1]
            request.num_prompt_tokens -= 1

    def get_num_new_matched_tokens(self, request, local_tokens):
        ours, _ = self._kvtier.get_num_new_matched_tokens(request, local_tokens)
        is_remote = (request.kv_transfer_params or {}).get("do_remote_prefill")
        self._is_chosen = is_remote and ours is not None and (self._is_first or not ours)
        tokens = request.num_tokens - 1 - local_tokens if self._is_chosen else ours
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request, blocks, tokens):
        is_ours = self._is_chosen and tokens
        self._kvtier.update_state_after_alloc(request, blocks, 0 if is_ours else tokens)
        if is_ours:
            parameters, (table,) = request.kv_transfer_params, blocks.get_block_ids()
            parameters["do_remote_prefill"] = False
            if parameters["kv"] is None:
                self._engine.failed_recving_kv_req_ids.add(request.request_id)
            else:
                count = -(-(request.num_tokens - 1) // BLOCK)
                kv = [layer[:count] for layer in parameters["kv"]]
                self._engine.ranks[0].memory[:, table[:count]] = kv
                self.linked_tokens += tokens
            self._ended.append(request)

    def update_connector_output(self, output):
        self._kvtier.update_connector_output(output)
        while self._ended:
            self._engine._end_load(self._engine.loading.pop(self._ended.pop().request_id)[0])

    def request_finished_all_groups(self, request, tables):
        _, answer = self._kvtier.request_finished_all_groups(request, tables)
        if (request.kv_transfer_params or {}).get("do_remote_decode"):
            theirs = {"do_remote_prefill": True, "do_remote_decode": False}
            theirs["kv"] = self._engine.ranks[0].memory[:, tables[0]].tolist()
            assert not theirs.keys() & answer.keys()
            answer |= theirs
        return False, answer
