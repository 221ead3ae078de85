from pathlib import Path

import pytest

from kvtier.core.errors import StartupError
from kvtier.server.config.settings import load_settings


@pytest.fixture
def load(tmp_path, monkeypatch):
    def load(text="", env=(), **flags):
        config = tmp_path / "kvtier.toml"
        config.write_bytes(text.encode() if isinstance(text, str) else text)
        with monkeypatch.context() as patch:
            for name, value in dict(env).items():
                patch.setenv(name, value)
            return load_settings(config, flags)

    return load


def test_the_defaults_are_host_and_disk_on_a_unix_socket_and_keep_everything(load):
    settings = load(env={"XDG_DATA_HOME": "/data"})
    assert (settings.host_memory, settings.disk_size) == (2 * 2**30, 16 * 2**30)
    assert settings.listen.startswith("unix:///")
    assert settings.data_dir == Path("/data/kvtier")
    assert settings.kv_ttl is settings.history_ttl is None


def test_a_flag_beats_a_variable_which_beats_the_file(load):
    settings = load(
        'host_memory = "1GB"\ndisk_size = "1GB"\nhistory-size = "1GB"\nkv_ttl = "1h"\n',
        {"KVTIER_HOST_MEMORY": "2GB", "KVTIER_DISK_SIZE": "2GB", "KVTIER_KV_TTL": ""},
        host_memory="3GB",
        disk_size=None,
    )
    assert (settings.host_memory, settings.disk_size) == (3 * 10**9, 2 * 10**9)
    assert (settings.history_size, settings.kv_ttl) == (10**9, 3600)


def test_zero_and_never_override_like_any_other_value(load):
    text = 'host_memory = "1GB"\ndisk_size = "1GB"\nkv_ttl = 90\n'
    settings = load(text, {"KVTIER_DISK_SIZE": "0"}, host_memory="0", kv_ttl="never")
    assert (settings.host_memory, settings.disk_size, settings.kv_ttl) == (0, 0, None)


def test_a_bad_value_that_is_overridden_does_no_harm(load):
    settings = load('disk_size = "lots"', {"KVTIER_DISK_SIZE": "more"}, disk_size="1GB")
    assert settings.disk_size == 10**9


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("host_memory", "lots"),
        ("host_memory", "-1GB"),
        ("disk_size", "1,5GB"),
        pytest.param("disk_size", "9" * 400, id="disk_size-huge"),
        ("history_size", "0"),
        ("kv_ttl", "0"),
        ("history_ttl", "1 fortnight"),
        ("shutdown_timeout", "never"),
        ("listen", "/run/kvtier.sock"),
        ("data_dir", "~nobody-has-this-name/kv"),
        ("socket_mode", "world"),
        ("log_level", "loud"),
    ],
)
def test_a_bad_value_names_its_key_and_where_it_came_from(load, key, value):
    with pytest.raises(StartupError, match=rf"^{key} \(in .*kvtier\.toml\): "):
        load(f'{key} = "{value}"')
    with pytest.raises(StartupError, match=rf"^{key} \(KVTIER_{key.upper()}\): "):
        load(env={f"KVTIER_{key.upper()}": value})
    with pytest.raises(StartupError, match=rf"^{key} \(--{key.replace('_', '-')}\): "):
        load(**{key: value})


@pytest.mark.parametrize(
    "line",
    ["disk_size = true", "disk_size = -1", "kv_ttl = nan", "listen = 7000", "data_dir = ['/a']"],
)
def test_a_toml_value_of_the_wrong_kind_names_its_key(load, line):
    with pytest.raises(StartupError, match=f"^{line.split()[0]} "):
        load(line)


def test_every_bad_value_is_reported_at_once(load):
    with pytest.raises(StartupError, match=r"host_memory.*\n.*kv_ttl"):
        load('host_memory = "a"\nkv_ttl = "b"')


def test_a_misspelled_key_is_refused_with_the_nearest_one(load):
    with pytest.raises(StartupError, match=r"host_memroy .* did you mean host_memory\?"):
        load('host_memroy = "1GB"')


def test_a_key_in_both_spellings_is_refused(load):
    with pytest.raises(StartupError, match="history_ttl"):
        load('history_ttl = "never"\nhistory-ttl = "1h"')


def test_a_file_that_can_not_be_read_is_named(load, tmp_path):
    with pytest.raises(StartupError, match=r"kvtier\.toml.*line 2"):
        load("kv_ttl = 5\nhost_memory = 8GB")
    with pytest.raises(StartupError, match=r"missing\.toml"):
        load_settings(tmp_path / "missing.toml", {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_is_read(load, encoding):
    settings = load('data_dir = "/d\u00e9p\u00f4t"\r\ndisk_size = "1GB"\r\n'.encode(encoding))
    assert (settings.data_dir, settings.disk_size) == (Path("/d\u00e9p\u00f4t"), 10**9)
