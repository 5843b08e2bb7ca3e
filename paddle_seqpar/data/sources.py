"""From one data path to its rows: tokenized if need be, checked whole, split and packed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..spec.config import Config
from ..spec.errors import UsageError
from .cache import cache_root, cached
from .documents import Progress, write_corpus
from .indexed import Corpus
from .packing import Rows, Span, write_rows
from .readers import indexed_prefixes, source_files
from .tokenizer import load_tokenizer


def vocabulary_size(config: Config) -> int:
    return config.architecture.vocab_size if config.has_model else load_tokenizer(config).vocab_size


def open_rows(config: Config, path: Path, share: int | None, progress: Progress | None) -> list[Rows]:
    """The rows of each corpus at `path`: all of them, or those of one share of `config.split`."""
    root, vocab_size = cache_root(config), vocabulary_size(config)
    if prefixes := indexed_prefixes(path):
        return [_planned(config, _verified(root, Corpus(prefix), vocab_size), share) for prefix in prefixes]
    files, tokenizer = source_files(path), load_tokenizer(config)
    identity = ["tokens", str(path.resolve()), path.name, tokenizer.fingerprint, tokenizer.chat_template, vocab_size]

    def tokenize(folder: Path) -> None:
        write_corpus(files, folder / "corpus", tokenizer, vocab_size, progress)

    with cached(root, identity, files, tokenize) as folder:
        return [_planned(config, Corpus(folder / "corpus"), share)]


def _verified(root: Path, corpus: Corpus, vocab_size: int) -> Corpus:
    identity = ["verified", str(corpus.files[0].resolve()), vocab_size]
    with cached(root, identity, corpus.files, lambda _: corpus.verify(vocab_size)):
        return corpus


def _planned(config: Config, corpus: Corpus, share: int | None) -> Rows:
    part = (0, len(corpus.tokens.mapped)) if share is None else split_part(corpus, config.split, share)
    identity = ["rows", str(corpus.files[0].resolve()), config.split, share, config.max_seq_len, config.packing]
    plan = partial(write_rows, corpus, part, config.max_seq_len, config.packing)
    with cached(cache_root(config), identity, corpus.files, plan) as folder:
        return Rows(corpus, folder)


def split_part(corpus: Corpus, shares: Sequence[float], share: int) -> Span:
    """Consecutive documents in proportion to `shares`; consecutive tokens, if the documents are too few for that."""
    edges = [edge / sum(shares) for edge in itertools.accumulate(shares, initial=0.0)]
    documents = [round(edge * corpus.documents) for edge in edges]
    if all(first < last for (first, last), size in zip(itertools.pairwise(documents), shares) if size):
        return corpus.document_start(documents[share]), corpus.document_start(documents[share + 1])
    if corpus.labels is not None:
        raise UsageError(
            f"split leaves a share of the {corpus.documents} labelled documents empty; "
            "raise that share, or give eval_dataset_path instead"
        )
    tokens = len(corpus.tokens.mapped)
    return round(edges[share] * tokens), round(edges[share + 1] * tokens)
