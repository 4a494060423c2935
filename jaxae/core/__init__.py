"""The maths on arrays: any leading axes, the dtype given, no checks of values and no chunks."""

from jaxae.core.activations import Activation, Elementwise, JumpReLU, TopK
from jaxae.core.batch import Aux, Batch, Loss
from jaxae.core.errors import Error
from jaxae.core.functions import corrupt, loss
from jaxae.core.models import decode, encode
from jaxae.core.noises import Noise
from jaxae.core.pytrees import fixed, static
from jaxae.core.supervision import Supervision
from jaxae.core.trimming import Trimmed

__all__ = [
    "Activation",
    "Aux",
    "Batch",
    "Elementwise",
    "Error",
    "JumpReLU",
    "Loss",
    "Noise",
    "Supervision",
    "TopK",
    "Trimmed",
    "corrupt",
    "decode",
    "encode",
    "fixed",
    "loss",
    "static",
]
