"""What hatchling adds to a wheel, and must leave out of an editable install, which it would shadow."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "standard":
            build_data["force_include"]["flatworld.py"] = "__init__.py"
            for name in ("__init__.pyi", "py.typed"):
                build_data["force_include"][f"support/package/editable/flatworld/{name}"] = name
