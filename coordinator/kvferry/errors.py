"""What kvferry raises, besides `ValueError` for misuse."""


class Unavailable(RuntimeError):
    """The outcome cannot be known, because a rank or the coordinator died or stalled."""


class TimedOut(Unavailable, TimeoutError):
    """A wait reached its deadline. The message names who was waited for."""


class NoCoordinator(TimedOut):
    """Nothing listens at the address. A coordinator that is starting, or has stalled, gives a plain `TimedOut`."""


class DeviceFailed(Unavailable):
    """A worker cannot use its GPU."""


class Refused(Unavailable):
    """The coordinator is up but does not accept this connection, so trying again will not help."""


class OtherProtocol(Refused):
    """The coordinator is of a release that this one cannot work with."""


class BeingReplaced(Unavailable):
    """The coordinator is handing over to a successor, and did nothing. The successor will take the same call."""


class Overloaded(RuntimeError):
    """A stated limit is reached. Nothing was queued."""


class BadRequest(ValueError):
    """A call to the coordinator makes no sense. It changed nothing."""


class ConfigError(ValueError):
    """A config, or a file that it names, cannot be used."""


class AddressInUse(ConfigError):
    """Another coordinator serves this address."""


class UnknownModel(ConfigError):
    """An operator named a model that the coordinator knows nothing of, so nothing was done."""


class StaleHandle(LookupError):
    """What the handle named has expired or was revoked, or its owner has gone."""


class AlreadyRead(LookupError):
    """The handle has had its one reader."""


class DamagedBuffer(RuntimeError):
    """A shared buffer's header is not what its handle says."""


class HandoffFailed(RuntimeError):
    """A publication or a delivery did not complete. No rank still touches its blocks."""


def missing_extra(what: str, package: str, extra: str) -> ConfigError:
    return ConfigError(f'{what} needs {package}, which is not installed; in a checkout, pip install ".[{extra}]"')
