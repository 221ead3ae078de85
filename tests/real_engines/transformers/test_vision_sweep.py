"""Every image-text-to-text architecture, as a tiny random model. None may give wrong logits."""

from contextlib import closing

import pytest
import torch
import transformers

import kvtier
from kvtier.client.connection.prefill_reporter import PrefillReporter
from kvtier.engines.transformers import SessionModel
from tests.engines.transformers import vision
from tests.engines.transformers.models import CACHE
from tests.engines.transformers.pictures import REPLY, Talk, assert_same
from tests.engines.transformers.vision import Picture, words
from tests.support.daemon import Daemon

# Encoder-decoder models, which are refused; those that need timm or SciPy; those with no `generate`
# or no placeholders; and those whose config or inputs `vision` can't make.
_NOT_BUILT = """florence2 pix2struct pp_formulanet t5gemma2 udop vision-encoder-decoder
    fast_vlm gemma3n inkling_mm_model perception_lm
    blip evolla git idefics kosmos-2 kosmos-2.5 mistral4 pi0 pi05
    apertus1p5 deepseek_ocr2 deepseek_vl_hybrid diffusion_gemma emu3 instructblip instructblipvideo
    molmo3 nemotron_h_omni unlimited_ocr"""
NOT_BUILT = _NOT_BUILT.split()
REFUSED = {
    "blip-2": "keeps no cache",
    "janus": "generates more than text",
    "paligemma": "bidirectional",
}
# Their images are one item, so another image misses from the first on.
JOINT = {"minicpm_ocr", "minicpmv4_6", "minicpmv4_7", "molmo2"}
# With an image, they compute the whole prompt.
NO_REUSE = {"mllama"}


if transformers.__version__.startswith("5.19."):
    NOT_BUILT += ["fuyu", "granite4_vision", "video_llava", "vipllava"]
    REFUSED["qwen4_exp"] = "state that changes its size"
    JOINT.add("minimax_m3_vl")

OPENING = [*words(40), Picture(1), *words(4)]


@pytest.fixture(scope="module")
def restarted(request):
    """A daemon that has been restarted since it stored two first turns of each selected model."""
    torch.set_num_threads(1)
    kinds = [
        item.callspec.params["kind"]
        for item in request.session.items
        if item.originalname == "test_text_and_pictures"
    ]
    with (
        pytest.MonkeyPatch.context() as patch,
        closing(Daemon(host_memory="128MiB", disk_size="512MiB").start()) as daemon,
    ):
        # Once it knew how fast so small a model is, the daemon could rightly have it recompute.
        patch.setattr(kvtier.Cache, "report", lambda *_, **__: None)
        patch.setattr(PrefillReporter, "add", lambda *_: None)
        turns = {kind: first_turns(daemon, kind) for kind in kinds}
        daemon.restart()
        yield daemon, turns


def first_turns(daemon, kind):
    try:
        talk = Talk(vision.build(kind))
        with daemon.client() as client:
            chat = SessionModel(talk.model, client, timeout=60)
            return talk.turn(chat, f"{kind}/text", words(20)), talk.turn(chat, kind, OPENING)
    except Exception as error:  # noqa: BLE001
        # It fails that model's test alone.
        return error


@pytest.mark.parametrize("kind", sorted(REFUSED.keys() & vision.KINDS))
def test_refused(daemon, kind):
    model = vision.build(kind)
    with pytest.raises(kvtier.InvalidArgument, match=f"{type(model).__name__} .*{REFUSED[kind]}"):
        SessionModel(model, daemon.client())


@pytest.mark.parametrize("kind", [one for one in vision.KINDS if one not in {*NOT_BUILT, *REFUSED}])
def test_text_and_pictures(restarted, kind, caplog):
    daemon, turns = restarted
    if isinstance(turns[kind], Exception):
        raise turns[kind]
    text, first = turns[kind]
    model = vision.build(kind)
    talk, chat = Talk(model), SessionModel(model, daemon.client(), timeout=60)
    second = talk.turn(chat, kind, [*first, *words(5)])
    if kind in NO_REUSE:
        assert chat.restored.loaded == 0
    else:
        assert (chat.restored.by_tier, talk.encoded) == ({"disk": talk.length(first) - 1}, 0)
        live = model.generate(**talk.process(OPENING), **REPLY)[CACHE]
        ids = talk.process([*first, *words(5)])["input_ids"]
        mask = torch.ones_like(ids)
        assert_same(talk.output, model.generate(ids, attention_mask=mask, **{CACHE: live}, **REPLY))
    text = talk.turn(chat, f"{kind}/text", [*text, *words(5)])
    assert chat.restored.loaded == 22

    wide = Picture(2, is_wide=True)
    third = talk.turn(chat, kind, [*second, wide, *words(3)])
    if kind not in JOINT | NO_REUSE:
        assert chat.restored.loaded == talk.length(second) - 1
        assert talk.encoded == talk.process.count(wide)

    other = [Picture(3, is_wide=True) if part == wide else part for part in third]
    rows = [[*text, Picture(4), *words(2)], words(7), [*other, *words(2)]]
    if kind in NO_REUSE:
        # transformers itself gives such a row other logits in a batch than alone.
        inputs = talk.process(*rows)
        assert_same(chat.generate(**inputs, **REPLY), model.generate(**inputs, **REPLY))
        return
    # Every step is as short as it can be.
    inputs = talk.process([*words(2), Picture(5), *words(1), wide, *words(2)])
    ours = chat.generate(**inputs, prefill_chunk_size=1, **REPLY)
    assert_same(ours, model.generate(**inputs, **REPLY))

    talk.batch(chat, [f"{kind}/text", None, kind], rows)
    loaded = [row.loaded for row in chat.restored_rows]
    assert loaded[2] <= talk.length([*second, wide]) - talk.process.count(wide)
    if kind not in JOINT:
        assert loaded[0] == len(text) - 1
        assert loaded[2] >= talk.length(second) - 1
    assert "no KV is reused" not in caplog.text
