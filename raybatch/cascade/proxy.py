"""The proxy: a logistic regression on a row's embedding, and on the clusters of the input that the row is near."""

import base64
import io
import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

Matrix = NDArray[np.float32]
Labels = NDArray[np.intp]  # indices into a list of the labels' names

_MAX_DIMENSIONS = 256
_MAX_CLUSTERS = 500
_ROWS_PER_CLUSTER = 20
_MAX_UNLABELLED_ROWS = 20_000
_SHARPNESS = 12  # of a row's weights over the clusters
_CLUSTER_WEIGHT = 0.5
_INVERSE_REGULARISATION = 5
_MAX_ITERATIONS = 60


@dataclass(frozen=True)
class Features:
    """Maps embeddings to the proxy's features. It is learned without labels, and so costs no request."""

    mean: Matrix
    projection: Matrix
    centroids: Matrix

    @classmethod
    def of(cls, embeddings: Matrix) -> Self:
        """Learn the features from the embeddings of rows that are in random order."""
        rows = normalize(embeddings[:_MAX_UNLABELLED_ROWS])
        with warnings.catch_warnings(action="ignore"):  # of rows that are all alike
            pca = PCA(min(_MAX_DIMENSIONS, *rows.shape), random_state=0).fit(rows)
            # Half-way to whitening, so that the input's few main directions do not hide the others.
            variances = pca.explained_variance_ + 0.1 * pca.explained_variance_.mean() + 1e-12
            projection = pca.components_.T * variances**-0.25
            clusters = min(_MAX_CLUSTERS, 1 + len(rows) // _ROWS_PER_CLUSTER)
            k_means = KMeans(clusters, init="random", n_init=1, max_iter=8, random_state=0)
            k_means.fit(normalize((rows - pca.mean_) @ projection))
        return cls(pca.mean_, projection, normalize(k_means.cluster_centers_))

    def __call__(self, embeddings: Matrix) -> Matrix:
        projected = normalize((normalize(embeddings) - self.mean) @ self.projection)
        nearness = normalize(softmax(_SHARPNESS * projected @ self.centroids.T, axis=1))
        return np.hstack([projected, _CLUSTER_WEIGHT * nearness], dtype=np.float32)


@dataclass(frozen=True)
class Classifier:
    """A linear classifier on features."""

    classes: Labels
    weights: Matrix
    biases: Matrix

    @classmethod
    def fit(cls, features: Matrix, labels: Labels) -> Self:
        classes = np.unique(labels)
        if len(classes) == 1:
            return cls(classes, np.zeros((features.shape[1], 1), np.float32), np.zeros(1, np.float32))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            warnings.simplefilter("ignore", UserWarning)  # of many labels for few rows
            model = LogisticRegression(C=_INVERSE_REGULARISATION, max_iter=_MAX_ITERATIONS).fit(features, labels)
        weights, biases = model.coef_.T, model.intercept_
        if len(classes) == 2:  # for which scikit-learn keeps only the second one's score
            weights, biases = np.hstack([0 * weights, weights]), np.hstack([0, biases])
        return cls(classes, weights.astype(np.float32), biases.astype(np.float32))

    def predict(self, features: Matrix) -> tuple[Labels, Matrix]:
        """Return each row's label, and its margin: by how much that label's score is ahead of the next one's."""
        scores = features @ self.weights + self.biases
        best_two = np.sort(scores, axis=1)[:, -2:]
        return self.classes[scores.argmax(axis=1)], best_two[:, -1] - best_two[:, 0]


@dataclass(frozen=True)
class Proxy:
    """Labels rows by their embeddings."""

    features: Features
    classifier: Classifier

    def predict(self, embeddings: Matrix) -> tuple[Labels, Matrix]:
        return self.classifier.predict(self.features(embeddings))

    def as_text(self) -> str:
        """Return its arrays in NumPy's format and in base64. A pickle could run someone else's code."""
        np.savez(buffer := io.BytesIO(), *vars(self.features).values(), *vars(self.classifier).values())
        return base64.b64encode(buffer.getvalue()).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        mean, projection, centroids, *others = np.load(io.BytesIO(base64.b64decode(text))).values()
        return cls(Features(mean, projection, centroids), Classifier(*others))
