"""Formats the attributes in a layer's repr."""


def format_attributes(layer: object, *names: str) -> str:
    """`name=value` for each of `names` whose value is not None."""
    values = {name: getattr(layer, name) for name in names}
    return ", ".join(f"{name}={value!r}" for name, value in values.items() if value is not None)
