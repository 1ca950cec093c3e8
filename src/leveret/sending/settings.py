"""The options that services and clients share."""

from dataclasses import dataclass

from leveret import codec, limits
from leveret.errors import UsageError, check_count
from leveret.keys import check_name
from leveret.topology import ExchangeNames


@dataclass(frozen=True)
class Settings:
    name: str
    names: ExchangeNames
    format: codec.Format
    max_body_size: int
    declare: bool

    def __post_init__(self) -> None:
        check_name("name", self.name, limits.SERVICE_NAME_BYTES)
        if not isinstance(self.names, ExchangeNames):
            raise UsageError(f"names must be an ExchangeNames(...), not {self.names!r}")
        codec.content_type_of(self.format)
        check_count("max_body_size", self.max_body_size)
