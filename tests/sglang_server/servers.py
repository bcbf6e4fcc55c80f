"""Starts real SGLang servers on a CPU, and talks to them over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import requests
from prometheus_client.parser import text_string_to_metric_families

SERVE = Path(__file__).with_name("serve.py")
PAGE = 16
ADMIN_KEY = "test"  # SGLang attaches a back end only for an administrator.
START_TIMEOUT = 400  # seconds; the first start also compiles SGLang's hash
ENVIRONMENT = {
    "SGLANG_HOST_IP": "127.0.0.1",  # Without it, SGLang finds its address by opening a socket towards a public one.
    "SGLANG_USE_CPU_ENGINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "TORCHDYNAMO_DISABLE": "1",
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "OMP_NUM_THREADS": "1",
}
ARGUMENTS = f"""
    --device cpu --dtype float32 --attention-backend torch_native --grammar-backend none --disable-overlap-schedule
    --host 127.0.0.1 --skip-tokenizer-init --skip-server-warmup --sleep-on-idle --admin-api-key {ADMIN_KEY}
    --page-size {PAGE} --max-total-tokens 4096 --mem-fraction-static 0.6
    --enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout layer_first
    --hicache-write-policy write_through --hicache-storage-prefetch-policy wait_complete
""".split()


def extra_config(address):
    names = {"backend_name": "kvferry", "module_path": "kvferry.engines.sglang", "class_name": "KVFerryStorage"}
    coordinator = {"address": address, "autostart": False}
    return json.dumps(names | {"interface_v1": 1, "prefetch_threshold": PAGE, "coordinator": coordinator})


class Reply(NamedTuple):
    tokens: list[int]
    cached: int  # how many tokens of the prompt were not computed


class Server:
    """With no `address`, the server starts without kvferry."""

    def __init__(self, model, log, address=None, arguments=(), ranks=1, program=SERVE):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self._url, self._log = f"http://127.0.0.1:{port}", log
        self._session = requests.Session()
        self._session.trust_env = False  # A proxy must not get these requests.
        self._session.headers["Authorization"] = f"Bearer {ADMIN_KEY}"
        command = [sys.executable, program, "--model-path", model, "--port", str(port)]
        if address:
            command += ["--hicache-storage-backend", "dynamic"]
            command += ["--hicache-storage-backend-extra-config", extra_config(address)]
        binding = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join("0" * ranks)}  # Or it wants a NUMA node for each rank.
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*command, *ARGUMENTS, "--tp-size", str(ranks), *arguments],
                env=os.environ | ENVIRONMENT | binding,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def __enter__(self):
        deadline = time.monotonic() + START_TIMEOUT
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(requests.RequestException):
                if self._session.get(f"{self._url}/model_info", timeout=10).ok:
                    return self
            time.sleep(0.2)
        self.__exit__()
        raise RuntimeError("SGLang did not start")

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        print(self._log.read_text()[-6000:])

    def call(self, path, method="POST", succeeds=True, **body):
        response = self._session.request(method, f"{self._url}/{path}", json=body, timeout=120)
        assert response.ok == succeeds, response.text
        return response

    def generate(self, prompt, count=8, **options):
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        reply = self.call("generate", input_ids=prompt, sampling_params=sampling, **options).json()
        return Reply(reply["output_ids"], reply["meta_info"]["cached_tokens"])

    def metric(self, name):
        families = text_string_to_metric_families(self.call("metrics", "GET").text)
        return sum(sample.value for family in families for sample in family.samples if sample.name == name)

    def flush(self):
        """Wait until SGLang has stored what it is going to, then empty its own cache."""
        self.call("flush_cache?timeout=60")

    def attach(self, address):
        backend = {"hicache_storage_backend_extra_config_json": extra_config(address)}
        self.call("hicache/storage-backend", "PUT", hicache_storage_backend="dynamic", **backend)

    def detach(self):
        self.call("hicache/storage-backend", "DELETE")
