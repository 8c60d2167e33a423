"""Finding and building the class that a config names."""

import pkgutil
from collections.abc import Mapping
from typing import Any, TypeVar

from fusedet.errors import config_section

Part = TypeVar("Part")


def find_class(name: object, base: type[Part]) -> type[Part]:
    """The subclass of `base` at a dotted path.

    Checkpoints hold such paths too, so nothing else may be called through one.
    """
    try:
        found = pkgutil.resolve_name(str(name))
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"the class {name} cannot be imported ({error}). "
            "Correct its path, or put its folder on PYTHONPATH."
        ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise ValueError(f"this model needs a {base.__name__} here, which {name} is not.")
    return found


def build_part(key: str, config: Mapping[str, Any], base: type[Part], **given: Any) -> Part:
    """Calls the class under `_target_` with the config's other keys and with `given`."""
    with config_section(key):
        settings = dict(config)
        return find_class(settings.pop("_target_", None), base)(**given, **settings)
