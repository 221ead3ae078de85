"""The files that users bring. Each is read, or refused in words that say where the fault lies."""

import gzip
import json
import math
import re
import warnings

from kvtier.cli.backup import jsonl
from kvtier.core.errors import InvalidArgument, StartupError
from kvtier.history.backup.exports import check_stored
from kvtier.planning.inputs.trace import TraceOptions
from kvtier.planning.models.config import read_config
from kvtier.planning.models.find import from_config
from kvtier.planning.planner.recorded import from_trace
from kvtier.planning.planner.workload import Turns
from kvtier.server.config.settings import load_settings
from tests.fuzz.dice import target
from tests.support.tokens import read_tokens

_WORD = re.compile(r'"[^"\n]*"|\[[^][\n]*\]|\{[^{}\n]*\}|[\w.+-]+')
_ODD = (
    *"0 1 -1 2 1.0 1.5 1e3 1e308 1e999 1e-320 NaN nan inf Infinity null true false".split(),  # noqa: SIM905
    *('""', '"1"', '"x"', '"0s"', '"\\u0000"', '"\\ud800"', "[]", "[[]]", "[1]", "[[1,2]]", "{}"),
    *("[null]", '["x"]', '{"a":1}', "{a=1}", "0001-01-01", "9999-12-31", "12:00:00", "1,000"),
    *("", '"', "'", ",", "\n", "\0", "\u0663", "\u00b2", "\ufeff", "#", "[" * 2000, "9" * 5000),
    *(str(2**bits) for bits in (16, 31, 32, 63, 64, 1100)),
    f'"{"9" * 400}"',
)
# What Python says when a value of the wrong kind has gone unchecked.
_RAW = re.compile(
    "not supported between|object (is not|has no|cannot)|values to unpack|cannot unpack|NoneType|"
    "argument must|argument should|invalid literal for|set_int_max|recursion depth|codec can't|"
    "interpreted as|bad argument|fromhex|could not convert|cannot convert|zero-size|out of range"
)


def _spoiled(dice, text):
    for _ in dice.some(dice.pick(1, 1, 4), 1):
        if words := list(_WORD.finditer(text)):
            word = dice.pick(*words)
            # The first pattern that fits takes a whole list, so its items need a second look.
            inner = list(_WORD.finditer(text, word.start() + 1, word.end() - 1))
            word = dice.pick(*inner) if inner and dice.one_in(2) else word
            new = dice.pick(*words)[0] if dice.one_in(4) else dice.pick(*_ODD)
            text = text[: word.start()] + new + text[word.end() :]
    data = text.encode(dice.pick("utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16"))
    data = gzip.compress(data, 1, mtime=0) if dice.one_in(12) else data
    return dice.damage(data) if dice.one_in(5) else data


def _reader(path, samples, read, error_type):
    def run(dice):
        path.write_bytes(_spoiled(dice, dice.pick(*samples)))
        try:
            with warnings.catch_warnings(action="error"):
                read(path)
        except error_type as error:
            message = str(error)
            assert path.name in message, message
            assert not _RAW.search(message), message
            return "refused"
        return "read"

    for sample in samples:
        path.write_text(sample)
        read(path)
    return run


BACKUP = """\
{"format":"kvtier-histories","version":1}
{"tenant":"default","id":"chat-42","version":3,"branch":false,"tokenizer":"org/model",\
"created_at":1798000000.0,"media":[[4,6,"00ff"]],"metadata":"e30=","tokens":[1,2,3,4,5,6]}
{"histories":1}
"""


@target(600, "read", "refused")
def backup_file(folder):
    """What is read, a daemon would take, and an export would write again."""

    def read(path):
        histories = list(jsonl.read_backup(path))
        for stored in histories:
            check_stored(stored)
        jsonl.write_backup(folder / "again", histories)
        assert list(jsonl.read_backup(folder / "again")) == histories

    yield _reader(folder / "backup.jsonl", [BACKUP], read, InvalidArgument)


CONFIG = """\
data_dir = "/var/lib/kvtier"
listen = "unix:///run/kvtier/kvtier.sock"
http = "127.0.0.1:7002"
host_memory = "2GiB"
kv_ttl = "2h"
write_delay = 0.5
lease_timeout = "30s"
gpu_profile = "h100"
default_plan = "free"

[plans.free]
class = "free"
rate = "20/min"
burst = 50
concurrency = 2
quotas = { host = "1GiB", history = "16MiB" }

[tenants]
acme = { plan = "free", expires = 2030-01-01 }
"""


@target(250, "read", "refused")
def config_file(folder):
    def read(path):
        settings = load_settings(path, {})
        assert settings.rules and settings.policy_settings
        assert "\0" not in f"{settings.data_dir}{settings.listen}"

    yield _reader(folder / "kvtier.toml", [CONFIG], read, StartupError)


_SECRET = "0123456789abcdef-secret"
TOKENS = f"# Who may call.\nacme worker {_SECRET}\nops,admin,sha256:{'ab' * 32}\n"


@target(500, "read", "refused")
def tokens_file(folder):
    """No message quotes a token, and no file lets in a caller who has none."""

    def read(path):
        path.chmod(0o600)
        try:
            assert read_tokens(str(path)).find(b"") is None
        except StartupError as error:
            assert _SECRET not in str(error)
            raise

    yield _reader(folder / "tokens.txt", [TOKENS], read, StartupError)


TRACE = """\
{"timestamp":0,"input_length":900,"output_length":20,"hash_ids":[1,2],"stop":"end","priority":2}
{"timestamp":61000,"input_length":1400,"hash_ids":[1,2,"c"],"expected_return_seconds":5}
{"version":1,"block_tokens":512,"timestamp":99000,"input_length":600,"hash_ids":[1,4]}
"""
TABLES = [
    "timestamp,input_tokens,output_tokens,session_id\n"
    "2024-01-31 18:15:46,900,20,a\n2024-01-31T18:16:50.5+01:00,1400,,a\n"
    "2024-02-01 09:00:00,7,1,b\n",
    'Requests\nDate;Time;Prompt tokens\n31.01.2024;6:15:46 pm;"1.200"\n01.02.2024;18:15:47;374\n',
    "time_ms\tinput_length\n0\t100\n1500.5\t2e3\n1706724946000\t5\n",
]


def _read_workload(path):
    workload = from_trace(path, TraceOptions(), None, Turns())
    assert math.isfinite(workload.rate or 0) and 0 <= workload.input_tokens.min() < 2**63


@target(400, "read", "refused")
def trace_file(folder):
    yield _reader(folder / "trace.jsonl", [TRACE], _read_workload, InvalidArgument)


@target(400, "read", "refused")
def csv_file(folder):
    yield _reader(folder / "requests.csv", TABLES, _read_workload, InvalidArgument)


_MODEL = {"num_hidden_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "vocab_size": 99}
_EXTRAS = (
    {"model_type": "gemma3", "num_key_value_heads": 2, "sliding_window": 8, "dtype": "float16"},
    {"layer_types": ["full_attention", "mlp"], "per_layer_config": {"0": {"head_dim": 8}}},
    {"kv_lora_rank": 8, "qk_nope_head_dim": 8, "v_head_dim": 8, "num_experts": 4, "moe_k": 2},
    {"quantization_config": {"config_groups": {"a": {"weights": {"num_bits": 4}}}, "bits": 4}},
    {"model_type": "llama4", "attention_chunk_size": 8, "no_rope_layers": [1, 0]}
    | {"intermediate_size": [8], "is_moe": 0},
    {"model_type": "nemotron_h", "hybrid_override_pattern": "M*", "mamba_num_heads": 4}
    | {"mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 2, "conv_kernel": 4},
    {"model_type": "deepseek_v4", "compress_ratios": [4, 128], "head_dim": 64, "q_lora_rank": 8}
    | {"sliding_window": 8, "index_topk": 8, "index_n_heads": 2, "o_lora_rank": 8, "o_groups": 2},
)
MODELS = [json.dumps(_MODEL | extra, indent=1) for extra in _EXTRAS]


@target(600, "read", "refused")
def model_config(folder):
    def read(path):
        model = from_config(path.name, read_config(path))
        assert model.session_bytes(1) > 0 and model.weight_bytes > 0 and model.describe()

    yield _reader(folder / "config.json", MODELS, read, InvalidArgument)
