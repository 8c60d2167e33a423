"""Declaring, checking and overriding settings."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from fusedet.errors import config_section

Fraction = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Settings(BaseModel):
    """An immutable group of keyword settings that refuses unknown names and bad values."""

    model_config = ConfigDict(extra="forbid", frozen=True, ser_json_inf_nan="constants")

    def replaced(self, changes: Mapping[str, Any]) -> Self:
        """A copy with values of the program's own, by their dotted keys. They are not checked."""
        update: dict[str, Any] = {}
        for key, value in changes.items():
            name, _, rest = key.partition(".")
            if rest:
                section = update.get(name, getattr(self, name))
                change = (
                    section.replaced
                    if isinstance(section, Settings)
                    else partial(with_overrides, section)
                )
                value = change({rest: value})
            update[name] = value
        return self.model_copy(update=update)


SettingsType = TypeVar("SettingsType", bound=Settings)


def checked(settings: type[SettingsType], values: Mapping[str, Any], key: str = "") -> SettingsType:
    """Builds `settings` from `values`, or raises a `UserError` that names the key below `key`."""
    with config_section(key):
        return settings(**values)


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a nested config, with values replaced by their dotted keys."""
    result = dict(config)
    for key, value in overrides.items():
        head, _, rest = key.partition(".")
        result[head] = with_overrides(result.get(head) or {}, {rest: value}) if rest else value
    return result


def value_at(config: Any, key: str) -> Any:
    """The value under a dotted key of nested settings or mappings, or None."""
    for name in key.split("."):
        section = dict(config) if isinstance(config, Settings | Mapping) else {}
        config = section.get(name)
    return config
