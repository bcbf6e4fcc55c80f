import pytest

from kvferry import Config, ConfigError
from kvferry.manager.address import HostPort, parse_address, private_folder
from kvferry.server.limits import headroom
from kvferry.units import Size
from support import ROOT


def load(tmp_path, text, overrides=None):
    path = tmp_path / "config.toml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Config.load(path, overrides)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_the_ready_made_configs_load_and_survive_the_wire(path):
    config = Config.load(path)
    assert Config.from_builtins(config.to_builtins()) == config != Config()


def test_overrides_win_and_are_read_as_their_keys_types(tmp_path):
    config = load(tmp_path, "[parallel]\ntp = 1\ndp = 3", {"parallel.tp": "4", "model.name": "7", "model.mla": "true"})
    assert (config.parallel.tp, config.parallel.dp, config.model.name, config.model.mla) == (4, 3, "7", True)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        (4096, 4096),
        ("4096", 4096),
        ("2GiB", 2 << 30),
        ("500 MB", 500_000_000),
        ("1.5 gib", 3 << 29),
        ("8Gi", 8 << 30),
        ("2G", 2 * 10**9),
        (" 1_000 bytes ", 1000),
        (1e9, 10**9),
    ],
)
def test_sizes_are_read_as_people_write_them(written, size):
    assert Config.load(None, {"host.size": written}).host.size == size


@pytest.mark.parametrize("written", ["lots", "1,5 GB", "-1", -1, 0, 1.5, True, "2 GiBs", ""])
def test_other_sizes_are_refused(written):
    with pytest.raises(ConfigError, match=r"host\.size"):
        Config.load(None, {"host.size": written})


def test_sizes_print_with_a_unit():
    assert [str(Size(size)) for size in (0, 1023, 1536, 64 << 30)] == ["0 B", "1023 B", "1.5 KiB", "64 GiB"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[host]\nsiez = 1", "unknown config key 'host.siez'; the nearest valid one is 'host.size'"),
        ("[paralel]\ntp = 1", "nearest valid one is 'parallel.tp'"),
        ("tp = 1", "nearest valid one is 'parallel.tp'"),
        ("[parallel]\ntp = 'two'", "parallel.tp: Expected `int`, got `str`"),
        ("[parallel]\ntp = 65", "parallel.tp: Expected `int` <= 64"),
        ("[parallel]\ntp = 3", "model.kv_heads is 8, which parallel.tp, 3, does not divide"),
        ("[model]\ndtype = 'bf17'", "choose from float32"),
        ("[host\n", "not valid TOML.*line 1"),
        ("[host]".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_config_gets_a_message_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(ConfigError, match=message):
        load(tmp_path, text)


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    assert load(tmp_path, "\ufeff[parallel]\r\n\r\ntp = 4\r\n") == load(tmp_path, "[parallel]\ntp = 4\n")


def test_the_key_stays_out_of_the_configs_text():
    assert "hunter2" not in repr(Config.load(None, {"coordinator.key": "hunter2"}))


def test_addresses(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    assert str(parse_address("~/a.sock")) == f"{folder}/a.sock"
    assert parse_address("tcp://[::1]:70") == HostPort("::1", 70)
    for bad, message in ("http://localhost:1", "neither"), ("/" + "x" * 200, "limit of 107"):
        with pytest.raises(ConfigError, match=message):
            parse_address(bad)


def test_a_default_folder_that_others_can_enter_is_refused(folder):
    private_folder().chmod(0o755)
    with pytest.raises(ConfigError, match="not a folder private to this user"):
        parse_address(None)


@pytest.mark.parametrize(
    ("line", "mount", "limit", "use", "stat"),
    [
        ("0::/pod/box", "", "memory.max", "memory.current", "inactive_file"),
        ("4:memory:/pod/box", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ],
)
def test_the_tightest_enclosing_cgroup_sets_the_headroom(tmp_path, line, mount, limit, use, stat):
    files = {"proc/self/cgroup": line}
    for group, allowed in ("pod", "1000"), ("pod/box", "max"):
        place = f"sys/fs/cgroup/{mount}/{group}"
        files |= {f"{place}/{limit}": allowed, f"{place}/{use}": "700", f"{place}/memory.stat": f"{stat} 100\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert headroom(tmp_path) == (400, "this container")
