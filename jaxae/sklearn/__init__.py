"""scikit-learn estimators, for arrays and for pandas and polars frames as they come.

They take numbers, booleans, categories, text, gaps and wild values, and `sample_weight`. Each keeps
its way of reading them in `columns_`, and its scaling also in `mean_` and `scale_`. For a table of
numbers without gaps, its pytree `model_` takes `(X - mean_) / scale_`. `save` keeps all of it.
"""

from jaxae.sklearn.detector import AutoencoderDetector
from jaxae.sklearn.imputer import AutoencoderImputer
from jaxae.sklearn.supervised import AutoencoderClassifier, AutoencoderRegressor
from jaxae.sklearn.transformer import AutoencoderTransformer

__all__ = [
    "AutoencoderClassifier",
    "AutoencoderDetector",
    "AutoencoderImputer",
    "AutoencoderRegressor",
    "AutoencoderTransformer",
]
