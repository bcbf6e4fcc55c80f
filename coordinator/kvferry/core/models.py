"""The models that the coordinator has served: the names that operators know them by, and which are paused."""

from collections import OrderedDict
from collections.abc import Iterable

from kvferry.errors import UnknownModel

_MAX_MODELS = 4096
_MAX_NAMES = 64  # For one model. Servers that run copies of it in many folders each bring another.
_NAMES_IN_A_MESSAGE = 10


class Models:
    def __init__(self) -> None:
        self.paused: dict[str | None, bool] = {None: False}  # By model. None stands for all that are not listed.
        self._aliases: OrderedDict[str, list[str]] = OrderedDict()  # By model, the last one to be joined at the end.

    def is_paused(self, model: str) -> bool:
        return self.paused.get(model, self.paused[None])

    def set_paused(self, model: str | None, paused: bool) -> None:
        self.paused = {None: paused} if model is None else self.paused | {model: paused}

    def remember(self, model: str, aliases: Iterable[str]) -> None:
        """The names outlast the replica that brought them, because its entries do."""
        names = [alias for alias in (*aliases, *self._aliases.pop(model, ())) if alias and alias != model]
        self._aliases[model] = list(dict.fromkeys(names))[:_MAX_NAMES]
        if len(self._aliases) > _MAX_MODELS:
            self._aliases.popitem(last=False)

    def aliases_of(self, model: str) -> list[str]:
        return self._aliases.get(model, [])

    def resolve(self, name: str) -> list[str]:
        """The models that go by this name. A shell's completion adds a slash to a folder, so that is ignored."""
        wanted = name.rstrip("/")
        return [
            model
            for model, aliases in self._aliases.items()
            if wanted in [known.rstrip("/") for known in (model, *aliases)]
        ]

    def unknown(self, name: str) -> UnknownModel:
        latest = [*reversed(self._aliases.items())][:_NAMES_IN_A_MESSAGE]
        known = "; ".join(" or ".join(map(repr, (model, *aliases[:3]))) for model, aliases in latest)
        mend = f"the coordinator knows {known}" if known else "no engine has joined this coordinator"
        return UnknownModel(f"no model is named {name!r}, so nothing was done; {mend}")
