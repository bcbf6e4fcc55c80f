"""A LoRA adapter is known by what the workers have loaded, whatever has happened to its files since."""

import shutil

import pytest
from driver import hits, prompt, setting, write_adapter
from vllm.lora.request import LoRARequest

PROMPT, OTHER = prompt(1, 100), prompt(2, 100)


class TensorRequest(LoRARequest):
    """As training frameworks send it. Its path says nothing."""

    tensors: str = ""


@pytest.fixture
def serve(vllm):
    return lambda **settings: vllm(lora=True, tp=2, **settings)


@pytest.fixture
def path(folder):
    return write_adapter(folder / "adapter", "one")


def using(path, number=1, name="tuned", **options):
    return {"lora_request": LoRARequest(name, number, str(path), **options)}


def test_copies_of_an_adapter_share_under_any_name_and_other_adapters_do_not(serve, path, folder):
    copy, other = shutil.copytree(path, folder / "copy"), write_adapter(folder / "other", "two")
    assert hits(serve(), PROMPT, {"cache_salt": "tuned"}, {}, using(path), using(path)) == [0, 0, 0, 96]
    assert hits(serve(), PROMPT, using(copy, 7, "renamed"), using(other)) == [96, 0]


def test_an_adapter_covers_the_salt_and_the_generated_tokens(serve, path):
    turn = serve().generate(PROMPT, new=60, cache_salt="one", **using(path))
    assert hits(serve(), turn.tokens, using(path), using(path) | {"cache_salt": "one"}) == [0, 144]


def test_lora_settings_count_only_for_requests_with_an_adapter(serve, vllm, path):
    assert hits(serve(), PROMPT, {}, using(path)) == [0, 0]
    assert hits(serve(adjust=setting("lora_config.target_modules", ["q_proj"])), PROMPT, {}, using(path)) == [96, 0]
    assert hits(serve(adjust=setting("lora_config.max_lora_rank", 64)), PROMPT, using(path)) == [96]
    assert vllm(tp=2).generate(PROMPT).hit == 96


@pytest.mark.parametrize("how", ["overwritten", "link moved"])
def test_a_worker_that_still_has_the_old_adapter_stores_and_loads_as_the_old_one(serve, path, folder, how):
    live = folder / "live"
    live.symlink_to(path)
    old, new = serve(), serve()
    hits(old, PROMPT, using(live))
    if how == "overwritten":
        write_adapter(path, "two")
    else:
        live.unlink()
        live.symlink_to(write_adapter(folder / "next", "two"))
    assert hits(old, OTHER, using(live)) == hits(new, OTHER, using(live)) == hits(new, PROMPT, using(live)) == [0]
    assert hits(old, PROMPT, using(live)) == [96]


@pytest.mark.parametrize("overlap", [False, True], ids=["in turn", "overlapped"])
@pytest.mark.parametrize("how", ["under a new id", "removed", "removed and added", "in place"])
def test_a_reloaded_adapter_gets_none_of_the_old_ones_entries(serve, path, how, overlap):
    engine = serve(overlap=overlap)
    hits(engine, PROMPT, using(path))
    write_adapter(path, "two")
    details = using(path, 2 if how == "under a new id" else 1, load_inplace=how == "in place")
    if how.startswith("removed"):
        engine.core.remove_lora(1)
    if how.endswith("added"):
        engine.core.add_lora(details["lora_request"])
    assert hits(engine, PROMPT, details, details) == [0, 96]


def test_an_adapter_that_was_added_before_its_files_changed_is_known_as_the_old_one(serve, path):
    old = serve()
    old.core.add_lora(using(path)["lora_request"])
    write_adapter(path, "two")
    assert hits(serve(), PROMPT, using(path)) == [0]
    assert hits(old, PROMPT, using(path), using(path)) == [0, 96]


@pytest.mark.parametrize("together", [False, True], ids=["one after the other", "in one step"])
def test_blocks_that_vllm_reuses_between_two_adapters_of_one_name_are_not_stored(serve, path, together):
    engine = serve()
    engine.checks_kv = False
    engine.core.add_lora(using(path)["lora_request"])
    write_adapter(path, "two")
    engine.begin(PROMPT, new=100 if together else 1, **using(path))
    assert engine.generate(prompt(1, 200), **using(path, 2)).hit == 96
    assert serve().generate(prompt(1, 200), **using(path)).hit == 0


def test_an_adapter_from_tensors_is_not_taken_for_the_files_at_its_path(serve, path):
    engine, request = serve(), TensorRequest("tuned", 1, str(path), tensors="from the trainer")
    hits(serve(), PROMPT, using(path))
    assert hits(engine, PROMPT, {"lora_request": request}, {"lora_request": request}) == [0, 96]
    hits(engine, OTHER, {"lora_request": request})
    assert serve().generate(OTHER, **using(path)).hit == 0
