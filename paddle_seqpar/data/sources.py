"""From one data path to its rows: tokenized if need be, checked whole, split and packed."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..config.schema import Config
from ..errors import UsageError
from .cache import cache_root, cached
from .documents import Progress, write_corpus
from .examples import ExampleRows, ExampleWriter, example_count, write_example_rows
from .indexed import Corpus
from .packing import Rows, Span, write_rows
from .readers import first_record, indexed_prefixes, source_files
from .tokenizer import load_tokenizer


def vocabulary_size(config: Config) -> int:
    return config.architecture.vocab_size if config.has_model else load_tokenizer(config).vocab_size


def refused_fields(config: Config) -> list[str]:
    """What BERT's and T5's pre-training has no use for."""
    return ["label", "labels", "messages", "target"] if _restores_text(config) else []


def _restores_text(config: Config) -> bool:
    return config.has_model and not config.architecture.is_language_model


def open_rows(config: Config, path: Path, share: int | None, progress: Progress | None) -> list[Rows]:
    """The rows of each corpus at `path`: all of them, or those of one share of `config.split`."""
    root, vocab_size = cache_root(config), vocabulary_size(config)
    if prefixes := indexed_prefixes(path):
        return [_planned(config, _verified(root, Corpus(prefix), vocab_size), share) for prefix in prefixes]
    files, tokenizer = source_files(path), load_tokenizer(config)
    if _holds_examples(config, files):
        return [_example_rows(config, path, files, share, progress)]
    identity = ["tokens", str(path.resolve()), path.name, tokenizer.fingerprint, tokenizer.chat_template, vocab_size]
    identity += refused_fields(config)

    def tokenize(folder: Path) -> None:
        write_corpus(files, folder / "corpus", tokenizer, vocab_size, progress, refused_fields(config))

    with cached(root, identity, files, tokenize) as folder:
        return [_planned(config, Corpus(folder / "corpus"), share)]


def _holds_examples(config: Config, files: Sequence[Path]) -> bool:
    if not _restores_text(config):
        return False
    model = config.architecture
    return bool(model.num_labels or (model.encoder_layers and first_record(files).keys() & {"source", "target"}))


def _frame(config: Config) -> int:
    """How many tokens the objective may put around a piece."""
    if not _restores_text(config):
        return 0
    tokenizer, parts = load_tokenizer(config), 1 if config.architecture.encoder_layers else 2
    frame = len(tokenizer.prefix_ids) + parts * len(tokenizer.suffix_ids)
    if config.max_seq_len < frame + 2:
        raise UsageError(f"max_seq_len is {config.max_seq_len}, but with special tokens must be at least {frame + 2}")
    return frame


def _example_rows(config: Config, path: Path, files: list[Path], share: int | None, progress: Progress | None) -> Rows:
    _frame(config)
    root, writer = cache_root(config), ExampleWriter(config, load_tokenizer(config))
    identity = ["examples", str(path.resolve()), path.name, *writer.identity]
    with cached(root, identity, files, lambda folder: writer.write(files, folder, progress)) as examples:
        part = (0, example_count(examples))
        if share is not None:
            edges = [round(edge * part[1]) for edge in _edges(config.split)]
            part = edges[share], edges[share + 1]
        plan = partial(write_example_rows, examples, part, config.max_seq_len, config.packing)
        with cached(root, ["example rows", identity, part, config.packing], [examples / "sizes"], plan) as folder:
            return ExampleRows(examples, writer.labels, folder)


def _edges(shares: Sequence[float]) -> list[float]:
    return [edge / sum(shares) for edge in itertools.accumulate(shares, initial=0.0)]


def _verified(root: Path, corpus: Corpus, vocab_size: int) -> Corpus:
    identity = ["verified", str(corpus.files[0].resolve()), vocab_size]
    with cached(root, identity, corpus.files, lambda _: corpus.verify(vocab_size)):
        return corpus


def _planned(config: Config, corpus: Corpus, share: int | None) -> Rows:
    if _restores_text(config) and (corpus.labels is not None or config.architecture.num_labels):
        raise UsageError(
            f"{corpus.files[0]} serves BERT and T5 only for pre-training, and only without a .labels file; "
            "to fine-tune, give JSON Lines with text and label, or with source and target"
        )
    frame = _frame(config)
    part = (0, len(corpus.tokens.mapped)) if share is None else split_part(corpus, config.split, share)
    identity = ["rows", str(corpus.files[0].resolve()), config.split, share, config.max_seq_len, config.packing]
    plan = partial(write_rows, corpus, part, config.max_seq_len, config.packing, frame)
    with cached(cache_root(config), [*identity, frame], corpus.files, plan) as folder:
        return Rows(corpus, folder)


def split_part(corpus: Corpus, shares: Sequence[float], share: int) -> Span:
    """Consecutive documents in proportion to `shares`; consecutive tokens, if the documents are too few for that."""
    edges = _edges(shares)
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
