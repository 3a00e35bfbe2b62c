"""Resolves the name of a built-in or external component, such as an attack, to its class, and builds instances.

A name is a key of the component's table of built-ins, `file.py:Class` or `package.module.Class`. The last two forms run
the code that they name, so check a name that comes from a stored file with `Registry.requires_import` first.
"""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, cast

from certlight.errors import InputError, make_unknown_name_error
from certlight.utils.importing import import_object, is_import_path

_KEYWORD_KINDS = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Registry[T]:
    """The classes of one type of component.

    Args:
        component: The type of component, as error messages call it, such as "attack".
        base_class: The class, or tuple of classes, from which every component must derive.
        built_ins: The built-in classes by name.
        name_key: The key of a mapping that holds the name.
    """

    component: str
    base_class: type | tuple[type, ...]
    built_ins: Mapping[str, type[T]]
    name_key: str = "name"

    def requires_import(self, name: str) -> bool:
        """Return whether resolving `name` would import external code. This imports nothing."""
        return name not in self.built_ins and is_import_path(name)

    def resolve_class(self, name: str) -> type[T]:
        """Return the class that `name` refers to, and import it if it is external."""
        if name in self.built_ins:
            return self.built_ins[name]
        if not is_import_path(name):
            error = make_unknown_name_error(self.component, name, self.built_ins)
            raise InputError(f"{error} Name your own class as file.py:Class or package.module.Class.")
        cls = import_object(name)
        if not (isinstance(cls, type) and issubclass(cls, self.base_class)):
            raise InputError(
                f"The {self.component} '{name}' must be a subclass of {self._format_base_class()}; got {cls!r}."
            )
        if inspect.isabstract(cls):
            method_names = ", ".join(sorted(cls.__abstractmethods__))  # type: ignore[attr-defined]
            raise InputError(f"The {self.component} '{name}' must implement the abstract methods {method_names}.")
        result_name = getattr(cls, self.name_key, None)
        if self.built_ins.get(str(result_name), cls) is not cls:
            raise InputError(
                f"The {self.component} '{name}' must not have the `{self.name_key}` of a built-in one, under which its "
                f"results would be reported; got '{result_name}'. Set the class attribute `{self.name_key}`."
            )
        return cast(type[T], cls)

    def parse_spec(self, spec: str | Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
        """Split a name, or a mapping such as `{name: pgd, steps: 10}`, into name and options. This imports nothing."""
        if isinstance(spec, str):
            return spec, {}
        if not isinstance(spec, Mapping):
            raise InputError(
                f"Each {self.component} must be a name, a mapping or an instance of {self._format_base_class()}; "
                f"got {spec!r}."
            )
        options = dict(spec)
        name = options.pop(self.name_key, None)
        if not isinstance(name, str):
            raise InputError(f"The {self.component} needs a string under the key '{self.name_key}'; got {dict(spec)}.")
        return name, options

    def validate_options(self, name: str, options: Collection[str], supplied_keys: Collection[str] = ()) -> None:
        """Check that the class `name` accepts each key of `options`, and that no required argument is missing.

        `supplied_keys` are the constructor parameters that the caller passes itself, such as a defense's `network`.
        """
        all_parameters = inspect.signature(self.resolve_class(name)).parameters.values()
        accepts_any_key = any(parameter.kind is inspect.Parameter.VAR_KEYWORD for parameter in all_parameters)
        parameters = {
            parameter.name: parameter
            for parameter in all_parameters
            if parameter.kind in _KEYWORD_KINDS and parameter.name not in supplied_keys
        }
        for key in options:
            if key in parameters or (accepts_any_key and key not in supplied_keys):
                continue
            if not parameters:
                raise InputError(f"The {self.component} {name} has no settings; got '{key}'.")
            raise make_unknown_name_error(f"key of the {self.component} {name}:", key, parameters)
        for key, parameter in parameters.items():
            if parameter.default is inspect.Parameter.empty and key not in options:
                raise InputError(f"The {self.component} {name} needs a value for '{key}'.")

    def build_instance(self, spec: str | Mapping[str, Any] | T, **supplied_arguments: Any) -> T:
        """Build a component from a name or a mapping of its name and options. An instance is returned as it is.

        `supplied_arguments` are passed to the constructor in addition to the options.
        """
        if isinstance(spec, self.base_class):
            return cast(T, spec)
        name, options = self.parse_spec(cast(str | Mapping[str, Any], spec))
        self.validate_options(name, options, supplied_arguments)
        return self.resolve_class(name)(**supplied_arguments, **options)

    def _format_base_class(self) -> str:
        base_classes = self.base_class if isinstance(self.base_class, tuple) else (self.base_class,)
        return " or ".join(cls.__name__ for cls in base_classes)
