import torch

from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.models import CACHE, WITH_LOGITS


def prompt_for(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def test_logits_from_restored_kv_equal_the_live_caches_bit_for_bit(pretrained, make_daemon):
    model, tokenizer = pretrained
    daemon = make_daemon().start()
    chat = SessionModel(model, daemon.client(), timeout=60)
    prompt = prompt_for(tokenizer, [{"role": "user", "content": "Tell me about Lisbon."}])
    live = chat.generate("chat", **prompt, max_new_tokens=3, **WITH_LOGITS)
    history = live.sequences
    expected = model.generate(
        history, **{CACHE: live[CACHE]}, max_new_tokens=2, **WITH_LOGITS
    ).logits

    for tier in ("host", "disk"):
        if tier == "disk":
            daemon.restart()
        restored = chat.generate("chat", history, max_new_tokens=2, **WITH_LOGITS).logits
        assert chat.restored.by_tier == {tier: history.shape[1] - 1}
        assert torch.equal(torch.cat(restored), torch.cat(expected))


def test_a_conversation_equals_plain_generate(pretrained, wrap, session):
    model, tokenizer = pretrained
    chat = wrap(model)
    messages, history = [], []
    for question, is_edit in [("Name a fruit.", False), ("And two?", False), ("And a nut?", True)]:
        messages = [
            *(messages[:-2] if is_edit else messages),
            {"role": "user", "content": question},
        ]
        prompt = prompt_for(tokenizer, messages)
        output = chat.generate(session, **prompt, max_new_tokens=4)
        assert output.tolist() == model.generate(**prompt, max_new_tokens=4).tolist()

        tokens = prompt.input_ids[0].tolist()
        same = [ours == stored for ours, stored in zip(tokens, history[:-1], strict=False)]
        assert chat.restored.loaded == [*same, False].index(False)
        assert (chat.restored.loaded > 30) == bool(history)
        history = output[0].tolist()
        reply = tokenizer.decode(history[len(tokens) :], skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply})
