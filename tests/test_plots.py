import numpy as np
from reference import assert_close

import jaxae


def test_pictures_show_the_model(key, layer, x):
    (tile,) = jaxae.plots.filters(layer, count=1).axes[0].images
    strongest = layer.encoder.w[:, np.linalg.norm(layer.encoder.w, axis=0).argmax()]
    assert np.corrcoef(tile.get_array().ravel(), strongest)[0, 1] > 0.999
    figure = jaxae.plots.reconstructions(layer, x, jaxae.corrupt(key, x, 0.3, "missing"), count=1)
    assert [a.get_title("left") for a in figure.axes] == ["input", "corrupted", "reconstruction"]
    assert_close(np.array(figure.axes[0].images[0].get_array()), x[0].reshape(8, 8) / x[0].max())
    history = jaxae.fit(key, layer, x)[1]
    figure = jaxae.plots.learning_curves(history)
    assert_close(figure.axes[0].lines[0].get_ydata(), history.loss)
    assert figure._repr_png_().startswith(b"\x89PNG")
