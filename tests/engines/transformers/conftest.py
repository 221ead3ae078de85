import os

import pytest

import kvtier
from tests.support.signals import byte_tokenizer


@pytest.fixture
def wrap(daemon, session):
    """Wraps a model on the shared daemon, with KV that no other test sees."""
    from kvtier.engines.transformers import SessionModel

    with kvtier.Client(daemon.address) as client:
        yield lambda model, **options: SessionModel(
            model, client, **{"salt": session, "timeout": 60} | options
        )


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of a tiny random model, with a chat template and a tokenizer of bytes."""
    from tests.engines.transformers.models import tiny

    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}<assistant>"
    folder = tmp_path_factory.mktemp("chat-model")
    byte_tokenizer((), template).save_pretrained(folder)
    tiny(vocab_size=256).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def pretrained(request):
    """A model in float32 and its tokenizer. TEST_CHAT_MODEL names another than the tiny one."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = os.environ.get("TEST_CHAT_MODEL") or request.getfixturevalue("chat_model")
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    return model, AutoTokenizer.from_pretrained(name)


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On a busy machine torch's threads spin while they wait for each other, and tests crawl."""
    import torch

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    torch.set_num_threads(1)
