"""With default settings, each model scores as well on held-out rows as an independent baseline."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import r2_score, roc_auc_score
from sklearn.naive_bayes import MultinomialNB

import fastgd
from tests.fixtures import real_models
from tests.support import requires_datasets

pytestmark = pytest.mark.slow


def train_model(model, **options):
    result = model.train(threads=1, **options)
    assert result.status in ("stopped", "converged")
    return result


def train_with_adam(model, rate, **options):
    return model.train(method=fastgd.MiniBatch(32, rate, "adam"), threads=1, **options)


def compute_bigram_loss(model):
    """Return the test cross-entropy of smoothed counts of character pairs."""
    (codes,), (test_codes,) = model.data, model.test_data
    counts = np.full((codes.max() + 1,) * 2, 0.1)
    np.add.at(counts, (codes[:, :-1], codes[:, 1:]), 1)
    probabilities = counts / counts.sum(axis=1, keepdims=True)
    return -np.log(probabilities[test_codes[:, :-1], test_codes[:, 1:]]).mean()


def compute_ranking_auc(scores, rows, columns):
    """Return how often a test pair outranks another column of its row."""
    return np.mean(scores[rows, columns, None] > scores[rows])


def compute_popularity_auc(model, shape):
    counts = np.bincount(model.data[1], minlength=shape[1]) + np.linspace(0, 0.5, shape[1])
    return compute_ranking_auc(np.broadcast_to(counts, shape), *model.test_data)


@requires_datasets
def test_tabular_network_is_near_gradient_boosting():
    model = real_models.build_tabular_network()
    (*features, y), (*test_features, test_y) = model.data, model.test_data
    auc = roc_auc_score(test_y, model.predict(train_model(model).x, *test_features))
    boosting = HistGradientBoostingClassifier(random_state=0).fit(np.hstack(features), y)
    assert auc > roc_auc_score(test_y, boosting.decision_function(np.hstack(test_features))) - 0.02


def test_cnn_with_batch_norm_beats_logistic_regression():
    model = real_models.build_cnn()
    (images, y), (test_images, test_y) = model.data, model.test_data
    result = train_model(model)
    logits, _ = model.predict(result.x, test_images, result.state)
    baseline = LogisticRegression(max_iter=1000).fit(images.reshape(-1, 64), y)
    assert np.mean(logits.argmax(axis=1) == test_y) > baseline.score(
        test_images.reshape(-1, 64), test_y
    )


@requires_datasets
@pytest.mark.parametrize("build_model", [real_models.build_lstm, real_models.build_transformer])
def test_language_model_beats_bigram_counts(build_model):
    model = build_model()
    assert model.compute_test_loss(train_model(model)) < compute_bigram_loss(model) - 0.15


def test_vae_beats_independent_pixels():
    model = real_models.build_vae()
    (images,), (test_images,) = model.data, model.test_data
    frequencies = (images.sum(axis=0) + 1) / (len(images) + 2)
    baseline = -np.log(np.where(test_images, frequencies, 1 - frequencies)).sum(axis=1).mean()
    assert model.compute_test_loss(train_model(model)) < baseline - 5


def test_variational_inference_finds_the_mean_field_posterior():
    model = real_models.build_variational_regression()
    mean, precision = real_models.compute_posterior(*model.data)
    x = train_model(model).x
    posterior_deviations = np.sqrt(np.diag(np.linalg.inv(precision)))
    assert np.abs((x["mean"] - mean) / posterior_deviations).max() < 0.1
    np.testing.assert_allclose(np.exp(x["log_scale"]), np.diag(precision) ** -0.5, rtol=0.1)


@requires_datasets
def test_word2vec_beats_word_frequencies():
    model = real_models.build_word2vec()
    scores = model.predict(train_model(model).x)
    auc = compute_ranking_auc(scores, *model.test_data)
    assert auc > compute_popularity_auc(model, scores.shape) + 0.02


@requires_datasets
def test_slow_progress_at_a_low_fixed_rate_is_not_converged():
    # Its loss still falls by about a tenth after these epochs.
    with pytest.warns(fastgd.ConvergenceWarning):
        result = train_with_adam(real_models.build_word2vec(), 1e-4, max_epochs=240)
    assert result.status == "budget"


def test_bpr_beats_popularity_and_matches_a_low_adam_rate():
    model = real_models.build_bpr()
    result = train_model(model)
    scores = model.predict(result.x)
    auc = compute_ranking_auc(scores, *model.test_data)
    assert auc > compute_popularity_auc(model, scores.shape) + 0.05
    # The rate that is best in a short trial overfits, and ends 7% higher.
    expected_loss = model.compute_test_loss(train_with_adam(model, 1e-3))
    assert model.compute_test_loss(result) < 1.02 * expected_loss


@requires_datasets
def test_sparse_text_classifier_beats_naive_bayes():
    model = real_models.build_text_classifier()
    X, y = model.test_data
    accuracy = np.mean((model.predict(train_model(model).x, X) > 0) == y)
    assert accuracy > MultinomialNB().fit(*model.data).score(X, y)


def test_fine_tuning_matches_logistic_regression_on_the_frozen_body():
    model = real_models.build_fine_tuning()
    (X, y), (test_X, test_y) = model.data, model.test_data
    x, (body,) = train_model(model).x, model.params["body"]
    np.testing.assert_equal(x["body"], [body])

    def embed_images(images):
        return fastgd.nn.relu(images @ body["W"] + body["b"])

    baseline = LogisticRegression(max_iter=1000).fit(embed_images(X), y)
    accuracy = np.mean(model.predict(x, test_X).argmax(axis=1) == test_y)
    assert accuracy >= baseline.score(embed_images(test_X), test_y)


def test_network_with_missing_targets_beats_a_regression_for_each():
    model = real_models.build_multitask_network()
    (X, Y), (test_X, test_Y) = model.data, model.test_data
    predictions = np.column_stack(
        [LinearRegression().fit(X[~np.isnan(y)], y[~np.isnan(y)]).predict(test_X) for y in Y.T]
    )
    assert model.compute_test_loss(train_model(model)) < np.nanmean((predictions - test_Y) ** 2)


@requires_datasets
@pytest.mark.parametrize("seed", range(3))
def test_target_in_dollars_scores_as_a_standardised_one(seed):
    model = real_models.build_dollar_regression(seed)
    (X, y), (test_X, test_y) = model.data, model.test_data
    score = r2_score(test_y, model.predict(train_model(model, seed=seed).x, test_X))
    model.data = X, (y - y.mean()) / y.std()
    predictions = model.predict(train_model(model, seed=seed).x, test_X) * y.std() + y.mean()
    # Early stopping varies either score by 0.01 between seeds.
    assert score > r2_score(test_y, predictions) - 0.015
