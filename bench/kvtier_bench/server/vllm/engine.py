"""The scheduler's process: it runs conversations on its ranks, step by step."""

import functools
import random
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from kvtier_bench.daemon import TIMEOUT_SECONDS
from kvtier_bench.errors import require
from kvtier_bench.server.actors import Actor, call_all
from kvtier_bench.server.sizes import TURN_TOKENS, Sizes
from kvtier_bench.server.vllm import standins
from kvtier_bench.server.vllm.blocks import BlockManager
from kvtier_bench.server.vllm.rank import Output, Pass

STEP_SECONDS = 0.01
"""The least that a step takes, as a GPU's would."""
_OUTPUT_TOKENS = 2
# Each step is said to hold so many other tokens too. The connector then times no prefill, which
# with no model would teach the daemon that computing beats loading.
_OTHER_TOKENS = 2**20


@dataclass
class _Conversation:
    session_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    seed: int = field(default_factory=lambda: random.getrandbits(31))
    tokens: list[int] = field(default_factory=list)
    """The last one was sampled, and has no KV."""


class _Request:
    """What the connector reads of vLLM's, and then the engine's own."""

    lora_request = cache_salt = prompt_embeds = prefill_stats = None
    resumable = skip_reading_prefix_cache = False
    num_in_flight_tokens = num_preemptions = num_nans_in_logits = 0
    mm_features = ()
    max_tokens = _OUTPUT_TOKENS

    def __init__(self, conversation: _Conversation, kv_tokens: int) -> None:
        """At its end, so many tokens have KV."""
        self.request_id, self.arrival_time = uuid.uuid4().hex, time.time()
        self.kv_transfer_params = {"session_id": conversation.session_id}
        self.all_token_ids = tokens = conversation.tokens
        self.num_computed_tokens = self.num_output_tokens = 0
        self.seed, self.due_hit = conversation.seed, max(len(tokens) - 1, 0)
        self.table: list[int] = []
        self.ranks_loading = 0
        tokens += random.choices(range(50_000), k=kv_tokens + 1 - _OUTPUT_TOKENS - len(tokens))
        self.num_prompt_tokens = len(tokens)

    @property
    def num_tokens(self) -> int:
        return len(self.all_token_ids)

    def get_finished_reason(self) -> str:
        return "length"


class _Executor(standins.Executor):
    def __init__(self, ranks: Sequence[Actor]) -> None:
        self._ranks = ranks

    def collective_rpc(
        self, method: Callable[..., Any], timeout: float | None = None, args: Sequence[object] = ()
    ) -> list[Any]:
        return call_all(self._ranks, "run", method, *args)

    def shutdown(self) -> None:
        """The connector wraps this."""


class Engine:
    """It has the methods of `workers.Engine`."""

    def __init__(self, address: str, sizes: Sizes, ranks: Sequence[Actor]) -> None:
        self._sizes, self._ranks = sizes, ranks
        self._blocks = BlockManager(standins.pool_blocks(sizes))
        self._connector = connector = standins.make_connector(
            address, sizes, standins.Role.SCHEDULER, 0, len(ranks)
        )
        connector.bind_kv_cache_manager(self._blocks)
        _Executor(ranks).init_kv_output_aggregator(connector)
        self._opened: list[list[_Conversation]] = []
        self._steps = self._conversing_steps = 0

    def open(self, count: int) -> None:
        slots = range(self._sizes.conversations)
        self._opened = [[_Conversation() for _ in range(count)] for _ in slots]
        self._serve([self._sizes.first_tokens])

    def converse(self) -> list[float]:
        """Returns the seconds from each request's arrival to its end."""
        first, last = self._sizes.first_tokens, self._sizes.last_tokens
        self._steps = 0
        seconds = self._serve(range(first + TURN_TOKENS, last + 1, TURN_TOKENS))
        self._conversing_steps = self._steps
        return seconds

    def count_steps(self) -> int:
        """Those of the last `converse`."""
        return self._conversing_steps

    def check(self) -> None:
        self._serve([self._sizes.last_tokens + standins.BLOCK_TOKENS - 1])

    def _serve(self, lengths: Sequence[int]) -> list[float]:
        """Each conversation grows to each length in turn. Returns once all is saved."""
        running: dict[_Request, Iterator[_Request]] = {}

        def admit(queue: Iterator[_Request]) -> None:
            if (request := next(queue, None)) is not None:
                running[request] = queue
                self._connector.on_new_request(request)

        for slot in self._opened:
            admit(_Request(one, length) for one in slot for length in lengths)
        seconds, given_up_at = [], time.monotonic() + TIMEOUT_SECONDS
        while running or self._connector.has_pending_push_work():
            began_at = time.monotonic()
            require(began_at < given_up_at, "the engine is stuck")
            for request in self._step(list(running)):
                seconds.append(time.time() - request.arrival_time)
                given_up_at = began_at + TIMEOUT_SECONDS
                admit(running.pop(request))
            time.sleep(max(began_at + STEP_SECONDS - time.monotonic(), 0))
        return seconds

    def _step(self, requests: list[_Request]) -> list[_Request]:
        """Returns those that have ended."""
        self._steps += 1
        new_blocks = [block for it in requests if not it.table for block in self._allocate(it)]
        ready = [it for it in requests if it.table and not it.ranks_loading]
        passes = [
            Pass(it.seed, it.table, it.num_computed_tokens, it.num_tokens, not it.num_output_tokens)
            for it in ready
        ]
        counts = {it.request_id: it.num_tokens - it.num_computed_tokens for it in ready}
        metadata = self._connector.build_connector_meta(
            SimpleNamespace(
                num_scheduled_tokens=counts,
                total_num_scheduled_tokens=sum(counts.values()) + _OTHER_TOKENS,
                scheduled_encoder_inputs={},
                scheduled_spec_decode_tokens={},
                free_encoder_mm_hashes=[],
            )
        )
        outputs: list[Output] = call_all(self._ranks, "step", metadata, new_blocks, passes)
        ended = [request for request in ready if self._sample(request)]
        self._collect(requests, outputs)
        return ended

    def _allocate(self, request: _Request) -> list[int]:
        """Returns the blocks that it gets, which are none while its lookup is under way."""
        hit, _ = self._connector.get_num_new_matched_tokens(request, 0)
        if hit is None:
            return []
        require(hit == request.due_hit, f"a request hit {hit} tokens, not {request.due_hit}")
        request_id = request.request_id
        request.table = self._blocks.allocate(request_id, request.num_tokens + _OUTPUT_TOKENS - 1)
        self._connector.update_state_after_alloc(request, self._blocks.get_blocks(request_id), hit)
        request.num_computed_tokens, request.ranks_loading = hit, len(self._ranks) if hit else 0
        return request.table

    def _sample(self, request: _Request) -> bool:
        """Whether that was its last token."""
        request.num_computed_tokens = request.num_tokens
        request.all_token_ids.append(random.randrange(50_000))
        request.num_output_tokens += 1
        if request.num_output_tokens < request.max_tokens:
            return False
        tables = self._blocks.get_block_ids(request.request_id)
        self._connector.request_finished_all_groups(request, tables)
        self._blocks.release(request.request_id)
        return True

    def _collect(self, requests: Iterable[_Request], outputs: Sequence[Output]) -> None:
        reports = [it.worker_metadata for it in outputs if it.worker_metadata is not None]
        merged = functools.reduce(lambda a, b: a.aggregate(b), reports) if reports else None
        self._connector.update_connector_output(SimpleNamespace(kv_connector_worker_meta=merged))
        for request in filter(lambda it: it.ranks_loading, requests):
            request.ranks_loading -= sum(request.request_id in it.loaded for it in outputs)
            if not request.ranks_loading:
                blocks = self._blocks.get_blocks(request.request_id)
                self._connector.update_state_after_alloc(request, blocks, 0)
