"""Secrets that come from the environment, or from a file that the environment names."""

import os
from pathlib import Path

from kvferry.errors import ConfigError


def read_secret(variable: str) -> str | None:
    """The value of `variable`, or the contents of the file that `variable` + "_FILE" names. None if neither is set.

    White space around the value is dropped. Editors and `echo` end a file with a newline, and Kubernetes keeps that
    newline when it puts a secret into a variable.
    """
    file_variable = f"{variable}_FILE"
    value, path = (os.environ.get(name, "").strip() for name in (variable, file_variable))
    if not path:
        return value or None
    if value:
        raise ConfigError(f"both {variable} and {file_variable} are set; unset one of them")
    # The messages leave out the path, in case the secret itself was put there by mistake.
    file = f"the file that {file_variable} names"
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").strip().splitlines()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    if len(lines) != 1:
        raise ConfigError(f"{file} has {len(lines)} lines; it must hold the value alone, on one line")
    return lines[0]
