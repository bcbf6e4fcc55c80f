"""An SGLang plugin that records the state of the model's files just before they are loaded.

The back end is built after the load, and compares the files with this record. It also works without the plugin, but
must then treat a `chmod` or a busy folder during start-up as a change of weights.
"""

import sys
from typing import Any

from kvferry.engines.common import releases

_SCHEDULER_MODULE = "sglang.srt.managers.scheduler"


def register() -> None:
    """The entry point, which SGLang calls in each of its processes."""
    # Hooking the scheduler would import it, which must not happen early in the processes that do not run one.
    if _SCHEDULER_MODULE in sys.modules and releases.SGLANG.has(sys.modules["sglang"].__version__):
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        HookRegistry.register(f"{_SCHEDULER_MODULE}.Scheduler.init_model_worker", _record, HookType.BEFORE)


def _record(scheduler: Any) -> None:
    from sglang.srt.runtime_context import get_memory

    if get_memory().hicache_storage_backend == "dynamic":
        from kvferry.engines.sglang.server import record_load_start

        record_load_start(scheduler)
