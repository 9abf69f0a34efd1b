"""The code that a user plugs into a run: a network, an algorithm, a bonus, callbacks and so on.

A checkpoint holds no code, so the user gives the same code again to resume a run or to load its
policy. This module gathers that code in a `UserCode`, imports what is named as `module:Name`, and
refuses arguments of the wrong type before a run starts.

Five arguments of `train` are called *components*: `reward`, `loss` (an extra loss), `transform` (a
TorchRL transform), `sampler` (which chooses each episode's level), and `parts` (a dataclass of
replacements for pieces of PPO, such as its collector).
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from torchgrid.errors import InputError
from torchgrid.evaluation.transforms import check_transform, frozen_copy
from torchgrid.games import registry
from torchgrid.trainers.algorithm import Algorithm
from torchgrid.trainers.bonuses.bonus import Bonus
from torchgrid.trainers.config import algorithms
from torchgrid.trainers.config import bonuses as bonus_table
from torchgrid.trainers.config.values import parse_list
from torchgrid.trainers.run_files import MetricsRow
from torchgrid.validation import suggestion

Callback = Callable[[MetricsRow, Any], object]
"""A function of an update's metrics and the policy. It ends the run by returning True."""

UserNetwork = nn.Module | Callable[..., nn.Module] | str
"""A network, a class or function that makes one, or the `module:Name` of either."""

UserBonuses = type[Bonus] | str | Sequence[type[Bonus] | str]
"""One or several bonuses, each a class, the `module:Name` of one, or a built-in bonus's name."""

_COMPONENT_NAMES = ("parts", "reward", "loss", "sampler", "transform")
_EXPECTED_TYPES = {
    "reward": "a function of a Rollout, or a class that makes one",
    "loss": "a function of a minibatch's Samples, or a class that makes one",
    "sampler": "an object with a method sample(rows), or its class",
    "transform": "a TorchRL Transform, or a function that makes one",
    "parts": "a ppo.Parts, as in ppo.Parts(collector=Mine)",
    "callbacks": "a list of functions of a row of metrics and the policy",
}


@dataclass(frozen=True)
class UserCode:
    """All the code that a user gave to one call of `train`. By default there is none.

    Attributes:
        network: The user's network, or what makes it.
        algorithm: The user's subclass of `Algorithm`.
        bonuses: The user's subclasses of `Bonus`, by name.
        components: Those of the arguments `parts`, `reward`, `loss`, `sampler` and `transform`
            that the user gave, by name.
        callbacks: The functions to call after each update.
        series: An id that all runs of one call of `train_seeds` or of the hyperparameter `sweep`
            share. A report that compares runs knows by it that they had the same code.
        as_given: The code as the user gave it, if `train_seeds` or `sweep` has since wrapped or
            added to it. The run's `record.json` then describes `as_given`, not the wrapped code.
    """

    network: UserNetwork | None = None
    algorithm: type[Algorithm] | None = None
    components: dict[str, Any] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()
    series: str | None = None
    as_given: "UserCode | None" = None
    bonuses: dict[str, type[Bonus]] = field(default_factory=dict)

    @classmethod
    def from_arguments(
        cls, network: Any = None, algo: Any = None, callbacks: Any = (), **components: Any
    ) -> "UserCode":
        """Check the arguments of `train` that are code, and import each `module:Name`.

        Raises:
            InputError: An argument has the wrong type, or can't be imported.
            TypeError: `train` has no argument of such a name.
        """
        for name in components:
            if name not in _COMPONENT_NAMES:
                hint = suggestion(name, [*_COMPONENT_NAMES, "bonus", "recipe"])
                raise TypeError(f"train() has no argument {name!r}.{hint}")
        components = {
            name: components[name] for name in _COMPONENT_NAMES if components.get(name) is not None
        }
        for name, component in components.items():
            _check_component(name, component)
        # A `Parts` that replaces nothing counts as not given.
        if "parts" in components and not _find_replaced_parts(components["parts"]):
            del components["parts"]
        return cls(
            network=resolve_network(network),
            algorithm=resolve_algorithm(algo),
            components=components,
            callbacks=_list_callbacks(callbacks),
        )

    def by_role(self) -> dict[str, Any]:
        """Return the components, the bonuses and the algorithm, by their *roles* in the record.

        A role is the name of an argument of `train`, such as "reward". Each replaced member of
        `parts=` has a role of its own, such as "parts collector", and so has each bonus.
        """
        code_by_role = self._components_by_role()
        for name, bonus_class in self.bonuses.items():
            code_by_role[f"bonus {name}"] = bonus_class
        if self.algorithm is not None:
            code_by_role["algo"] = self.algorithm
        return code_by_role

    def register_classes(self) -> None:
        """Make the algorithm and the bonuses known by name, as a worker process has to."""
        if self.algorithm is not None:
            algorithms.register(self.algorithm)
        for bonus_class in self.bonuses.values():
            bonus_table.register(bonus_class)

    def _components_by_role(self) -> dict[str, Any]:
        code_by_role = {}
        for name, component in self.components.items():
            if name == "parts":
                for part_name, part in _find_replaced_parts(component).items():
                    code_by_role[f"parts {part_name}"] = part
            else:
                code_by_role[name] = component
        return code_by_role

    def replaced_part_names(self) -> list[str]:
        """Return the names of the user's components, as a checkpoint's `own_parts` lists them.

        A member of `parts` is listed by its own name. One such member is "loss", PPO's main loss,
        so the argument `loss` is listed as "extra_loss".
        """
        names = []
        for role in self._components_by_role():
            if role == "loss":
                names.append("extra_loss")
            else:
                names.append(role.removeprefix("parts "))
        return names

    def copy(self) -> "UserCode":
        """Return a deep copy, so that one run of a series does not change another's objects."""
        components = dict(self.components)
        # `deepcopy` fails on a transform's lazy buffers, so a transform is copied in its own way.
        transform = components.pop("transform", None)
        copied = copy.deepcopy(replace(self, components=components))
        if isinstance(transform, nn.Module):
            transform = frozen_copy(transform)
        if transform is not None:
            copied.components["transform"] = transform
        return copied


# Importing and instantiating.


def resolve_network(network: Any) -> UserNetwork | None:
    """Return the argument `network`, importing it if it is given as `module:Name`."""
    if isinstance(network, str):
        return import_object(network, "network")
    return network


def resolve_algorithm(algo: Any) -> type[Algorithm] | None:
    """Return the user's algorithm class. `algo` is that class, or its `module:Name`.

    The class is also registered under its name, by which a config then refers to it.
    The result is None for a built-in algorithm, and for a plain name such as "ppo".
    """
    if algo is None or is_plain_name(algo):
        return None
    algorithm_class = import_object(algo, "algo") if isinstance(algo, str) else algo
    if not (isinstance(algorithm_class, type) and issubclass(algorithm_class, Algorithm)):
        raise InputError(
            f"algo must be a subclass of torchgrid.trainers.Algorithm, not {algorithm_class!r}"
        )
    if inspect.isabstract(algorithm_class):
        raise InputError(f"{algorithm_class.__name__} needs a method update(self, progress)")
    name = algorithms.register(algorithm_class)
    return None if name in algorithms.BUILT_IN else algorithm_class


def resolve_bonuses(bonus: UserBonuses | None) -> dict[str, type[Bonus]]:
    """Return by name the classes that the argument `bonus` gives, and register them.

    Raises:
        InputError: One is no subclass of `Bonus` that a run could make, or two have one name.
    """
    if bonus is None:
        return {}
    by_name: dict[str, type[Bonus]] = {}
    references = bonus if isinstance(bonus, list | tuple) else [bonus]
    for reference in references:
        bonus_class = _find_bonus_class(reference)
        name = bonus_table.register(bonus_class)
        if name in by_name:
            raise InputError(f"two bonuses are called {name}: give one's class another `name`")
        by_name[name] = bonus_class
    return by_name


def _find_bonus_class(reference: Any) -> type[Bonus]:
    bonus_class = reference
    if isinstance(reference, str):
        if ":" in reference:
            bonus_class = import_object(reference, "bonus")
        else:
            name = reference.lower().replace("-", "_")
            if name not in bonus_table.BUILT_IN:
                raise bonus_table.missing_class_error(reference)
            bonus_class = bonus_table.find(name)
    if isinstance(bonus_class, Bonus):
        class_name = type(bonus_class).__name__
        raise InputError(f"bonus= takes the class {class_name} itself, which each run makes anew")
    if not (isinstance(bonus_class, type) and issubclass(bonus_class, Bonus)):
        raise InputError(
            f"bonus= must be a subclass of torchgrid.trainers.Bonus, not {_describe(bonus_class)}"
        )
    if inspect.isabstract(bonus_class):
        raise InputError(f"{bonus_class.__name__} needs a method forward(self, rollout)")
    try:
        inspect.signature(bonus_class.__init__).bind("self", "sim")
    except TypeError:
        raise InputError(
            f"{bonus_class.__name__}.__init__ must take sim alone: declare its other arguments in "
            "its class Settings"
        ) from None
    return bonus_class


def is_plain_name(algo: Any) -> bool:
    """Return whether `algo` is a name such as "ppo", rather than a class or a `module:Name`."""
    return isinstance(algo, str) and ":" not in algo


def import_eval_tasks(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Import the module of each `module:ID` in `eval.tasks`. Return the settings with bare ids."""
    settings = dict(settings or {})
    for name, value in settings.items():
        if name.lower() == "eval.tasks" and ":" in str(value):
            settings[name] = registry.import_id_modules(parse_list(value))
    return settings


def import_object(reference: str, argument_name: str) -> Any:
    """Import `module:Name`. This runs code, so it is never called on text from a stored file."""
    module_name, _, name = reference.rpartition(":")
    if not module_name:
        raise InputError(
            f"give --{argument_name} as module:Name, such as my_code:Mine, not {reference!r}"
        )
    members = vars(registry.import_user_module(module_name))
    if name not in members:
        raise InputError(f"{module_name} has no {name}.{suggestion(name, members)}")
    return members[name]


def call_factory(factory: Callable[..., Any], sim: object) -> Any:
    """Call a user's class or function, passing `sim` if it has a required positional parameter.

    `sim` is the simulator, which steps the batch of environments.
    """
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    for parameter in inspect.signature(factory).parameters.values():
        if parameter.kind in positional and parameter.default is parameter.empty:
            return factory(sim)
    return factory()


def make_transform(transform: Any) -> Any:
    """Return the argument `transform`, or if it is a function, the transform that it makes."""
    if callable(transform) and not isinstance(transform, nn.Module):
        transform = transform()
    check_transform(transform)
    return transform


def _find_replaced_parts(parts: Any) -> dict[str, Any]:
    """Return by name the members of a `ppo.Parts` that are not the defaults."""
    return {
        name: part for name, part in vars(parts).items() if part is not getattr(type(parts), name)
    }


# Checking types.


def _check_component(name: str, component: Any) -> None:
    """Refuse an argument of `train`, such as `reward`, that is of the wrong type."""
    if isinstance(component, str):
        raise _wrong_type_error(name, component)
    if name == "parts":
        _check_parts(component)
    elif name == "sampler":
        if not isinstance(component, type) and not is_sampler(component):
            raise _wrong_type_error(name, component)
    elif name == "transform":
        if isinstance(component, nn.Module):
            check_transform(component)
        else:
            _check_function(name, component, argument_names=())
    elif isinstance(component, type):
        if not any("__call__" in vars(base) for base in component.__mro__):
            raise InputError(
                f"{name}={component.__name__} makes objects that need a __call__ method"
            )
    elif name == "reward":
        _check_function(name, component, argument_names=("rollout",))
    else:
        _check_function(name, component, argument_names=("samples",))


def is_sampler(candidate: object) -> bool:
    """Return whether an object has the one method that a level sampler needs."""
    return callable(getattr(candidate, "sample", None))


def _list_callbacks(callbacks: Any) -> list[Callback]:
    """Check the callbacks, and return them as a list. A single one may be given without a list."""
    if callbacks is None:
        return []
    if callable(callbacks):
        callbacks = [callbacks]
    if not isinstance(callbacks, Iterable) or isinstance(callbacks, str | Mapping):
        raise _wrong_type_error("callbacks", callbacks)
    callback_list = list(callbacks)
    for callback in callback_list:
        if isinstance(callback, type):
            raise InputError(
                f"callbacks= takes an instance, as in {callback.__name__}(), not a class"
            )
        _check_function("callbacks", callback, argument_names=("row", "policy"))
    return callback_list


def _check_parts(parts: Any) -> None:
    if isinstance(parts, type) or not dataclasses.is_dataclass(parts):
        raise _wrong_type_error("parts", parts)
    for member in dataclasses.fields(parts):
        if member.default is dataclasses.MISSING:
            raise _wrong_type_error("parts", parts)
        part = getattr(parts, member.name)
        if callable(member.default) and not callable(part):
            raise InputError(
                f"parts.{member.name} must be a class or a function like "
                f"{member.default.__name__}, not {_describe(part)}"
            )


def _check_function(name: str, function: Any, argument_names: tuple[str, ...]) -> None:
    """Refuse `train`'s argument `name` unless it takes as many arguments as `argument_names`."""
    if not callable(function):
        raise _wrong_type_error(name, function)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):  # Some functions written in C have no signature.
        return
    try:
        signature.bind(*argument_names)
    except TypeError as error:
        raise InputError(
            f"{name}= is called with ({', '.join(argument_names)}), which this one can't take: "
            f"{error}"
        ) from None


def _wrong_type_error(name: str, value: Any) -> InputError:
    return InputError(f"{name}= must be {_EXPECTED_TYPES[name]}, not {_describe(value)}")


def _describe(value: Any) -> str:
    """Describe a wrong argument. For text, also say what to pass instead."""
    if isinstance(value, type):
        return f"the class {value.__name__}"
    if not isinstance(value, str):
        return f"a {type(value).__name__}"
    module_name, _, name = value.rpartition(":")
    if not module_name:
        return f"the text {value!r}: pass the object itself"
    return f"the text {value!r}: write `from {module_name} import {name}`, and pass {name} itself"
