"""Every causal-LM architecture of the installed transformers works, or is refused by name."""

import pytest
import torch

import kvtier
from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.architectures import KINDS, build
from tests.engines.transformers.families import Conversation
from tests.engines.transformers.models import CACHE
from tests.support.daemon import Daemon

REFUSED = {
    "blt": "fails on token ids with a cache",
    "cpmant": "does not keep one K and V for each token",
    "gemma4_assistant": "keeps no cache",
    "gemma4_unified_assistant": "keeps no cache",
    "moshi": "has a window in its config that its attention ignores",
    "musicgen": "generates more than text",
    "musicgen_melody": "generates more than text",
    "openai-gpt": "keeps no cache",
    "prophetnet": "gives other logits with its cache than without",
    "reformer": "keeps no cache",
    "xlm": "does not keep one K and V for each token",
    "xlnet": "keeps no cache",
}
# Those with an indexer or compressed KV, state outside a cache, or positions that count padding.
ONE_ROW = [
    "axk2",
    "bart",
    "bigbird_pegasus",
    "blenderbot",
    "blenderbot-small",
    "deepseek_v32",
    "deepseek_v4",
    "dots3_note",
    "dots3_note_text",
    "git",
    "glm_moe_dsa",
    "hy_v4",
    "marian",
    "mbart",
    "minimax_m3_vl_text",
    "moss_transcribe_diarize",
    "mvp",
    "pegasus",
    "plbart",
    "qwen4",
    "qwen4_exp",
    "qwen4_exp_text",
    "qwen4_moe",
    "qwen4_moe_text",
    "qwen4_text",
    "recurrent_gemma",
    "roformer",
    "rwkv",
    "trocr",
    "whisper",
]
WORKING = [kind for kind in KINDS if kind not in REFUSED]

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(CACHE != "cache", reason="the lists above are not those of this release"),
]


@pytest.fixture(scope="module")
def restarted(request):
    """One restart serves all: it follows the first turn of each selected architecture."""
    torch.set_num_threads(1)
    tests = [item for item in request.session.items if item.originalname == "test_works"]
    daemon, begun = Daemon(host_memory="512MiB", disk_size="1GiB"), {}
    request.addfinalizer(daemon.close)
    with daemon.start().client() as client:
        for kind in (test.callspec.params["kind"] for test in tests):
            begun[kind] = Conversation(kind)
            try:
                begun[kind].begin(build(kind), client)
            except Exception as error:  # noqa: BLE001 - its own test raises it
                begun[kind] = error
    daemon.restart()
    with daemon.client() as client:
        yield client, begun


@pytest.mark.parametrize("kind", WORKING)
def test_works(restarted, kind):
    client, begun = restarted
    if isinstance(begun[kind], Exception):
        raise begun[kind]
    model = build(kind)
    begun[kind].go_on(model, client)
    assert begun[kind].join_a_batch(model, client) == (kind not in ONE_ROW)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind in REFUSED])
def test_is_refused_by_name(daemon, kind):
    model = build(kind)
    reason = f"{type(model).__name__} .*{REFUSED[kind]}"
    with daemon.client() as client, pytest.raises(kvtier.InvalidArgument, match=reason):
        SessionModel(model, client)


def test_nine_in_ten_work():
    assert len(WORKING) >= 0.9 * len(KINDS)
