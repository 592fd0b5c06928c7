"""Vectors from sentence-transformers' `encode_query` and `encode_document`."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from ...data.examples import Example
from ...modeling.loading import ModelSource
from ..embedding.layout import Layout
from ..rows import Row
from .base import CLOSE, Predict, StockCall


class SentenceVectors(StockCall):
    name = "SentenceTransformer"

    def input_for(self, example: Example | None, row: Row) -> Any:
        """Return each of the row's texts, whether it is a document, and its own prompt."""
        if example is not None:
            return self.objective.texts_of(example)[0]
        layout = Layout.of(row)
        texts = [self.text_of(Row.of(ids.tolist())) for ids in layout.texts]
        if len(texts) == 1 or None in texts:  # A text alone may be a query or a document.
            return None
        return [(text, bool(place % 2 if layout.scores else place), None) for place, text in enumerate(texts)]

    def load(self, source: ModelSource, path: str, kwargs: dict[str, Any], device: torch.device) -> Predict:
        from sentence_transformers import SentenceTransformer

        shared = ("revision", "token", "trust_remote_code", "local_files_only")
        own = {name: kwargs.pop(name) for name in shared if name in kwargs}
        model = SentenceTransformer(
            path, device=str(device), cache_folder=kwargs.pop("cache_dir", None), model_kwargs=kwargs, **own
        )
        self.objective.similarities[not self.is_old] = model.similarity_fn_name

        def predict(inputs: list[Any]) -> list[Any]:
            alike, vectors = defaultdict(list), dict[Any, np.ndarray]()
            for text, is_document, prompt in dict.fromkeys(text for texts in inputs for text in texts):
                alike[is_document, prompt].append(text)
            for (is_document, prompt), texts in alike.items():
                encode = model.encode_document if is_document else model.encode_query
                bare = [text.removeprefix(prompt or self.objective.prompt(is_document)) for text in texts]
                settings = {"prompt": prompt, "batch_size": self.batch_size, "show_progress_bar": False}
                found = encode(bare, convert_to_tensor=True, **settings).float().cpu()
                model.similarity(found[:1], found[:1])
                found = torch.nn.functional.normalize(found) if model.similarity_fn_name == "cosine" else found
                vectors.update(zip(((text, is_document, prompt) for text in texts), found.numpy(), strict=True))
            return [np.stack([vectors[text] for text in texts]) for texts in inputs]

        return predict

    def correction(self, row: Row, prediction: Any, own: np.ndarray) -> np.ndarray | None:
        width = len(own) // len(prediction)
        if prediction.shape[1] > width:
            raise ValueError(f"its vectors have {prediction.shape[1]} numbers, and the old model's have {width}")
        vectors = np.pad(prediction, ((0, 0), (0, width - prediction.shape[1]))).flatten()
        return None if np.linalg.norm(vectors - own) <= CLOSE * np.linalg.norm(own) else vectors
