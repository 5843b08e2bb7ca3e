"""BERT's pre-training, from plain text."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ..indexed import IGNORED_LABEL
from ..packing import Passage
from .base import Sample, joined, packed
from .framed import FramedData

_SENTENCE_ENDS = ".!?\n\u3002"
_MASKED_SHARE, _REPLACED_SHARE = 0.8, 0.1  # of the chosen tokens; the others stay as they are


class MaskedLMData(FramedData):
    """Each passage is cut in two, at the end of a sentence if it has one, and half are swapped."""

    predicts_next = False

    @property
    def predicted_share(self) -> float:
        return self.config.mlm_probability

    @cached_property
    def _mask(self) -> int:
        name = self.tokenizer.special_tokens.get("mask_token", "[MASK]")
        if (mask := self._special(name)) is None:
            raise self._lacks(name)
        return mask

    @cached_property
    def _replacements(self) -> np.ndarray:
        specials = map(self.tokenizer.token_id, self.tokenizer.special_tokens.values())
        reserved = [self._mask, *self._start, *self._end, *(x for x in specials if x is not None)]
        return np.setdiff1d(np.arange(min(self.tokenizer.text_vocab_size, self.vocab_size)), reserved)

    @cached_property
    def _sentence_ends(self) -> list[int]:
        return [ids[0] for ids in map(self.tokenizer.encode, _SENTENCE_ENDS) if len(ids) == 1]

    def sample(self, passages: list[Passage], seed: int) -> Sample:
        """input_ids, token_type_ids, labels and document_ids [length]; next_sentence_label [documents]."""
        random = np.random.default_rng(seed)
        return packed([self._document(self._bare(passage), random) for passage in passages])

    def _document(self, tokens: np.ndarray, random: np.random.Generator) -> Sample:
        chosen = random.choice(len(tokens), self._chosen_count(len(tokens)), replace=False)
        inputs, labels, fates = tokens.copy(), np.full_like(tokens, IGNORED_LABEL), random.random(len(chosen))
        labels[chosen] = tokens[chosen]
        inputs[chosen[fates < _MASKED_SHARE]] = self._mask
        replaced = chosen[fates >= 1 - _REPLACED_SHARE]
        inputs[replaced] = random.choice(self._replacements, len(replaced))

        cut, order = len(tokens), IGNORED_LABEL
        if len(tokens) > 1:
            ends = np.flatnonzero(np.isin(tokens[:-1], self._sentence_ends))
            cut, order = 1 + int(random.choice(ends if ends.size else len(tokens) - 1)), int(random.integers(2))
        first, second = [slice(cut), slice(cut, None)][:: -1 if order == 1 else 1]
        start, end = ([IGNORED_LABEL] * len(ids) for ids in (self._start, self._end))
        return self._segments(inputs[first], inputs[second]) | {
            "labels": joined(start, labels[first], end, labels[second], end if len(tokens) > 1 else ()),
            "next_sentence_label": np.array([order], np.int64),
        }
