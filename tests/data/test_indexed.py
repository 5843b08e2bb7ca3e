import os
import resource
import struct
from functools import lru_cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_seqpar.data import indexed, open_samples
from paddle_seqpar.data.indexed import Corpus, CorpusWriter
from paddle_seqpar.errors import StorageError, UsageError

from .helpers import config_for, documents

DTYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 8: "u2", 9: "u4", 10: "u8"}
SENTENCES = [[[1, 2], [3]], [], [[4, 5, 6, 7]], [[8], [], [9]]]
seeded = settings(max_examples=150, derandomize=True, deadline=None)


def megatron_files(prefix, documents, code=8):
    """Written from the format's description, without the package's writer."""
    sequences = [np.array(sequence, DTYPES[code]) for document in documents for sequence in document]
    offsets = np.cumsum([0, *(sequence.nbytes for sequence in sequences)])[:-1]
    boundaries = np.cumsum([0, *map(len, documents)])
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(sequences), len(boundaries))
    tables = np.array([len(s) for s in sequences], "i4"), offsets.astype("i8"), boundaries.astype("i8")
    prefix.with_suffix(".idx").write_bytes(header + b"".join(table.tobytes() for table in tables))
    prefix.with_suffix(".bin").write_bytes(b"".join(sequence.tobytes() for sequence in sequences))
    return prefix


def read_all(prefix):
    corpus = Corpus(prefix)
    corpus.verify(100)
    return [corpus.tokens.mapped[start:stop].tolist() for start, stop in corpus.spans()]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(indexed, "BLOCK", 3)
        yield tmp_path_factory.mktemp("indexed")


@seeded
@given(st.lists(st.lists(st.lists(st.integers(0, 99), max_size=4), max_size=3), max_size=8), st.sampled_from([*DTYPES]))
def test_any_megatron_corpus_reads_back(folder, written, code):
    expected = [[token for sentence in document for token in sentence] for document in written]
    assert read_all(megatron_files(folder / "any", written, code)) == expected


@seeded
@given(st.data())
def test_a_damaged_index_is_refused_or_still_covers_the_tokens_in_order(folder, data):
    index = megatron_files(folder / "damaged", SENTENCES).with_suffix(".idx")
    raw = bytearray(index.read_bytes())
    for _ in range(data.draw(st.integers(1, 2))):
        raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    index.write_bytes(raw)
    try:
        read = read_all(folder / "damaged")
    except UsageError as error:
        assert "damaged." in str(error)
    else:
        assert [token for document in read for token in document] == list(range(1, 10))


@pytest.mark.parametrize("suffix", [".idx", ".bin"])
def test_a_file_cut_anywhere_is_refused(tmp_path, suffix):
    file = megatron_files(tmp_path / "cut", SENTENCES).with_suffix(suffix)
    whole = file.read_bytes()
    for size in range(len(whole)):
        file.write_bytes(whole[:size])
        with pytest.raises(UsageError, match=f"cut{suffix} .*(cut short|truncated)"):
            Corpus(tmp_path / "cut")


def test_an_id_outside_the_vocabulary_is_reported_with_its_document(tmp_path):
    prefix = megatron_files(tmp_path / "a", SENTENCES)
    assert documents(config_for(prefix)) == [[1, 2, 3], [4, 5, 6, 7], [8, 9]]
    with pytest.raises(UsageError, match=r"a\.bin, document 3: id 7 is outside the vocabulary of 7"):
        open_samples(config_for(prefix, vocab_size=7), "train")


@pytest.mark.parametrize("count, limit", [(60, 4), pytest.param(5000, 256, marks=pytest.mark.slow)])
def test_more_corpora_than_a_process_may_hold_open(tmp_path, monkeypatch, count, limit):
    monkeypatch.setattr(indexed, "_mapped", lru_cache(limit)(indexed._mapped.__wrapped__))
    for number in range(count):
        megatron_files(tmp_path / f"{number:04}", [[[number, 1]]], 4)
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(map(int, os.listdir("/proc/self/fd"))) + limit + 30, usual[1]))
    try:
        samples = open_samples(config_for(tmp_path, vocab_size=count), "train")
        assert [sample["input_ids"][0] for sample in samples] == list(range(count))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
    megatron_files(tmp_path / "0000", [[[7, 7, 7]]], 4)
    with pytest.raises(StorageError, match=r"0000\.bin changed while this run was reading it"):
        samples[0]


@pytest.mark.parametrize("vocab_size, code", [(65536, 8), (65537, 4)])
def test_the_writer_gives_megatrons_bytes_and_splits_an_overlong_sequence(tmp_path, vocab_size, code, monkeypatch):
    monkeypatch.setattr(indexed, "MAX_SEQUENCE_TOKENS", 3)
    written = [[[1, 2, vocab_size - 1], [4, 5]], [[6]]]
    with CorpusWriter(tmp_path / "ours", vocab_size) as writer:
        for document in written:
            for part in document:
                writer.add(part)
            writer.end_document()
        writer.finish()
    megatron_files(tmp_path / "theirs", written, code)
    for suffix in (".bin", ".idx"):
        assert (tmp_path / f"ours{suffix}").read_bytes() == (tmp_path / f"theirs{suffix}").read_bytes()
