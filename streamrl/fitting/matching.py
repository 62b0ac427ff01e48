"""Comparing rubrics by meaning, with a sentence embedding."""

from collections.abc import Sequence
from functools import cache

import torch
from transformers import AutoModel, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from streamrl.fitting.figures import Figures, count_matches
from streamrl.hub import model_folder
from streamrl.rewards.rubrics import Rubric

MAX_TOKENS = 256


class Matcher:
    """Two criteria are alike if the cosine of their mean-pooled embeddings reaches `similarity`."""

    def __init__(self, model: str, similarity: float) -> None:
        folder = model_folder(model, weights=True)
        disable_progress_bar()
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._model = AutoModel.from_pretrained(folder, dtype=torch.float32, trust_remote_code=False)
        self._similarity = similarity
        self.embed = cache(self._embed)

    def figures(self, pairs: Sequence[tuple[Rubric, Rubric]]) -> Figures:
        """Over all criteria of (written, reference) pairs."""
        matches = sum(
            count_matches((self.embed(_texts(written)) @ self.embed(_texts(wanted)).T >= self._similarity).tolist())
            for written, wanted in pairs
        )
        return Figures.of(matches, *(sum(len(_texts(pair[side])) for pair in pairs) for side in (0, 1)))

    @torch.no_grad()
    def _embed(self, texts: tuple[str, ...]) -> torch.Tensor:
        tokens = [self._tokenizer(text, truncation=True, max_length=MAX_TOKENS, return_tensors="pt") for text in texts]
        means = [self._model(**each).last_hidden_state.mean(1) for each in tokens]
        return torch.nn.functional.normalize(torch.cat(means))


def _texts(rubric: Rubric) -> tuple[str, ...]:
    return tuple(each.criterion for each in rubric if each.weight)
