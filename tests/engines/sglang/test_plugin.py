"""What the short flag makes of the user's extra config."""

import json
import subprocess
import sys

import pytest

import kvtier
from kvtier.engines.sglang.plugin import dynamic_config

FILES = {
    "a.json": '{"salt": "é", "interface_v1": 0}',
    "a.toml": 'salt = "é"\r\ninterface_v1 = 0\r\n',
    "a.YML": "salt: é\ninterface_v1: 0\n",
}


@pytest.mark.parametrize("name", FILES)
def test_the_users_settings_win_over_the_defaults(tmp_path, name):
    (tmp_path / name).write_text(FILES[name], "utf-8-sig")
    defaults = json.loads(dynamic_config(None))
    assert defaults["interface_v1"] and defaults["hicache_storage_pass_prefix_keys"] is True
    for given in (FILES["a.json"], f"@{tmp_path / name}"):
        assert json.loads(dynamic_config(given)) == defaults | {"salt": "é", "interface_v1": 0}


@pytest.mark.parametrize("given", ["{salt}", "[]", "@/absent.json"])
def test_a_bad_config_is_named(given):
    with pytest.raises(kvtier.InvalidArgument, match="extra config"):
        dynamic_config(given)


def test_a_server_without_kvtier_does_not_import_the_backend():
    check = "import sys, kvtier.engines.sglang.plugin; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"
