import base64
import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

from kvtier import InvalidArgument
from kvtier.planning.inputs.synthetic import synthetic_trace

GIB = 2**30
LLAMA = "--model llama-3.1-8b --gpu h100 --gpus-per-worker 1"
CONFIG = {"num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 64}


def test_the_textbook_sizes(plan, run):
    flags = "--layers 40 --kv-heads 8 --head-dim 128 --dtype fp16 --context 8192 --gpu h100"
    assert plan(flags)["kv_bytes_per_session"] == 1.25 * GIB
    assert "1.25 GiB" in run(flags).stdout
    large = plan("--layers 80 --kv-heads 64 --head-dim 128 --dtype fp16 --context 1 --turns 1")
    assert large["kv_bytes_per_token"] == large["kv_bytes_per_session"] == 2_621_440


def test_percentiles(plan):
    sessions = plan(f"{LLAMA} --context 1000 --context-p99 10000")["sessions"]
    assert [one["tokens"] for one in sessions.values()] == [1000, 3555, 10000]
    assert sessions["p99"]["kv_bytes"] == 10000 * 128 * 1024


@pytest.mark.parametrize(
    ("flags", "bound_by", "requests"),
    [
        ("--kv-memory 40GiB", "memory", 40),
        ("--kv-memory 40GiB --gpu-memory 10GiB", "memory", 30),
        ("--max-batch 16", "batch", 16),
        # 15 ms at 70% of 3.35 TB/s is 35.2 GB: the weights, and 18 sessions of 1.06 GB.
        ("--tpot 15ms", "bandwidth", 18),
    ],
)
def test_what_binds_concurrency(plan, flags, bound_by, requests):
    concurrency = plan(f"{LLAMA} --context 8192 {flags}")["concurrency"]
    assert (concurrency["bound_by"], concurrency["per_gpu"]) == (bound_by, requests)


def test_the_gpus_needed_pass_the_check_and_one_less_does_not(plan):
    flags = f"{LLAMA} --context 8192 --rate 100 --host-memory 64GiB --disk-size 0 --s3-size 0"
    bare = plan(f"{flags} --redundancy 1")
    needed, check = bare["gpus_needed"], bare["check"]
    assert check["fits"] and check["gpus"] == needed
    assert check["in_flight"] == pytest.approx(100 * check["service_seconds"])
    assert check["in_flight"] < check["slots"] == needed * bare["concurrency"]["per_gpu"]
    short = plan(f"{flags} --redundancy 1 --gpus {needed - 1}")
    assert not short["check"]["fits"]
    assert f"{needed - 1} GPUs miss the goals; {needed} are needed." in short["warnings"]
    assert plan(f"{flags} --redundancy 2")["gpus_needed"] in (2 * needed - 1, 2 * needed)
    by_users = plan(f"{LLAMA} --context 8192 --users {check['users']}")
    assert by_users["check"]["requests_per_second"] == pytest.approx(100)


def test_tiers_serve_more_users_only_if_sessions_return(plan):
    answer = plan(f"{LLAMA} --context 16384 --turns 10 --host-memory 1TiB --rate 20")
    tiered, plain = answer["with_tiering"], answer["without_tiering"]
    assert tiered["users"] > 1.5 * plain["users"]
    assert tiered["gpus_needed"] < plain["gpus_needed"]
    assert plain["hit_ratio"] < answer["tiers"]["host"]["hit_ratio"] <= tiered["hit_ratio"] < 0.9
    for served in (tiered, plain):
        assert served["ttft_p90_seconds"] <= 2.001 and served["tpot_seconds"] <= 0.05

    once = plan(f"{LLAMA} --context 16384 --turns 1")
    assert once["with_tiering"] == once["without_tiering"]
    assert once["tiers"]["disk"]["size_bytes"] == once["tiers"]["host"]["keep_seconds"] == 0


def test_a_gpu_tier_takes_its_memory_from_live_sessions(plan):
    answer = plan(f"{LLAMA} --context 16384 --turns 1 --gpu-memory 45GiB")
    assert answer["with_tiering"]["limited_by"] == "memory"
    assert answer["with_tiering"]["users_per_gpu"] < answer["without_tiering"]["users_per_gpu"]


def test_a_disk_serves_only_what_the_host_tier_lacks_and_its_budget_lets_in(plan):
    flags = f"{LLAMA} --context 8192 --disk-size 2TB --s3-size 0"
    assert plan(f"{flags} --host-memory 64TiB")["tiers"]["disk"]["hit_ratio"] == 0
    disk = plan(f"{flags} --host-memory 16GiB")["tiers"]["disk"]
    budget = plan(f"{flags} --host-memory 16GiB --disk-writes-per-day 5TB")["tiers"]["disk"]
    assert budget["write_bytes_per_day"] == pytest.approx(5e12)
    assert 0 < budget["hit_ratio"] < disk["hit_ratio"] / 2


def test_s3_serves_what_a_disks_budget_keeps_out(plan):
    flags = f"{LLAMA} --context 8192 --host-memory 16GiB --s3-size 100TB --s3-speed 6GB"
    alone = plan(f"{flags} --disk-size 0")["with_tiering"]
    both = plan(f"{flags} --disk-size 2TB --disk-writes-per-day 1TB")["with_tiering"]
    assert both["users_per_gpu"] >= alone["users_per_gpu"]


@pytest.mark.parametrize(("flags", "drive_bytes"), [("1TB", 3.84e12), ("5TB", 5e12)])
def test_a_plan_keeps_to_the_daemons_default_write_budget(plan, flags, drive_bytes):
    answer = plan(f"{LLAMA} --s3-size 0 --disk-size {flags}")
    assert answer["tiers"]["disk"]["write_bytes_per_day"] == pytest.approx(3 * drive_bytes)
    assert "raise --disk-size or --drive-writes" in answer["warnings"][-1]


def test_a_disk_that_would_wear_out_is_shown_with_what_hangs_on_it(plan):
    answer = plan(f"{LLAMA} --disk-writes-per-day unlimited")
    host_bytes = answer["tiers"]["host"]["size_bytes"]
    diskless = plan(f"{LLAMA} --disk-size 0 --s3-size 0 --host-memory {host_bytes}")
    share = diskless["with_tiering"]["users_per_gpu"] / answer["with_tiering"]["users_per_gpu"]
    assert share < 0.95
    assert f"With no disk tier, a GPU serves {share:.0%} as much." in answer["warnings"][-1]


def test_a_worker_gets_the_gpus_that_its_model_needs(plan):
    for flags, gpus in (("8b --gpu h100", 1), ("70b --gpu h100", 8), ("405b --gpu B200", 8)):
        assert plan(f"--turns 1 --model llama-3.1-{flags}")["worker"]["gpus"] == gpus
    cramped = plan("--model llama-3.1-70b --gpu h100 --gpus-per-worker 1 --rate 1")
    assert (cramped["gpus_needed"], cramped["kv_bytes_per_token"]) == (None, 320 * 1024)
    assert "--gpus-per-worker" in cramped["warnings"][0]


def test_a_goal_out_of_reach_is_not_passed_off_as_met(plan):
    answer = plan(f"{LLAMA} --context 8192 --turns 1 --output-tokens 192 --prefill 8000=3s")
    assert "misses --ttft 2 s: it takes 3 s" in answer["warnings"][0]
    assert answer["worker"]["ttft_goal_seconds"] == pytest.approx(6, rel=0.001)


@pytest.mark.parametrize(
    ("sound", "impossible", "words"),
    [
        ("--kv-memory 60GB", "--kv-memory 120GB", "--kv-memory is for each GPU"),
        ("--gpus-per-worker 16", "--gpus-per-worker 3", "can't be split evenly"),
        ("--gpus 1 --rate 1", "--gpus 1 --rate 100", "1 GPU misses the goals"),
    ],
)
def test_a_fleet_that_cannot_work_is_warned_of(plan, sound, impossible, words):
    assert words not in " ".join(plan(f"{LLAMA} {sound}")["warnings"])
    assert words in " ".join(plan(f"{LLAMA} {impossible}")["warnings"])


def test_milliseconds_without_their_unit_do_not_pass_for_seconds(plan, run):
    for flags in ("--tpot 50", "--ttft 500"):
        done = run(f"{LLAMA} {flags}")
        assert done.exit_code == 2 and f"{flags.split()[1]}ms" in done.output
    for goal, seconds in (("2", 2), ("20s", 20)):
        assert plan(f"{LLAMA} --ttft {goal}")["worker"]["ttft_goal_seconds"] == seconds


def test_replay(plan, tmp_path):
    rows = (
        {"timestamp": round(at * 1000), "input_length": tokens, "output_length": 9, "hash_ids": ids}
        for at, tokens, ids, *_ in synthetic_trace("memoryless", 500)
    )
    (path := tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    answer = plan(f"{LLAMA} --block-tokens 256 --replay --turns 9 --host-memory 1TB --trace", path)
    host = answer["replayed"][0]
    assert 0.3 < host["lru"] == pytest.approx(host["estimate"], abs=0.05)
    assert host["learned"] == pytest.approx(host["lru"], abs=0.1)
    assert "--turns is not used, as t.jsonl records that." in answer["warnings"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--layers 2 --kv-heads 2", "all of --layers"),
        (f"{LLAMA} --layers 2", "either --model"),
        ("--model ./absent/config.json", "can't read"),
        (f"{LLAMA} --dtype int3", "int3"),
        (f"{LLAMA} --gpu tpu", "not one of a100"),
        (f"{LLAMA} --gpu-price tpu=1", "--gpu-price 'tpu' is not one of"),
        (f"{LLAMA} --gpu h100,h200 --gpus 8", "one kind of --gpu"),
        (f"{LLAMA} --system-tokens 4096", "counts the system prompt"),
        (f"{LLAMA} --context 9 --live", "only one of --context and --live"),
        (f"{LLAMA} --rate 1 --users 1", "only one of"),
        (f"{LLAMA} --context 9 --output-tokens 9", "--output-tokens must be less"),
        (f"{LLAMA} --context 9 --context-p99 8", "at least --context"),
        (f"{LLAMA} --prefill fast", "like 8192=350ms"),
        (f"{LLAMA} --prefill 8192=350", "like 8192=350ms"),
        ("--model llama-3.1-8b --kv-memory 1GB", "--gpus-per-worker"),
        ("--model llama-3.1-70b --gpus 1", "less than the 2 of one worker"),
        (f"{LLAMA} --replay", "JSON lines"),
        (f"{LLAMA} --html trace.csv", "end its name in .html"),
        (f"{LLAMA} --html absent/plan.html", "no folder"),
    ],
)
def test_flags_that_make_no_sense(run, flags, message):
    with pytest.raises(InvalidArgument, match=message):
        run(flags)


@pytest.mark.parametrize(
    "flags",
    [
        "--rate nan",
        "--context 0",
        "--context 8k",
        "--ttft soon",
        "--redundancy 0.5",
        "--gpu-price h100=free",
        "--gpu-price nan",
    ],
)
def test_a_bad_value_names_its_flag(run, flags):
    done = run(f"{LLAMA} {flags}")
    assert done.exit_code == 2 and flags.split()[1] in done.output


def test_a_hub_name_needs_neither_torch_nor_a_daemon(tmp_path):
    cached = tmp_path / "models--org--tiny"
    (snapshot := cached / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text(json.dumps(CONFIG))
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("0" * 40)
    script = (
        "import atexit, sys; from kvtier.cli.admin import main;"
        "atexit.register(lambda: print({'torch', 'transformers'} & set(sys.modules))); main()"
    )
    env = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    env["KVTIER_ADDRESS"] = f"unix://{tmp_path}/none"

    def admin(name):
        command = [sys.executable, "-c", script, "--json", "plan", "--gpu=h100", "--model", name]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    answer, _, loaded = admin("org/tiny").stdout.strip().rpartition("\n")
    assert (json.loads(answer)["kv_bytes_per_token"], loaded) == (512, "set()")
    absent = admin("org/absent")
    assert absent.returncode == 1 and "Traceback" not in absent.stderr
    assert "HF_TOKEN" in absent.stderr


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_one_file_and_names_stay_text(run, tmp_path):
    name = "<script>&amp;\"'$\\frac$\x1b[2J"
    (model := tmp_path / f"{name}.json").write_text(json.dumps(CONFIG))
    rows = [f"{at},{100 + at},20" for at in range(300)]
    (trace := tmp_path / f"<b>{name}.csv").write_text("\n".join(["time_s,input,output", *rows]))
    done = run(
        "--gpu h100 --gap 1s --model", model, "--trace", trace, "--html", tmp_path / "plan.html"
    )
    assert done.exit_code == 0 and "\x1b[2J" not in done.stdout

    page = Page((tmp_path / "plan.html").read_text())
    assert not page.tags & {"script", "b"}
    assert model.name in page.text and trace.name in page.text
    assert "512 bytes" in page.text and "Assumptions" in page.text
    assert all(link.startswith("data:") for link in page.links)
    plots = [base64.b64decode(link.partition(",")[2]) for link in page.links if "svg" in link[:20]]
    assert [ElementTree.fromstring(plot).tag[-3:] for plot in plots] == ["svg"] * 5
