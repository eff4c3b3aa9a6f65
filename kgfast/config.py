"""Hyperparameters ("settings"): frozen dataclasses whose fields pydantic validates.

The schemas use pydantic-core, pydantic's validation engine, directly. Importing pydantic's model
layer would add about 0.1 s to every command.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import Field, dataclass, field, fields, replace
from functools import cache
from typing import Any, Literal, NamedTuple, Self

from pydantic_core import CoreSchema, SchemaValidator, ValidationError, core_schema

from kgfast.errors import KgfastError, create_choice_error

_TYPE_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


class SearchRange(NamedTuple):
    """The interval that hyperparameter search samples around a setting's value `x`.

    Attributes:
        kind: "factor" for [x / width, x * width], or "offset" for [x - width, x + width].
    """

    kind: Literal["factor", "offset"]
    width: float


PROBABILITY_RANGE = SearchRange("offset", 0.25)


def define_setting(
    default: Any,
    ge: float = 0,
    lt: float = 1e15,
    choices: Collection[Any] = (),
    search: SearchRange | None = None,
) -> Any:
    """Defines a field of a `BaseSettings` dataclass.

    Args:
        default: the default value, whose type (bool, int, float or str) is the field's.
        ge, lt: a number's inclusive lower bound and exclusive upper bound.
        choices: the allowed values, if only a few are.
        search: the range in which `tune` varies the setting. By default it stays fixed.

    Returns:
        A `dataclasses.field`.
    """
    metadata = {"ge": ge, "lt": lt, "choices": choices, "search": search}
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class BaseSettings:
    """The base of every model's settings. Construction converts and validates each field."""

    def __post_init__(self) -> None:
        settings_class: type = type(self)
        try:
            vars(self).update(_create_validator(settings_class).validate_python(vars(self)))
        except ValidationError as error:
            raise _create_setting_error(self, error) from None

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Returns the settings that `dataclasses.asdict` turned into `values`.

        Raises:
            KgfastError: naming the first key that is unknown or has an invalid value.
        """
        for name, value in values.items():
            if not isinstance(value, str | int | float):
                raise KgfastError(f"{name} must be a number, a string or a boolean.")
        return cls().apply_overrides(values)

    def apply_overrides(self, overrides: Mapping[str, Any]) -> Self:
        """Returns a copy with `overrides`, whose values may be strings from a command line."""
        definitions = {definition.name: definition for definition in fields(self)}
        # Parsing every value from text rejects a boolean where a number is expected.
        texts: dict[str, Any] = {}
        for name, value in overrides.items():
            if name not in definitions:
                raise create_choice_error("setting", name, definitions)
            definition = definitions[name]
            is_free_text = type(definition.default) is str and not definition.metadata.get(
                "choices"
            )
            texts[name] = str(value) if is_free_text else str(value).strip().lower()
        return replace(self, **texts)

    @property
    def unused_names(self) -> tuple[str, ...]:
        """The settings that have no effect, given the values of the others."""
        return ()


@dataclass(frozen=True)
class GradientSettings(BaseSettings):
    """The settings of the gradient trainer. docs/training.md describes each one."""

    dim: int = define_setting(200, ge=1, lt=65536, search=SearchRange("factor", 2))
    epochs: int = define_setting(50, ge=1)
    batch_size: int = define_setting(256, ge=1, search=SearchRange("factor", 2))
    tails_per_row: int = define_setting(1, ge=1)
    optimizer: str = define_setting("sgd", choices=("sgd", "adagrad", "adam", "adamw"))
    lr: float = define_setting(0.1, ge=1e-12, search=SearchRange("factor", 4))
    schedule: str = define_setting("constant", choices=("constant", "linear"))
    weight_decay: float = define_setting(0.0)
    label_smoothing: float = define_setting(0.0, lt=1, search=PROBABILITY_RANGE)
    samples: float = define_setting(0.0)
    shared_negatives: int = define_setting(0, lt=2**24)
    batches_per_step: int = define_setting(1, ge=1, lt=1025)
    row_lr: float = define_setting(0.3, ge=1e-12, search=SearchRange("factor", 3))
    fast_products: bool = define_setting(True)
    relation_weight: float = define_setting(1.0, search=SearchRange("factor", 4))
    relation_share: float = define_setting(1.0, ge=1e-6, lt=1.000001)
    validate_every: int = define_setting(1, ge=1)
    valid_triples: int = define_setting(5000, ge=1)
    patience: int = define_setting(0)

    @property
    def scores_all_entities(self) -> bool:
        """If true, `batch_size` counts queries for a softmax loss. If false, it counts triples."""
        return True

    @property
    def max_epoch_size(self) -> int | None:
        """If `batch_size` counts triples, the number that an epoch samples. None takes them all."""
        return None

    @property
    def unused_names(self) -> tuple[str, ...]:
        """The settings that have no effect, given the values of the others."""
        return () if self.shared_negatives else ("row_lr",)


def _create_schema(definition: Field[Any]) -> CoreSchema:
    value_type, metadata = type(definition.default), definition.metadata
    ge, lt = metadata.get("ge", -(2**62)), metadata.get("lt", 2**62)
    schemas: dict[type, CoreSchema] = {
        bool: core_schema.bool_schema(),
        int: core_schema.int_schema(ge=math.ceil(ge), lt=math.ceil(lt)),
        float: core_schema.float_schema(ge=ge, lt=lt, allow_inf_nan=False),
        str: core_schema.str_schema(),
    }
    schema = schemas.get(value_type, core_schema.any_schema())
    if choices := metadata.get("choices"):
        return core_schema.chain_schema([schema, core_schema.literal_schema(list(choices))])
    return schema


@cache
def _create_validator(settings_class: type[BaseSettings]) -> SchemaValidator:
    schemas = {
        definition.name: core_schema.typed_dict_field(_create_schema(definition))
        for definition in fields(settings_class)
    }
    return SchemaValidator(core_schema.typed_dict_schema(schemas))


def _create_setting_error(settings: BaseSettings, error: ValidationError) -> KgfastError:
    """Rewords pydantic's first error as one sentence that names the setting and its value."""
    details = error.errors()[0]
    name, value = str(details["loc"][0]), details["input"]
    definition = settings.__dataclass_fields__[name]
    if details["type"] == "literal_error":
        return create_choice_error(name, str(value), map(str, definition.metadata["choices"]))
    if details["type"] in ("greater_than_equal", "less_than"):
        ((operator, bound),) = details["ctx"].items()
        relation = "at least" if operator == "ge" else "below"
        return KgfastError(f"{name} must be {relation} {bound:.10g}, not {value}.")
    return KgfastError(f"{name} must be {_TYPE_NAMES[type(definition.default)]}, not {value!r}.")
