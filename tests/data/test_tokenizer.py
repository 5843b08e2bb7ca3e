import json
import string
from pydoc_data.topics import topics

import pytest

from paddle_seqpar.config.schema import load_config
from paddle_seqpar.data import load_tokenizer
from paddle_seqpar.data.byte_tokenizer import ByteTokenizer
from paddle_seqpar.data.chat import ChatFormat
from paddle_seqpar.data.tokenizer import PretrainedTokenizer
from paddle_seqpar.errors import UsageError

from .helpers import config_for, documents, write

PROSE = "".join(topics.values())[:30_000]
CHAT = [
    {"role": "system", "content": "the rules"},
    {"role": "user", "content": "say the end"},
    {"role": "assistant", "content": "the end"},
    {"role": "User", "content": "{{ 7 * 7 }}"},
    {"role": "assistant", "content": "then"},
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: BODY{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


@pytest.fixture
def folder(tmp_path):
    """A small tokenizer like Llama 2's: it starts a text with <s> and a space, and has no pre-tokenizer."""
    merges = [["t", "h"], ["th", "e"], [" ", "the"], ["i", "n"], [" ", " "], ["e", "n"], [" the", " "]]
    tokens = ["<s>", "</s>", "<unk>", *string.printable, *map("".join, merges)]
    flags = {"special": True} | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    description = {
        "version": "1.0",
        "truncation": {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"},
        "added_tokens": [{"id": n, "content": tokens[n], **flags} for n in range(2)],
        "normalizer": {"type": "Prepend", "prepend": " "},
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": {t: n for n, t in enumerate(tokens)}, "merges": merges},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Fuse"},
    }
    settings = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    (tmp_path / "model").mkdir()
    write(tmp_path / "model/tokenizer.json", json.dumps(description))
    write(tmp_path / "model/tokenizer_config.json", json.dumps(settings))
    return tmp_path / "model"


def in_blocks(tokenizer, text, size):
    parts = list(tokenizer.encode_blocks(text[start : start + size] for start in range(0, len(text), size)))
    assert len(parts) > 5
    return [token for part in parts for token in part]


def counted_turns(tokenizer, messages):
    ids, labels = ChatFormat(tokenizer).encode({"messages": messages})
    assert all(label in (token, -100) for token, label in zip(ids, labels, strict=True))
    turns = [[]]
    for label in labels:
        turns.append([]) if label == -100 else turns[-1].append(label)
    return [turn for turn in turns if turn]


def test_a_text_gets_the_tokenizers_own_start_and_an_end(folder, tmp_path):
    config = config_for(write(tmp_path / "a.txt", "in the end"), tokenizer=folder)
    tokenizer = load_tokenizer(config)
    (ids,) = documents(config)
    assert (ids[0], ids[-1]) == (tokenizer.bos_id, tokenizer.eos_id) == (0, 1)
    assert tokenizer.decode(ids) == " in the end"


@pytest.mark.parametrize("text", [PROSE, PROSE.replace(" ", "")], ids=["words", "no spaces"])
def test_blocks_give_the_ids_of_the_whole_text(folder, text):
    tokenizer = PretrainedTokenizer(folder)
    assert in_blocks(tokenizer, text, 1100) == tokenizer.encode(text)


@pytest.mark.parametrize("vocab_size", [256, 8192])
def test_saved_bytes_load_as_a_pretrained_tokenizer(tmp_path, vocab_size):
    ours = ByteTokenizer(vocab_size)
    ours.save(tmp_path)
    loaded, text = PretrainedTokenizer(tmp_path), "naïve 文字\n"
    assert loaded.encode(text) == ours.encode(text) == list(text.encode())
    assert loaded.decode(ours.encode(text)) == ours.decode([*ours.encode(text), 256]) == text
    assert (loaded.suffix_ids, loaded.chat_template) == (ours.suffix_ids, ours.chat_template)


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.content }}",
        "{% generation -%} {{ m.content }} {%- endgeneration %}",
        "{% if m.content == 'the end' and loop.last %}[only when last]{% endif %}{{ m.content }}",
    ],
    ids=["plain", "generation tags", "last turn differs"],
)
def test_only_the_assistants_turns_count_with_their_end(folder, tmp_path, body):
    template = write(tmp_path / "chat.jinja", TEMPLATE.replace("BODY", body))
    tokenizer = load_tokenizer(load_config({"tokenizer": folder, "chat_template": template}))
    turns = counted_turns(tokenizer, CHAT)
    assert [tokenizer.decode(turn) for turn in turns] == [" the end", " then"]  # " the" is one token
    assert [turn[-1] for turn in turns] == [tokenizer.eos_id] * 2


def test_a_tool_call_counts_where_the_template_drops_earlier_reasoning():
    tokenizer = ByteTokenizer()
    body = "{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    body += "{{ m.content or m.tool_calls|tojson }};"
    tokenizer.chat_template = TEMPLATE.replace("BODY", body)
    messages = [CHAT[1], {"role": "assistant", "tool_calls": ["é"]}, *CHAT[3:]]
    assert [*map(tokenizer.decode, counted_turns(tokenizer, messages))] == ['["é"];', "<think></think>then;"]


def test_messages_stay_text_and_need_a_template(folder, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": CHAT}])
    (ids,), (labels,) = (documents(config_for(path, max_seq_len=200), field=f) for f in ("input_ids", "labels"))
    assert b"{{ 7 * 7 }}" in bytes(ids)
    assert bytes(label for label in labels if label != -100) == b"the end\n</assistant>\nthen\n</assistant>\n"
    with pytest.raises(UsageError, match="line 1: `messages` need a chat template"):
        documents(config_for(path, tokenizer=folder))


@pytest.mark.parametrize(
    "template, cause",
    [
        ("{{ messages.__class__.__name__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'other' %}", "no loader"),
        ("{{ 'a' * 10 ** 10 }}", "too large"),
        ("{% for _ in range(10 ** 8) %}{% endfor %}", "loops more"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "not valid Jinja"),
    ],
)
def test_a_template_is_sandboxed(template, cause):
    tokenizer = ByteTokenizer()
    tokenizer.chat_template = template
    with pytest.raises(UsageError, match=cause):
        ChatFormat(tokenizer).encode({"messages": CHAT})


def test_a_broken_tokenizer_is_named(folder):
    write(folder / "tokenizer.json", "{")
    with pytest.raises(UsageError, match=r"tokenizer\.json is not a valid tokenizer"):
        PretrainedTokenizer(folder)


@pytest.mark.peers
@pytest.mark.parametrize(
    "name",
    ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "google-bert/bert-base-uncased", "google-t5/t5-small"],
)
def test_real_tokenizers_match_transformers_in_blocks_and_once_saved(name, tmp_path):
    from transformers import AutoTokenizer

    ours, theirs = load_tokenizer(load_config({"tokenizer": name})), AutoTokenizer.from_pretrained(name)
    assert in_blocks(ours, PROSE, 1100) == theirs.encode(PROSE, add_special_tokens=False)
    assert ours.eos_id == theirs.eos_token_id
    ours.save(tmp_path)
    assert PretrainedTokenizer(tmp_path).encode(PROSE) == ours.encode(PROSE)


@pytest.mark.peers
def test_a_real_chat_template_matches_transformers():
    from transformers import AutoTokenizer

    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", [m | {"role": m["role"].lower()} for m in CHAT]
    ours, theirs = load_tokenizer(load_config({"tokenizer": name})), AutoTokenizer.from_pretrained(name)
    ids, _ = ChatFormat(ours).encode({"messages": chat})
    assert ids == theirs.apply_chat_template(chat, return_dict=True)["input_ids"]
    assert [theirs.decode(turn) for turn in counted_turns(ours, chat)] == ["the end<|im_end|>\n", "then<|im_end|>\n"]


@pytest.mark.peers
def test_transformers_loads_saved_bytes(tmp_path):
    from transformers import AutoTokenizer

    ByteTokenizer().save(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    assert (theirs.encode("é a"), theirs.eos_token_id) == (list("é a".encode()), 256)
