"""A checkpoint's digest depends on its contents alone, and is given only for files that were really loaded."""

import hashlib
import json
import os
import random
import shutil
import subprocess
import sys
import threading
import time

import pytest

from kvferry.engines.common.weights import Checkpoint, LoadStart, model_label
from kvferry.engines.common.weights.file_hashes import OpenFile

COMMITS = "a" * 40, "b" * 40
SIZE = 1 << 20


@pytest.fixture(autouse=True)
def hash_records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    return tmp_path / "cache/kvferry/file-hashes"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("huggingface_hub.constants"), "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def full_reads(monkeypatch):
    """The name of each file that is read from start to end."""
    names, read = [], OpenFile._read_into
    monkeypatch.setattr(OpenFile, "_read_into", lambda file, digest: names.append(file.path.name) or read(file, digest))
    return names


def write_model(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    (folder / "model.safetensors").write_bytes(random.Random(seed).randbytes(SIZE))
    return folder


def download(cache, model, commit=COMMITS[0]):
    """Lay the model out as huggingface_hub does."""
    repo = cache / "models--org--name"
    for folder in "blobs", "refs", f"snapshots/{commit}":
        (repo / folder).mkdir(parents=True, exist_ok=True)
    for file in model.iterdir():
        data = file.read_bytes()
        small = hashlib.sha1(b"blob %d\0" % len(data) + data)
        blob = (small if file.suffix == ".json" else hashlib.sha256(data)).hexdigest()
        if not (repo / "blobs" / blob).exists():
            (repo / "blobs" / blob).write_bytes(data)
        (repo / "snapshots" / commit / file.name).symlink_to(f"../../blobs/{blob}")
    (repo / "refs/main").write_text(commit)
    return repo / "snapshots" / commit


def flip_a_byte(file):
    """Rewrite one byte that no sample reads, and put the modification time back as `cp -p` does."""
    before = file.stat()
    with file.open("r+b") as stream:
        stream.seek(10_000)
        byte = stream.read(1)[0]
        stream.seek(10_000)
        stream.write(bytes([byte ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def recorded(checkpoint):
    return LoadStart.record(checkpoint.paths())


def timed(_):
    time.sleep(0.02)  # file times are only as fine as the kernel's clock tick
    return LoadStart(time.time_ns())


def digest(source, during_load=lambda: None, start=recorded, **options):
    checkpoint = Checkpoint(str(source), **options)
    load_start = start(checkpoint)
    during_load()
    return checkpoint.digest(load_start).result(30)


either_start = pytest.mark.parametrize("start", [recorded, timed])


def test_copies_links_and_hub_caches_have_one_digest_and_one_label(tmp_path, hub):
    model = write_model(tmp_path / "model")
    copy = shutil.copytree(model, tmp_path / "elsewhere/copy")
    (copy / "model.safetensors").chmod(0o400)
    for name in "README.md", "optimizer.pt", "pytorch_model.bin", "trainer_state.json", "train.py":
        (copy / name).write_text("unrelated")
    write_model(copy / "checkpoint-500", 1)
    (tmp_path / "link").symlink_to("elsewhere/../elsewhere/copy")
    sources = model, f"{model}/", copy, tmp_path / "link", download(hub, model), "org/name"
    assert len({digest(source) for source in sources} - {None}) == 1
    assert all(digest(source) for source in sources)
    labels = {model_label("Llama", Checkpoint(str(source)).sample()) for source in sources}
    assert len(labels) == 1
    assert model_label("Llama", Checkpoint(str(write_model(tmp_path / "tuned", 1))).sample()) not in labels


def test_a_download_folder_without_the_config_has_the_same_digest(tmp_path, hub):
    model = write_model(tmp_path / "model")
    (download(hub, model) / "model.safetensors").unlink()
    (download(tmp_path / "downloads", model) / "config.json").unlink()
    assert digest("org/name", download_dir=str(tmp_path / "downloads")) == digest(model)


def test_any_change_to_weights_or_config_changes_the_digest(tmp_path):
    model = write_model(tmp_path / "model")
    first = digest(model)
    flip_a_byte(model / "model.safetensors")
    second = digest(model)
    (model / "config.json").write_text('{"rope_theta": 5}')
    assert len({first, second, digest(model)} - {None}) == 3


def test_the_index_and_the_load_format_decide_which_files_count(tmp_path):
    model = write_model(tmp_path / "model")
    (model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": "model.safetensors"}}))
    plain = digest(model)
    (model / "consolidated.safetensors").write_text("Mistral's format")
    (model / "weights.pt").write_text("torch's format")
    assert digest(model, load_format="hf") == plain
    assert digest(model) == digest(model, load_format="mistral")
    assert len({plain, digest(model), digest(model, load_format="pt")} - {None}) == 3
    assert digest(model, load_format="dummy") is None


def test_single_files_and_adapters(tmp_path):
    for name, data in ("a", "1"), ("b", "1"), ("c", "2"):
        (tmp_path / f"{name}.gguf").write_text(data)
        (tmp_path / f"{name}-00001-of-00002.gguf").write_text("the first shard")
        (tmp_path / f"{name}-00002-of-00002.gguf").write_text(data)
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_model.safetensors").write_text("weights")
        (tmp_path / name / "adapter_config.json").write_text(data)
    for suffix, load_format in (".gguf", "gguf"), ("-00001-of-00002.gguf", "gguf"), ("", "lora"):
        a, b, c = (digest(tmp_path / f"{name}{suffix}", load_format=load_format) for name in "abc")
        assert a == b != c


def test_missing_files_give_no_digest_and_no_error(tmp_path, hub):
    (tmp_path / "loop").symlink_to("loop")
    for source in tmp_path, tmp_path / "absent", tmp_path / "loop", "org/absent", "s3://bucket/model":
        assert digest(source) is None
        assert model_label("Llama", Checkpoint(str(source)).sample()) == "Llama"


@either_start
@pytest.mark.parametrize("how", ["link", "rename", "rename and write", "away and back"])
@pytest.mark.parametrize("below", ["", "models/llama"])
def test_a_path_that_moves_during_the_load_gives_no_digest(tmp_path, start, how, below):
    write_model(tmp_path / "v1" / below, 1), write_model(tmp_path / "v2" / below, 2)
    current = tmp_path / "current"
    put = current.symlink_to if how == "link" else lambda release: release.rename(current)
    put(tmp_path / "v1")

    def roll_out():
        time.sleep(0.02)
        current.rename(tmp_path / "previous")
        put(tmp_path / "v2")
        if how == "rename and write":
            (current / "deployed").touch()
        if how == "away and back":
            current.rename(tmp_path / "v2")
            put(tmp_path / "previous")

    assert digest(current / below, roll_out, start) is None
    assert digest(current / below, start=start)


@either_start
def test_a_file_that_is_rewritten_or_replaced_during_the_load_gives_no_digest(tmp_path, start):
    model, other = write_model(tmp_path / "model"), write_model(tmp_path / "other", 1)
    assert digest(model, lambda: flip_a_byte(model / "model.safetensors"), start) is None
    assert digest(model, lambda: (other / "model.safetensors").replace(model / "model.safetensors"), start) is None


@either_start
def test_a_file_that_is_removed_during_the_load_does_not_uncover_another(tmp_path, start):
    model = write_model(tmp_path / "model")
    (model / "pytorch_model.bin").write_text("older weights")
    assert digest(model, (model / "model.safetensors").unlink, start) is None


def test_a_file_that_is_rewritten_while_it_is_hashed_gives_no_digest(tmp_path, monkeypatch):
    model, read = write_model(tmp_path / "model"), OpenFile._read_into
    with monkeypatch.context() as patch:
        patch.setattr(OpenFile, "_read_into", lambda *args: (read(*args), flip_a_byte(model / "model.safetensors"))[0])
        assert digest(model) is None
    assert digest(model) == digest(shutil.copytree(model, tmp_path / "copy"))


def test_a_folder_that_is_replaced_after_the_load_keeps_the_loaded_digest(tmp_path, monkeypatch):
    model, replaced, sha256 = write_model(tmp_path / "model"), threading.Event(), OpenFile.sha256
    expected = digest(shutil.copytree(model, tmp_path / "copy"))
    monkeypatch.setattr(OpenFile, "sha256", lambda *args, **kwargs: replaced.wait() and sha256(*args, **kwargs))
    checkpoint = Checkpoint(str(model))
    result = checkpoint.digest(recorded(checkpoint))
    assert not result.done()
    shutil.rmtree(model)
    write_model(model, 1)
    replaced.set()
    assert result.result(30) == expected


def test_chmod_and_busy_folders_during_the_load_do_no_harm(tmp_path):
    model = write_model(tmp_path / "work/model")

    def bustle():
        for folder in tmp_path, model.parent, model:
            (folder / "server.log").touch()
        for path in model / "model.safetensors", model:
            path.chmod(0o750)

    assert digest(model, bustle) == digest(model) is not None


def test_one_busy_folder_does_no_harm_when_only_the_time_is_known(tmp_path):
    model = write_model(tmp_path / "quiet/busy/model")
    assert digest(model, (model.parent / "server.log").touch, timed) == digest(model) is not None


@either_start
def test_a_download_during_the_load_is_recognised(tmp_path, hub, start):
    model = write_model(tmp_path / "model")
    assert digest("org/name", lambda: download(hub, model), start) == digest(model)


@either_start
def test_a_branch_that_moves_during_the_load_matters_unless_the_commit_is_given(tmp_path, hub, start):
    old, new = write_model(tmp_path / "old"), write_model(tmp_path / "new", 1)
    download(hub, old)
    assert digest("org/name", lambda: download(hub, new, COMMITS[1]), start) is None
    assert digest("org/name", revision=COMMITS[0]) == digest(old)
    assert digest("org/name") == digest(new)


def test_a_hub_blob_that_was_overwritten_is_not_taken_for_the_original(tmp_path, hub):
    model = write_model(tmp_path / "model")
    snapshot = download(hub, model)
    assert digest("org/name", lambda: flip_a_byte(snapshot / "model.safetensors")) is None
    assert digest("org/name") not in (None, digest(model))


def test_a_restart_does_not_read_the_files_again(tmp_path, full_reads):
    model = write_model(tmp_path / "model")
    assert digest(model) == digest(model)
    assert full_reads.count("model.safetensors") == 1


def test_processes_that_start_together_read_each_file_once(tmp_path):
    program = """if True:
        import sys, time
        from pathlib import Path
        from kvferry.engines.common.weights.file_hashes import OpenFile
        read = OpenFile._read_into
        OpenFile._read_into = lambda *args: print("read") or time.sleep(0.3) or read(*args)
        print(flush=True), input()
        print(OpenFile(Path(sys.argv[1])).sha256())
    """
    file = write_model(tmp_path / "model") / "model.safetensors"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen([sys.executable, "-c", program, file], **pipes) for _ in range(2)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    words = [word for process in processes for word in process.communicate()[0].split()]
    assert sorted(words) == sorted(["read", *[hashlib.sha256(file.read_bytes()).hexdigest()] * 2])


@pytest.mark.parametrize("fault", ["damaged", "writable by others", "not a folder"])
def test_records_that_cannot_be_trusted_or_kept_only_cost_a_read(tmp_path, hash_records, fault):
    model = write_model(tmp_path / "model")
    expected = digest(model)
    for record in hash_records.iterdir():
        record.write_text(f"{'0' * 64} {('1' if fault == 'damaged' else '0') * 64}\n")
    if fault == "writable by others":
        hash_records.chmod(0o777)
    if fault == "not a folder":
        shutil.rmtree(hash_records)
        hash_records.touch()
    assert digest(model) == expected
