"""Status says which replicas share entries, and why two that serve one model do not."""

from msgspec.structs import replace

from support import SMALL, Engine, cli, eventually


def test_status_names_the_setting_that_keeps_two_servers_apart(coordinator, stack):
    engines = [Engine(stack, coordinator.address, name=name, aliases=["llama"]) for name in "abc"]
    for engine, dtype in zip(engines, ["auto", "auto", "fp8\x1b[2J"], strict=True):
        engine.client.set_identity({"weights": "1234", "kv_cache_dtype": dtype, "long": "x" * 1000})
    expected = [{"kv_cache_dtype": ("auto", "fp8\x1b[2J")}]
    eventually(lambda: [one.settings for one in coordinator.status().not_sharing] == expected)
    first, second, third = (replica.identity for replica in coordinator.status().replicas)
    assert first == second != third
    shown = cli("status").stdout
    assert f"llama (small)  {first}" in shown
    assert "kv_cache_dtype is auto in the first, and fp8\\x1b[2J in the second" in shown


def test_only_the_same_parts_of_two_servers_are_compared(coordinator, stack):
    for server, dtype in ("a", "auto"), ("b", "fp8"):
        for part in "attention", "states":
            engine = Engine(stack, coordinator.address, name=f"{server} {part}")
            engine.client.set_identity({"layers": part, "dtype": dtype}, part=part)
    expected = [{"dtype": ("auto", "fp8")}] * 2
    eventually(lambda: [one.settings for one in coordinator.status().not_sharing] == expected)


def test_a_block_size_is_named_and_other_models_are_not_compared(coordinator, stack):
    Engine(stack, coordinator.address)
    Engine(stack, coordinator.address, model=replace(SMALL, block_tokens=8), dp_rank=1)
    Engine(stack, coordinator.address, model=replace(SMALL, name="another"), dp_rank=2)
    [difference] = coordinator.status().not_sharing
    assert (difference.name, difference.settings["block_tokens"]) == ("small", ("4", "8"))


def test_the_size_is_named_only_where_pages_depend_on_it(coordinator, stack):
    portable = replace(SMALL, portable=True)
    for number, (tp, model) in enumerate([(1, portable), (2, portable), (2, replace(portable, head_dim=2))]):
        Engine(stack, coordinator.address, model=model, tp=tp, dp_rank=number)
    status = coordinator.status()
    assert status.replicas[0].identity == status.replicas[1].identity
    assert [list(difference.settings) for difference in status.not_sharing] == [["layout"]]
