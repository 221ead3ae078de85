import io
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

import kvtier

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_quickstart(daemon):
    done = subprocess.run(
        [sys.executable, EXAMPLES / "quickstart.py"],
        env=os.environ | {"KVTIER_ADDRESS": daemon.address},
        capture_output=True,
        text=True,
    )
    assert done.stdout.splitlines() == [
        "saved 1000 tokens",
        "loaded {'host': 1000}, exact: True",
        "rebuilt 1000 tokens, exact: True",
    ], done.stderr


def test_chat(pretrained, daemon, monkeypatch, capsys):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = pretrained
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", lambda *_, **__: model)
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda _: tokenizer)
    monkeypatch.setenv("KVTIER_ADDRESS", daemon.address)
    monkeypatch.setattr(
        sys, "stdin", io.StringIO("What is the capital of France?\nAnd the capital of Italy?\n")
    )
    ran = runpy.run_path(EXAMPLES / "chat.py")
    prompt = ran["input_ids"]
    plain = model.generate(prompt, max_new_tokens=32)[0, prompt.shape[1] :]
    assert tokenizer.decode(plain, skip_special_tokens=True) == ran["reply"]
    assert ran["reply"] in capsys.readouterr().out
    assert ran["chat"].restored.by_tier["host"] > 30


@pytest.fixture
def offline_demo(tmp_path):
    """The demo with no model to be had. It must leave no folder behind."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "TMPDIR": folder}
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        command = [sys.executable, "-u", EXAMPLES / "demo.py"]
        with subprocess.Popen(
            command,
            env=env | settings,
            stdout=subprocess.PIPE,
            text=True,
            # A shell's background job starts with SIGINT ignored.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        ) as process:
            yield process
            process.terminate()
        assert list(Path(folder).glob("kvtier*")) == []


def test_the_demo_falls_back_to_a_random_model(offline_demo):
    output = offline_demo.stdout.read()
    assert offline_demo.wait() == 0, output
    for text in (
        "can't be downloaded",
        "from host",
        "from disk",
        "from S3",
        "rebuilt",
        "typical of a GPU",
    ):
        assert text in output


def test_the_demo_cleans_up_after_ctrl_c(offline_demo):
    assert any("user:" in line for line in offline_demo.stdout)
    (daemon,) = psutil.Process(offline_demo.pid).children()
    offline_demo.send_signal(signal.SIGINT)
    assert offline_demo.wait() == 130
    assert not daemon.is_running()


@pytest.mark.parametrize(("reply", "tier"), [([8], "disk"), ([7], "host")])
def test_the_demo_fails_on_another_reply_or_tier(reply, tier):
    demo = runpy.run_path(EXAMPLES / "demo.py")
    turn = demo["Turn"](reply, kvtier.Restored(2, 2, 0, {tier: 2}, 1), 0.1)
    with pytest.raises(SystemExit, match="FAILED"):
        demo["check"](demo["Return"]("from disk", "disk", print), turn, [7])
