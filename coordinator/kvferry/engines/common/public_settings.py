"""An engine's settings in the form that `kvferry status` shows, to say why two servers do not share."""

import re
from collections.abc import Mapping

from kvferry.engines.common.settings import flat_digest
from kvferry.protocol.messages import MAX_SETTINGS

_DEEPEST = 4  # names in a setting's path
_MOST = MAX_SETTINGS - 16  # an adapter adds a few of its own
_PLAIN_VALUE = re.compile(r"'?[\w.+-]{0,40}'?")
# The values of these may be secrets, whatever they look like. An engine passes its free-form tables on to plugins.
_MAY_BE_SECRET = re.compile(
    r"key(?!_value)|token(?!s)|secret|passw|auth|credential|salt|seed|ur[il]|environment|extra|additional", re.I
)


def public_settings(flat: Mapping[str, str]) -> dict[str, str]:
    """What `flatten_settings` gave, without secrets. It differs whenever that does.

    A number or a short word is shown as it is, unless it may be a secret. Any other value becomes a digest, and so do
    the items of a list and whatever is nested deeply.
    """
    for depth in reversed(range(_DEEPEST)):
        shown_name = re.compile(rf"\w*(\.[A-Za-z_]\w*){{0,{depth}}}")
        groups: dict[str, dict[str, str]] = {}
        for path, text in flat.items():
            name = shown_name.match(path)
            groups.setdefault(name[0] if name else path, {})[path] = text
        if len(groups) <= _MOST:
            break
    return {name: _public_value(name, members) for name, members in groups.items()}


def _public_value(name: str, members: dict[str, str]) -> str:
    text = members.get(name) if len(members) == 1 else None
    if text in ("None", "True", "False") or (text and _PLAIN_VALUE.fullmatch(text) and not _MAY_BE_SECRET.search(name)):
        return text
    return f"digest {flat_digest(members)[:8]}"
