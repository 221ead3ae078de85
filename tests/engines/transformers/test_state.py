"""Recurrent state and compressed KV. `make test-engines` has every architecture."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvtier
from kvtier.engines.transformers.caches import streams
from kvtier.engines.transformers.caches.layout import Stream
from kvtier.engines.transformers.geometry import measure
from tests.engines.transformers.architectures import alternating, build
from tests.engines.transformers.families import Conversation
from tests.engines.transformers.models import CACHE, SIZES, edit, extend, ids, turn
from tests.engines.transformers.untimed import untimed

TWO_LAYERS = {"num_hidden_layers": 2}
COMPRESSED = {
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["moe", "moe"],
}
# Older releases compress KV in classes of their own, and can't generate from Mamba's cache.
recent = pytest.mark.skipif(CACHE != "cache", reason="it needs a later transformers")
SHORT_CONV = TWO_LAYERS | {"layer_types": ["conv", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("qwen3_next", TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"]}),
        pytest.param("deepseek_v4", TWO_LAYERS | COMPRESSED, id="deepseek_v4", marks=recent),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_from_disk_and_after_an_edit(daemon, session, kind, settings):
    model, conversation = build(kind, **settings), Conversation(session)
    with daemon.client() as client:
        conversation.begin(model, client)
        daemon.move(session, "disk")
        conversation.go_on(model, client)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        pytest.param("mamba", TWO_LAYERS, id="one token at a time", marks=recent),
        pytest.param("recurrent_gemma", {"num_hidden_layers": 3}, id="state on its modules"),
        pytest.param("rwkv", TWO_LAYERS, id="state in a list"),
        pytest.param("xlstm", TWO_LAYERS | {"num_blocks": 2}, id="a cache with no length"),
        pytest.param("minimax", alternating(), id="a first layer with no length"),
    ],
)
@untimed()
def test_turns_of_two_sessions_and_edits(wrap, session, kind, settings):
    model = build(kind, **settings)
    chat, reply = wrap(model), {"max_new_tokens": 3, "suppress_tokens": [0, 2]}
    first = turn(chat, model, session, ids(24), **reply)
    turn(chat, model, f"{session} other", ids(2), **reply)
    second = turn(chat, model, session, extend(first, 3), **reply)
    assert (chat.restored.loaded, chat.restored.recomputed) == (26, 3)

    turn(chat, model, session, edit(second, 29), **reply)
    assert chat.restored.loaded == 26
    turn(chat, model, session, edit(second, 2), **reply)
    assert chat.restored.loaded == 0


@untimed()
def test_a_reply_that_loses_its_generation_prompt(wrap, session):
    model = build("lfm2", **SHORT_CONV)
    chat = wrap(model)
    first = turn(chat, model, session, ids(60))
    turn(chat, model, session, edit(first, 56))
    assert 40 <= chat.restored.loaded <= 56


@untimed()
def test_sessions_share_a_snapshot_where_they_branch(wrap, session):
    model = build("lfm2", **SHORT_CONV)
    chat, loaded = wrap(model), []
    for seed in (1, 2, 3):
        turn(chat, model, f"{session} {seed}", torch.cat([ids(520), ids(30, seed)], dim=1))
        loaded.append(chat.restored.loaded)
    assert loaded == [0, 0, 512]


@recent
def test_a_step_that_ignores_state_is_seen_in_16_bits():
    assert measure(build("mamba", **TWO_LAYERS).bfloat16()).steps_singly
    assert not measure(build("lfm2", **SHORT_CONV).bfloat16()).steps_singly


@pytest.mark.parametrize("group", [1, 3, 4])
def test_a_stream_at_every_length(group):
    stream = Stream((), 7, torch.float32, group)
    final = torch.rand(1, 13, 7)
    for tokens in range(1, 13):
        entries = final[:, : -(-tokens // group)].clone()
        entries[:, tokens // group :] += 1
        run = streams.to_run(stream, entries, tokens)
        # A longer conversation has the same bytes for these tokens.
        assert torch.equal(run, streams.to_run(stream, final, 13)[:, :, :tokens])
        last = streams.carried(stream, entries, tokens) if group > 1 else None
        assert torch.equal(streams.from_run(stream, run, tokens, last), entries)


class Custom(LlamaForCausalLM):
    """As code from the hub might be: it adds a running sum of its embeddings to each of them."""

    def forward(self, input_ids, cache=None, attention_mask=None, position_ids=None, **options):
        embeds, is_first = self.model.embed_tokens(input_ids), not cache.get_seq_length()
        sums = embeds.cumsum(1) + (0 if is_first else self.recall(cache))
        self.remember(cache, sums[:, -1:])
        options = {"return_dict": True, "cache": cache, "attention_mask": attention_mask}
        return super().forward(inputs_embeds=embeds + sums, position_ids=position_ids, **options)

    def recall(self, cache):
        return cache.total

    def remember(self, cache, total):
        cache.total = total


class Hidden(Custom):
    totals = ()

    def recall(self, cache):
        return self.totals[0]

    def remember(self, cache, total):
        self.totals = [total]


class Late(Custom):
    def remember(self, cache, total):
        cache.total = total
        if cache.get_seq_length() > 10:
            cache.summary = total


def custom(kind):
    torch.manual_seed(0)
    return kind(LlamaConfig(**SIZES)).eval()


@recent
@pytest.mark.parametrize(("kind", "loaded"), [(Custom, 23), (Late, 0)])
def test_unknown_state_is_stored_whole_or_not_at_all(wrap, session, kind, loaded):
    model = custom(kind)
    chat = wrap(model)
    turn(chat, model, session, extend(turn(chat, model, session, ids(20)), 5))
    assert chat.restored.loaded == loaded


@recent
def test_state_that_cannot_be_found_is_refused(wrap):
    with pytest.raises(kvtier.InvalidArgument, match="Hidden gives other logits from a copy"):
        wrap(custom(Hidden))


def test_threads_take_turns_on_a_model_that_holds_the_state(wrap, session):
    model = build("recurrent_gemma", num_hidden_layers=3)
    chat, reply = wrap(model), {"max_new_tokens": 8, "suppress_tokens": [0, 2]}
    with ThreadPoolExecutor(2) as pool:
        firsts = [pool.submit(chat.generate, f"{session} {n}", ids(9, n), **reply) for n in (0, 1)]
    for number, first in enumerate(firsts):
        turn(chat, model, f"{session} {number}", extend(first.result(), 2), **reply)
        assert chat.restored.loaded == 16
