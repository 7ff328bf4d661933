import numpy as np
import pytest
from scipy.stats import norm

import steelyard as sy
from steelyard.model.metadata import QUANTILE_SCORES


def test_saved_model_has_the_copula_of_its_source(rng, tmp_path):
    def sample_rows(shift):
        a, b = rng.multivariate_normal([shift, 0], [[1, 0.8], [0.8, 1]], 2_000).T
        return {"a": a, "b": np.exp(b), "c": np.where(rng.random(2_000) < 0.3, np.nan, 7.0)}

    reweighter = sy.Reweighter(classifier=sy.HistogramClassifier(bins=2), n_replicas=0)
    reweighter.fit(sample_rows(0), sample_rows(1)).save(tmp_path / "model.steelyard")
    distribution = sy.load(tmp_path / "model.steelyard").model_.metadata.provenance.distribution
    levels = norm.cdf([distribution.quantiles[0], np.log(distribution.quantiles[1])])
    np.testing.assert_allclose(levels, [norm.cdf(QUANTILE_SCORES)] * 2, atol=0.04)
    np.testing.assert_array_equal(distribution.quantiles[2], 7.0)
    np.testing.assert_allclose(distribution.missing_fractions, [0, 0, 0.3], atol=0.04)
    assert distribution.loadings[0] @ distribution.loadings[1] == pytest.approx(0.8, abs=0.03)
