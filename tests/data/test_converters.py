import re

import pytest

from paddle_seqpar.data import open_samples
from paddle_seqpar.data.converters import convert
from paddle_seqpar.data.prepare import prepare_corpus
from paddle_seqpar.errors import UsageError

from .helpers import config_for, documents, write

IDS, X = [5, 6, 7, 8, 9], -100


def read(tmp_path, *rows):
    """The ids and the labels of each document."""
    config = config_for(write(tmp_path / "a.jsonl", list(rows)), packing=False, max_seq_len=256)
    return list(zip(documents(config), documents(config, field="labels")))


def chat(*texts, system=None, untrained=()):
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    for number in untrained:
        messages[number]["loss"] = False
    return [{"role": "system", "content": system}] * bool(system) + messages


@pytest.mark.parametrize(
    "fields, labels",
    [
        ({"completion_mask": [0, 0, 0, 1, 1]}, [X, X, X, 8, 9]),
        ({"loss_mask": [0.0, 1.0, 0, "1", 0]}, [X, 6, X, 8, X]),
        ({"Assistant_Masks": [False, True, True, True, False], "completion_mask": [0, 0, 1, 1, 1]}, [X, X, 7, 8, X]),
        ({"labels": [5, X, 7, 1, 9], "loss_mask": [1, 1, 1, 1, 0], "completion_mask": None}, [5, X, 7, 1, X]),
    ],
)
def test_every_mask_holds(tmp_path, fields, labels, caplog):
    assert read(tmp_path, {"input_ids": IDS, **fields}) == [(IDS, labels)]
    assert not caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"position_ids": [0, 1, 2, 0, 1]},
        {"document_ids": [4, 4, 4, 2, 2], "position_ids": [0, 1, 2, 0, 1]},
        {"seq_lengths": [3, 2]},
        {"cu_seqlens": [0, 3, 5]},
        {"attention_mask": [1, 1, 1, 2, 2]},
        {"input_ids": [*IDS, 0], "document_ids": [0, 0, 0, 1, 1, -1]},
        {"input_ids": [0, *IDS], "attention_mask": [False, *[True] * 5], "seq_lengths": [3, 2]},
        {"input_ids": [0, 0, *IDS], "attention_mask": [0, 0, *[1] * 5], "position_ids": [1, 1, 0, 1, 2, 0, 1]},
    ],
)
def test_a_packed_row_keeps_its_documents_apart(tmp_path, fields, caplog):
    assert read(tmp_path, {"input_ids": IDS, **fields}) == [([5, 6, 7], [5, 6, 7]), ([8, 9], [8, 9])]
    assert not caplog.text


def test_shifted_labels_are_warned_of_even_in_prepared_data(tmp_path, caplog):
    rows = [{"input_ids": IDS, "labels": [X, 6, 7, 8, 9]}] * 50 + [{"input_ids": IDS, "labels": [X, 7, 8, 9, 2]}]
    read(tmp_path, *rows[:-1], {"input_ids": [5, 5, 5], "labels": [5, 5, 5]})
    assert not caplog.text
    prepare_corpus(config_for(None), [write(tmp_path / "b.jsonl", rows)], tmp_path / "b")
    for path in ("b.jsonl", "b"):
        caplog.clear()
        open_samples(config_for(tmp_path / path), "train")
        assert caplog.text.count("Each label is already the next token") == 1


def test_a_field_that_nothing_reads_is_named_once_in_every_run(tmp_path, caplog):
    rows = [{"text": "ab", "id": 1, "loss_mask": [0, 1], "note": None}, {"input_ids": [1, 2], "position_ids": [0, 9]}]
    config = config_for([write(tmp_path / name, rows) for name in ("a.jsonl", "b.jsonl")])
    for _ in range(2):  # the second finds the data in the cache
        caplog.clear()
        open_samples(config, "train")
        assert re.findall(r"the field '(\w+)' is not read.*2 rows", caplog.text) == ["id", "loss_mask", "position_ids"]
    path = write(tmp_path / "c.jsonl", [{"text": "a", "label": 1, "weight": 2}])
    open_samples(config_for(path, model={"model_type": "bert", "vocab_size": 512}), "train")
    assert "the field 'weight' is not read" in caplog.text and "'label'" not in caplog.text


SPEAKERS = [("system", "S"), ("Human", "a"), ("GPT", "b")]


@pytest.mark.parametrize(
    "row, messages",
    [
        ({"src": "a", "tgt": "b", "system": "", "label": None}, chat("a", "b")),
        ({"conversations": [{"from": who, "value": text} for who, text in SPEAKERS]}, chat("a", "b", system="S")),
        ({"messages": chat([{"type": "text", "text": "a"}, "b"], [{"text": "c", "image": None}])}, chat("ab", "c")),
        (
            {"src": ["a", "c"], "tgt": ["b", "d"], "label": [0, 1], "system": "S"},
            chat("a", "b", "c", "d", system="S", untrained=[1]),
        ),
        (
            {"src": ["S", "a", "c"], "tgt": ["ok", "b", "d"], "label": [0, 1, 0], "is_system": 1},
            chat("a", "b", "c", "d", system="S", untrained=[3]),
        ),
        ({"instruction": "a", "output": "b", "system": "S"}, chat("a", "b", system="S")),
        ({"prompt": chat("a", "b", "c"), "completion": chat("c", "d")[1:]}, chat("a", "b", "c", "d", untrained=[1])),
        ({"conversation": chat("a", "b"), "text": None}, chat("a", "b")),
        ({"instruction": "a", "input": "", "output": "b"}, chat("a", "b")),
        ({"instruction": "a", "input": float("nan"), "output": "b"}, chat("a", "b")),
        ({"instruction": "c", "input": "d", "output": "e", "history": [["a", "b"]]}, chat("a", "b", "c\nd", "e")),
        ({"messages": [{"Role": "USER", "content": "a", "name": None}, *chat("a", "b")[1:]]}, chat("a", "b")),
        ({"messages": '[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]'}, chat("a", "b")),
    ],
)
def test_every_shape_of_conversation_gives_what_its_messages_give(tmp_path, row, messages, caplog):
    given, clean = read(tmp_path, row, {"messages": messages})
    assert given == clean and not caplog.text


def test_a_label_of_0_leaves_its_answer_untrained(tmp_path):
    ((_, labels),) = read(tmp_path, {"src": ["q", "q"], "tgt": ["#", "$"], "label": [0, 1]})
    assert [chr(label) for label in labels if label in list(b"q#$")] == ["$"]


def test_sharegpts_tool_turns_become_calls_and_results():
    turns = [("function_call", '{"name": "f", "arguments": {"x": 1}}'), ("observation", "2")]
    call = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "2"}]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": "[]", "id": 1}
    assert convert(row) == ([{"messages": messages, "tools": "[]"}], ["id"])


def test_a_prompt_and_its_completion_are_joined_and_only_the_completion_is_trained(tmp_path):
    rows = {"prompt": "1+1=", "completion": "2"}, {"prompt": "ab", "completion": ""}, {"text": ["a", "b"]}
    assert read(tmp_path, *rows) == [
        ([*b"1+1=2", 256], [X, X, X, X, 50, 256]),
        ([97, 98, 256], [X, X, 256]),
        ([97, 256], [97, 256]),
        ([98, 256], [98, 256]),
    ]


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"input_ids": IDS, "loss_mask": [1, 1]}, "loss_mask has 2 values, but input_ids has 5"),
        ({"input_ids": IDS, "loss_mask": [1, 1, 0.5, 1, 1]}, "loss_mask holds 0.5"),
        ({"input_ids": IDS, "completion_mask": [1, 1, 2, 1, 1]}, "completion_mask holds 2"),
        ({"input_ids": IDS, "seq_lengths": [3, 3]}, "must describe the 5 tokens"),
        ({"input_ids": [2**70]}, "input_ids holds 1180591620717411303424"),
        ({"src": ["a", "b"], "tgt": ["c"]}, "src has 2 turns and tgt has 1"),
        ({"instruction": "a", "output": None}, "output is null"),
        ({"instruction": "a", "output": "b", "history": ["a", "b"]}, "list of [instruction, output] pairs"),
        ({"prompt": "a", "completion": chat("a", "b")}, "but must be a string"),
        ({"prompt": chat("a"), "completion": "b"}, "must be a list of messages"),
        ({"messages": chat([{"type": "image_url", "image_url": "a.png"}], "b")}, "a part of type 'image_url'"),
        ({"prompt": "a", "chosen": "b"}, "fields ['prompt', 'chosen'], but needs one of"),
    ],
)
def test_a_row_that_does_not_fit_its_shape_is_refused(tmp_path, row, cause):
    with pytest.raises(UsageError, match=f"line 1: .*{re.escape(cause)}"):
        read(tmp_path, row)
