"""A prefix cache for Hugging Face Transformers."""

from kvferry.engines.common import releases

releases.TRANSFORMERS.check()

from kvferry.engines.transformers.prefix_cache import PrefixCache  # noqa: E402

__all__ = ["PrefixCache"]
