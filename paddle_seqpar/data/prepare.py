"""Writing a tokenized corpus where the user wants to keep it."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..config.schema import Config
from ..errors import StorageError, UsageError
from .documents import Progress, write_corpus
from .indexed import Corpus, with_suffix
from .readers import indexed_prefixes, source_files
from .sources import refused_fields, vocabulary_size
from .tokenizer import load_tokenizer

_SUFFIXES = (".bin", ".labels", ".idx")  # the index comes last, as it makes the corpus exist


def prepare_corpus(config: Config, paths: Sequence[Path], prefix: Path, progress: Progress | None = None) -> Corpus:
    """Tokenizes the text and JSON Lines at `paths` into one corpus at `prefix`, which appears whole or not at all."""
    for path in paths:
        if indexed_prefixes(path):
            raise UsageError(f"{path} already holds .bin/.idx data; give prepare text or JSON Lines")
    files = [file for path in paths for file in source_files(path)]
    targets = [with_suffix(prefix, suffix) for suffix in _SUFFIXES]
    if not config.overwrite_output_dir and (taken := next(filter(Path.exists, targets), None)):
        raise UsageError(f"{taken} exists; choose another --output_prefix, or pass --overwrite_output_dir")
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".prepare-", dir=prefix.parent) as scratch:
            draft = Path(scratch, "corpus")
            write_corpus(
                files, draft, load_tokenizer(config), vocabulary_size(config), progress, refused_fields(config)
            )
            if not with_suffix(draft, ".bin").stat().st_size:
                raise UsageError(f"{', '.join(map(str, paths))} holds no tokens")
            for target in reversed(targets):
                target.unlink(missing_ok=True)
            for suffix, target in zip(_SUFFIXES, targets):
                if with_suffix(draft, suffix).exists():
                    with_suffix(draft, suffix).replace(target)
    except OSError as error:
        raise StorageError(f"cannot write {prefix}.bin: {error.strerror or error}") from None
    return Corpus(prefix)
