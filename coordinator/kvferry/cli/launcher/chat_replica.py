"""The process of one replica in the run on a real model."""

import hashlib
import logging
import time
from functools import partial
from typing import Any

import torch
import transformers

from kvferry.cli.launcher.chat import Answer, Question, document
from kvferry.config import Config
from kvferry.engines.transformers import PrefixCache
from kvferry.engines.transformers.staging import kv_of
from kvferry.errors import ConfigError
from kvferry.manager.child import Parent

_ANSWER_TOKENS = 24
_SHORTEST_LINE = 10  # tokens, in any tokenizer


class _Stopwatch:
    """A streamer that notes when it is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter() - self.started)

    def end(self) -> None:
        pass


def main(parent: Parent) -> None:
    logging.basicConfig(format="kvferry replica: %(message)s")
    config = Config.from_builtins(parent.receive(Any))
    tokenizer, model = _load(config)
    plain = model.generate
    with PrefixCache(model, config) as cache:
        parent.answer()
        while True:
            question: Question = parent.receive(Question)
            prompt = _prompt(tokenizer, question, config.workload.document_tokens)
            limit = getattr(model.config, "max_position_embeddings", None)
            if limit and len(prompt) + _ANSWER_TOKENS > limit:
                raise ConfigError(f"{config.model.name} takes {limit} tokens in all; lower workload.document_tokens")
            tokens, hits_before = torch.tensor([prompt], device=model.device), cache.hit_tokens
            output = (model.generate if question.cached else plain)(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=_ANSWER_TOKENS,
                do_sample=False,
                return_dict_in_generate=True,
                streamer=(stopwatch := _Stopwatch()),
            )
            new = output.sequences[0, len(prompt) :].tolist()
            text = tokenizer.decode(new, skip_special_tokens=True)
            blocks = _digest_blocks(kv_of(output.cache), len(prompt), config.model.block_tokens)
            parent.answer(Answer(prompt, new, text, stopwatch.times[1], cache.hit_tokens - hits_before, *blocks))


def _load(config: Config) -> tuple[Any, Any]:
    name, kind = config.model.name, config.device.kind
    if kind == "cuda" and not torch.cuda.is_available():
        raise ConfigError('device.kind is "cuda" but torch finds no GPU; set it to "auto"')
    library: Any = transformers
    library.logging.disable_progress_bar()
    try:
        tokenizer = library.AutoTokenizer.from_pretrained(name)
        model = library.AutoModelForCausalLM.from_pretrained(name, dtype=config.model.dtype)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot load model.name {name!r}: {error}") from None
    return tokenizer, model.to("cuda" if kind != "cpu" and torch.cuda.is_available() else "cpu")


def _prompt(tokenizer: Any, question: Question, length: int) -> list[int]:
    encode = partial(tokenizer.encode, add_special_tokens=False, verbose=False)
    log = tokenizer.decode(encode(document(question.seed, length // _SHORTEST_LINE + 1))[:length])
    text = f"{log}\n\n{question.text}"
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    return list(encode(text))


def _digest_blocks(kv: list[torch.Tensor], tokens: int, block_tokens: int) -> tuple[int, list[bytes]]:
    """The bytes in a block, and a digest of each whole one."""
    size, digests = 0, []
    for end in range(block_tokens, tokens + 1, block_tokens):
        block = torch.cat([tensor[:, end - block_tokens : end].flatten().view(torch.uint8) for tensor in kv])
        size = len(block)
        digests.append(hashlib.sha256(block.cpu().numpy().data).digest())
    return size, digests
