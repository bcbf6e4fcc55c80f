"""`PrefixCache`: makes `model.generate` load the start of its prompt, and store what it computes.

It acts on the forward passes that `generate` makes, because every default and option has been resolved by then. The
first pass gets a filled cache and only the rest of its tokens. A call with any input that is not understood is left
as it was.

Nothing tells the cache when the weights are changed. So it reads all of them just before it uses a hit and just before
it stores new blocks, and only a sample of them otherwise.
"""

import logging
import threading
from collections import Counter
from dataclasses import dataclass, field
from functools import partial, wraps
from types import MethodType
from typing import Any

import torch

from kvferry.config import Config
from kvferry.engines.transformers.checks import Uncacheable, check_model, check_prefill, check_step
from kvferry.engines.transformers.identity import Identity, model_names
from kvferry.engines.transformers.staging import Staging, fill, kv_format, kv_of
from kvferry.errors import ConfigError, Unavailable
from kvferry.protocol.keys import Keys

log = logging.getLogger(__name__)


@dataclass
class _Call:
    """One call of `generate`."""

    salt: str | None
    thread: int = field(default_factory=threading.get_ident)
    hook: Any = None
    cache: Any = None
    settings: str = ""  # digests of the model when the call began
    weights: str = ""
    disturbed: bool = False  # whether another thread has changed how the model computes, for a while
    fed: list[tuple[int, torch.Tensor]] = field(default_factory=list)  # tokens, each run with its first position

    def tokens(self) -> list[int]:
        """The tokens whose KV is in the cache. Speculative decoding feeds some that it later takes back."""
        tokens: list[int] = []
        for position, run in self.fed:
            tokens[position:] = run.tolist()
        return tokens[: self.cache.get_seq_length()]


class PrefixCache:
    """From now until `close`, `model.generate` shares prefixes through the coordinator, which is started if need be.

    While there is no coordinator, it computes as usual. `generate` also takes `cache_salt`: calls share entries only if
    theirs are equal. Any thread may call it. Raises `ConfigError` for a model that cannot be served.
    """

    def __init__(self, model: Any, config: Config | None = None) -> None:
        self.prompt_tokens = 0  # in the calls that used the cache
        self.hit_tokens = 0
        self.faulted_calls = 0  # those that computed because a lookup had no answer, or a load fell short
        self.bypassed: Counter[str] = Counter()  # the other calls, by reason
        self._model = model = model.get_base_model() if hasattr(model, "get_base_model") else model  # under PEFT
        self._config = config or Config()
        name = model.name_or_path or type(model).__name__
        self._identity = Identity(model)
        self._lock = threading.Lock()
        if "generate" in vars(model):
            raise ConfigError(f"{name} already has a PrefixCache or a custom generate; close or remove that one")
        try:
            self._names = model_names(model)
            self._checked_settings = {self._identity.settings()}
            sample = check_model(model)
        except Uncacheable as reason:
            raise ConfigError(f"kvferry cannot serve {name}: {reason}") from None
        self._staging = Staging(self._config, self._names, sample)
        self._announced: tuple[object, ...] = ()  # what the coordinator was last told of
        self._open = True

        @wraps(type(model).generate)
        def generate(owner: Any, *args: Any, cache_salt: str | None = None, **kwargs: Any) -> Any:
            plain = partial(type(owner).generate, owner, *args, **kwargs)
            return self._generate(plain, _Call(cache_salt)) if owner is model else plain()  # It may be a deep copy.

        model.generate = MethodType(generate, model)

    @property
    def connected(self) -> bool:
        """Whether the coordinator answers."""
        return self._staging.cache.client.connected

    def close(self) -> None:
        """Give the model its own `generate` back. What was stored stays cached."""
        with self._lock:
            if self._open:
                self._open = False
                del self._model.generate
                self._staging.cache.close()

    def __enter__(self) -> "PrefixCache":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, generate: "partial[Any]", call: _Call) -> Any:
        if generate.keywords.get("custom_generate"):  # It may edit the KV.
            self._bypass("a custom generate")
            return generate()
        call.hook = self._model.register_forward_pre_hook(partial(self._before_forward, call), with_kwargs=True)
        with call.hook:
            output = generate()
        if call.fed:
            with self._lock, torch.no_grad():
                self._store(call)
        return output

    def _before_forward(self, call: _Call, _: object, args: Any, inputs: Any = None) -> Any:
        if threading.get_ident() != call.thread:  # Torch omits `inputs` if the hook has just been removed.
            # Transformers writes this input into the config, which all threads share, for the length of the pass.
            call.disturbed |= bool(inputs) and inputs.get("is_causal") is not None
            return None
        try:
            if not call.fed:
                with self._lock:
                    return args, self._prefill(call, inputs)
            if inputs.get("cache") is call.cache:
                check_step(inputs)
                call.fed.append((call.cache.get_seq_length(), inputs["input_ids"][0]))
        except Uncacheable as reason:
            call.hook.remove()
            call.fed.clear()
            self._bypass(str(reason))
        return None

    def _prefill(self, call: _Call, inputs: dict[str, Any]) -> dict[str, Any]:
        if not self._open:
            raise Uncacheable("a closed PrefixCache")
        check_prefill(inputs, len(self._staging.format) // 2)
        call.settings, call.weights = self._identity.settings(), self._identity.weights(exact=False)
        if call.settings not in self._checked_settings:
            check_model(self._model)
            self._checked_settings.add(call.settings)
        prompt = inputs["input_ids"]
        call.cache = inputs["cache"]
        call.fed.append((0, prompt[0]))
        if len(prompt) > 1:  # Only the prompt is stored, because the rows diverge after it and beams change places.
            call.hook.remove()
        kv = self._load(call, prompt[0, : -inputs["logits_to_keep"]])
        hit = kv[0].shape[1] if kv else 0
        self.prompt_tokens += prompt.shape[1]
        self.hit_tokens += hit
        if not hit:
            return inputs
        fill(call.cache, kv, len(prompt))
        by_token = [name for name in ("input_ids", "position_ids") if inputs.get(name) is not None]
        return inputs | {name: inputs[name][:, hit:] for name in by_token}

    def _load(self, call: _Call, tokens: torch.Tensor) -> list[torch.Tensor]:
        """The KV of the cached start of `tokens`, or an empty list."""
        try:
            keys = self._find_hit(call, tokens)
            kv = self._staging.load(keys) if keys else []
        except Unavailable:
            self.faulted_calls += 1
            return []
        if kv and kv[0].shape[1] < len(keys) * self._staging.block_tokens:
            self.faulted_calls += 1
        return kv

    def _find_hit(self, call: _Call, tokens: torch.Tensor) -> Keys:
        """The keys of the leading blocks that are cached for the weights as they are now."""
        keys, cached = self._lookup(call, tokens)
        if cached and (weights := self._identity.weights(exact=True)) != call.weights:
            call.weights = weights
            keys, cached = self._lookup(call, tokens)
        return keys[:cached]

    def _lookup(self, call: _Call, tokens: Any) -> tuple[Keys, int]:
        client = self._staging.cache.client
        if self._announced != (announcing := (client, call.settings, call.weights)):
            client.set_identity(self._identity.public_settings() | {"weights": f"memory:{call.weights}"})
            self._announced = announcing
        keys = client.keys(tokens, adapter=f"transformers {call.settings} {call.weights}", salt=call.salt)
        return keys, self._staging.cache.lookup(keys)

    def _store(self, call: _Call) -> None:
        if not self._open or call.disturbed or not self.connected:
            return
        kv = kv_of(call.cache)
        try:
            if kv_format(kv) != self._staging.format:  # The model has been cast or moved, or runs under autocast.
                old, self._staging = self._staging, Staging(self._config, self._names, kv)
                old.cache.close()
            keys, cached = self._lookup(call, call.tokens())
            if cached < len(keys) and self._is_unchanged_since(call):
                self._staging.store(keys, kv, cached)
        except (Uncacheable, Unavailable, ConfigError) as error:
            log.warning("not storing this call's KV: %s", error)

    def _is_unchanged_since(self, call: _Call) -> bool:
        return self._identity.settings() == call.settings and self._identity.weights(exact=True) == call.weights

    def _bypass(self, reason: str) -> None:
        if reason not in self.bypassed:
            log.warning("kvferry leaves calls uncached when they involve %s", reason)
        self.bypassed[reason] += 1
