import logging
import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest

from paddle_seqpar.data import open_samples, readers, sources
from paddle_seqpar.errors import UsageError

from .helpers import config_for, documents, write

TEXT = "Première ligne\n第二行\n\nthird\n"
LINES = '{"text": "première", "id": 1}\n{"input_ids": [5, 6, 7], "labels": [-100, 9, 7]}\n'


def test_a_text_file_is_one_document_cut_into_windows(tmp_path):
    path, ids = write(tmp_path / "a.txt", TEXT), list(TEXT.encode())
    assert documents(config_for(path)) == [[*ids, 256]]
    assert documents(config_for(path, vocab_size=256, max_seq_len=15)) == [ids[:15], ids[15:30], ids[30:]]


def test_ids_and_labels_are_used_as_they_are(tmp_path):
    config = config_for(write(tmp_path / "a.jsonl", LINES))
    assert documents(config) == [[*"première".encode(), 256], [5, 6, 7]]
    assert documents(config, field="labels") == [[*"première".encode(), 256], [-100, 9, 7]]
    padded = write(tmp_path / "b.jsonl", [{"input_ids": [0, 5, 6, 0], "attention_mask": [0, 1, 1, 0]}])
    assert documents(config_for(padded)) == [[5, 6]]


@pytest.mark.parametrize(
    "name, clean, messy",
    [
        ("a.txt", TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")),
        ("a.jsonl", LINES, "\ufeff" + LINES.replace("\n", " \r\n\r\n")),
        ("a.ndjson", LINES, LINES.replace("5, 6", '5.0, "6"')),
        ("a.JSON", LINES, LINES.replace('"text"', '"Text"').replace("\n", "\n\ufeff", 1).rstrip()),
    ],
)
def test_files_as_people_save_them_equal_clean_ones(tmp_path, name, clean, messy):
    expected = documents(config_for(write(tmp_path / name, clean)))
    assert documents(config_for(write(tmp_path / f"my {name}", messy))) == expected


def test_a_folder_is_read_in_name_order_without_hidden_files(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/loop").symlink_to(tmp_path)
    for name, content in {"b.md": "bb", "a/z.jsonl": [{"text": "aa"}], ".DS_Store": b"\0\xff", "c.txt": ""}.items():
        write(tmp_path / name, content)
    assert documents(config_for(tmp_path)) == [[97, 97, 256], [98, 98, 256]]


BAD_LINES = {
    "input id 300 is outside the vocabulary of 300": '{"input_ids": [1, 300]}',
    "label -1 is outside": '{"input_ids": [1, 2], "labels": [1, -1]}',
    "input_ids holds 1.5": '{"input_ids": [1, 1.5]}',
    "input_ids holds True": '{"input_ids": [1, true]}',
    "labels has 1 values, but input_ids has 2": '{"input_ids": [1, 2], "labels": [1]}',
    "text is 7": '{"text": 7}',
    "fields ['content'], but needs text": '{"content": "a"}',
    "duplicate field 'text'": '{"text": "a", "text": "b"}',
    'near \'{"text": "cut sho\'': '{"text": "cut sho',
    "is not a JSON object": '[{"text": "a"}]',
    "nests too deeply": '{"text": ' + "[" * 100_000,
    "not valid Unicode": '{"text": "\\ud800"}',
    "role 'gpt'": '{"messages": [{"role": "gpt", "content": "a"}]}',
    "byte 0xe9 is not UTF-8": '{"text": "é"}'.encode("latin-1"),
    "longer than the limit": '{"text": "' + "a" * 200_000 + '"}',
}


@pytest.mark.parametrize("cause", BAD_LINES)
def test_a_bad_line_is_reported_with_its_file_line_and_value(tmp_path, cause, monkeypatch):
    monkeypatch.setattr(readers, "MAX_LINE_CHARACTERS", 150_000)
    line = BAD_LINES[cause]
    path = write(tmp_path / "a.jsonl", b'{"text": "ok"}\n\n' + (line if isinstance(line, bytes) else line.encode()))
    with pytest.raises(UsageError) as error:
        open_samples(config_for(path), "train")
    assert str(error.value).startswith(f"{path}, line 3: ") and cause in str(error.value)


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.txt", b"ok\n" * 50_000 + b"caf\xe9", "line 50001: byte 0xe9"),
        ("a.txt", "text".encode("utf-16-le"), "line 1: byte 0x00"),
        ("a.txt", b"", "nothing to train on"),
        ("a.jsonl", [{"input_ids": [1, 2], "labels": [1, -100]}], "no label after their first token"),
        ("a.parquet", b"PAR1", "convert it"),
        ("a.bin", b"ab", "cannot read .*a.idx"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named(tmp_path, name, content, cause):
    with pytest.raises(UsageError, match=cause):
        open_samples(config_for(write(tmp_path / name, content)), "train")


def test_what_is_truncated_or_dropped_is_counted_and_reported(tmp_path, caplog):
    records = [
        {"input_ids": [1] * 9},  # plain: two windows, and a last token that predicts nothing
        {"input_ids": [2] * 7, "labels": [-100, *[2] * 6]},
        {"input_ids": [3] * 6, "labels": [*[-100] * 5, 3]},  # its only label is cut off
        {"text": ""},
    ]
    with caplog.at_level(logging.INFO, "paddle_seqpar"):
        assert documents(config_for(write(tmp_path / "a.jsonl", records), max_seq_len=4)) == [[1] * 4] * 2 + [[2] * 4]
    assert "4 documents (1 cut into windows), 12 tokens, 3 sequences" in caplog.text
    assert "2 labelled documents truncated to max_seq_len 4, losing 5 tokens" in caplog.text
    assert "no label after their first token: 3, with 5 tokens" in caplog.text


def test_data_is_tokenized_once_until_it_or_the_cache_changes(tmp_path, monkeypatch):
    calls, write_corpus = [], sources.write_corpus
    monkeypatch.setattr(sources, "write_corpus", lambda *arguments: (calls.append(1), write_corpus(*arguments)))
    config = config_for(write(tmp_path / "a.txt", "abc"), data_cache_dir=tmp_path / "cache")
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(documents, [config] * 4)) == [[[97, 98, 99, 256]]] * 4
    assert len(calls) == 1
    running = open_samples(config, "train")
    write(tmp_path / "a.txt", "xy")
    assert documents(config) == [[120, 121, 256]]
    assert running[0]["input_ids"].tolist() == [97, 98, 99, 256]
    os.truncate(next(tmp_path.glob("cache/*/corpus.bin")), 1)
    assert documents(config) == [[120, 121, 256]] and len(calls) == 3


@pytest.mark.parametrize(
    "name, unit", [("a.txt", "word " * 60_000), ("a.jsonl", f'{{"text": "{"a" * 40}"}}\n' * 500)], ids="ab"
)
def test_ten_times_the_corpus_takes_no_more_memory(tmp_path, name, unit, monkeypatch):
    monkeypatch.setattr("paddle_seqpar.data.indexed.BLOCK", 256)

    def peak(times):
        config = config_for(write(tmp_path / f"{times}{name}", unit * times), max_seq_len=512)
        tracemalloc.start()
        try:
            open_samples(config, "train")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(10) < peak(1) + 100_000
