"""A fitted scikit-learn estimator as plain values and pytrees, and back again."""

from typing import cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from jaxae import sklearn

_CLASSES = {name: getattr(sklearn, name) for name in sklearn.__all__}


def _packed(value: object) -> object:
    """Labels may be text, and the keys of a `class_weight` numbers; a model file holds neither."""
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.str, "entries": _packed(value.tolist())}
    if isinstance(value, dict):
        return {"pairs": _packed(list(value.items()))}
    if type(value) in (list, tuple):
        return tuple(map(_packed, cast(list[object], value)))
    if isinstance(value, np.random.RandomState):  # it is spent, and no prediction reads it
        return None
    return value.item() if isinstance(value, np.generic) else value


def _unpacked(value: object) -> object:
    if isinstance(value, dict):
        if "pairs" in value:
            return {key: _unpacked(part) for key, part in value["pairs"]}
        return np.array(value["entries"], value["dtype"])
    return value


def as_record(estimator: BaseEstimator) -> dict[str, object]:
    if _CLASSES.get(name := type(estimator).__name__) is not type(estimator):
        raise ValueError(
            f"save takes jaxae's own estimators, not a {name}; save the one inside it, such as "
            "pipeline[-1] or search.best_estimator_, or else pickle it"
        )
    check_is_fitted(estimator)
    return {"class": name, "attributes": {n: _packed(v) for n, v in vars(estimator).items()}}


def from_record(record: dict[str, object]) -> BaseEstimator:
    estimator = _CLASSES[cast(str, record["class"])]()
    attributes = cast(dict[str, object], record["attributes"])
    vars(estimator).update({name: _unpacked(value) for name, value in attributes.items()})
    return estimator
