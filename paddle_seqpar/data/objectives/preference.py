"""Data for DPO: rows with a prompt, a chosen answer and a rejected one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from ...errors import UsageError
from ...values import as_list, brief
from ..chat import common_prefix
from ..converters import (
    Converter,
    Shape,
    as_turns,
    chat_fields,
    converted,
    flags,
    is_answer,
    listed,
    present_fields,
    question_turns,
    string,
    untrained,
)
from ..documents import DocumentWriter, shared_length
from ..fields import check_unread, is_empty
from ..files import DataFiles
from ..indexed import IGNORED_LABEL, CorpusWriter
from ..messages import read_messages
from ..packing import Passage
from ..readers import Row, is_text_file, messages_in
from .base import Batch, BatchExtent, Excerpt, GroupedData, ObjectiveData, Room, Sample, joined, packed, unpacked

ANSWER_IDS = "answer_ids"  # 0 in a pair's prompt, 1 in its chosen answer and 2 in its rejected one
LEFT_OUT = "pairs of more tokens than max_seq_len"  # how the note on them starts
_NEEDS = "but DPO needs rows with prompt, chosen and rejected"


class PreferenceData(GroupedData):
    """A group is a prompt, its chosen answer and its rejected one."""

    group_size, has_reference = 3, True

    def for_files(self, data: DataFiles) -> ObjectiveData:
        if data.indexed:
            raise UsageError(f"{data.path} holds .bin/.idx data, {_NEEDS}")
        return self

    def to_prepare(self) -> DocumentWriter:
        raise UsageError("prepare writes no pairs for stage: dpo; train reads their files, and keeps the tokens itself")

    def sample(self, passages: list[list[Passage]], seed: int) -> Sample:
        """input_ids, labels (not shifted), answer_ids and document_ids, each int64 [length]."""
        documents = [
            {
                "input_ids": joined(*(part.tokens for part in pair)),
                "labels": joined(*(part.labels for part in pair)),
                ANSWER_IDS: np.repeat(np.arange(3), [len(part.tokens) for part in pair]),
            }
            for pair in passages
        ]
        return packed(documents)

    def excerpts(self, sample: Sample) -> Iterator[list[Excerpt]]:
        for [(_, ids, trained)], parts in zip(super().excerpts(sample), unpacked(sample, ANSWER_IDS)):
            names = enumerate(("prompt", "chosen", "rejected"))
            yield [Excerpt(name, ids[parts == n], trained[parts == n]) for n, name in names]

    def extent(self, batch: Batch) -> BatchExtent:
        """A token of the rejected answer does not see the chosen one, which lies between it and the prompt."""
        extent, so_far = super().extent(batch), np.cumsum(batch[ANSWER_IDS] == 1, axis=1)
        before_pair = np.take_along_axis(so_far, extent.documents.extent_of(extent.documents.ids)[0], axis=1)
        extent.hidden = (so_far - before_pair) * (batch[ANSWER_IDS] == 2)
        return extent

    def room_for(self, *lengths: int) -> Room:
        return Room(lengths[0] + max(lengths[1:]), sum(lengths), sum(lengths))

    def add_row(self, row: Row, corpus: CorpusWriter) -> list[str]:
        """A pair past max_seq_len is left out whole: a preference says nothing about parts of its answers."""
        if is_text_file(row):
            raise UsageError(f"it is plain text, {_NEEDS}")
        documents, unread = _convert_pair(row)
        notes, pair = check_unread(unread, documents), self._pair(documents)
        if self.limits.truncates and sum(len(part.tokens) for part in pair) > self.limits.length:
            return [*notes, f"{LEFT_OUT} {self.limits.length} are left out"]
        self._add_group(corpus, *pair)
        return notes + ["pairs whose two answers are the same teach nothing"] * np.array_equal(
            pair[1].tokens, pair[2].tokens
        )

    def _pair(self, documents: list[Row]) -> list[Passage]:
        """Each answer is tokenized with its prompt, which a template or a merged token may make differ between the two.

        They share the tokens that are the same in both, up to the first that is trained.
        """
        both, starts = [], []
        for name, document in zip(("chosen", "rejected"), documents):
            ((ids, labels),) = self._encoded(document, split=False)
            if labels is None or not (labels[1:] != IGNORED_LABEL).any():
                raise UsageError(f"the {name} answer has no token to train on")
            both.append(Passage(ids, labels))
            starts.append(int(np.argmax(labels != IGNORED_LABEL)))
        shared = min(*starts, shared_length(both[0].tokens, both[1].tokens))
        # Where the prompt's end joins a token of one answer, it is scored in the other too.
        early, late = both[:: 1 if starts[0] <= starts[1] else -1]
        gap = slice(shared, max(starts))
        merged, apart = (self.tokenizer.decode(each.tokens[gap].tolist(), True) for each in (early, late))
        if shared == min(starts) and ("prompt" in documents[0] or merged.startswith(apart)):
            late.labels[gap] = late.tokens[gap]
        answers = (Passage(passage.tokens[shared:], passage.labels[shared:]) for passage in both)
        return [Passage(early.tokens[:shared], early.labels[:shared]), *answers]


def _convert_pair(row: Row) -> tuple[list[Row], Row]:
    """As `convert`, for a preference: the prompt with its chosen answer, and the prompt with its rejected one."""
    given = present_fields(row)
    if not (shapes := [fields for fields in _PAIR_CONVERTERS if all(name in given for name in fields)]):
        raise UsageError(
            f"the line has the fields {brief(list(given))}, but DPO needs prompt, chosen and rejected; or messages "
            "and rejected_response; or src, tgt, response and sort"
        )
    return converted(given, shapes, _PAIR_CONVERTERS)


def _chosen_rejected(rest: Row, *given: Any) -> list[Row]:
    """Strings are joined with no template. With any messages, or an instruction, they make two conversations."""
    name = next((name for name in _PROMPTS if not is_empty(rest.get(name))), "prompt")
    prompt, *answers = map(messages_in, (rest.pop(name, None), *given))
    if name in ("instruction", "query", "question"):
        prompt = question_turns(rest, prompt)
    elif name != "prompt":
        prompt = listed(prompt, name)
    if not any(isinstance(each, list | dict) for each in (prompt, *answers)):
        texts = [string(answer, "an answer") for answer in answers]
        if prompt is None:  # as in TRL, it is what they share, and a space goes with the word that follows it
            if not (prompt := common_prefix(*texts).removesuffix(" ")):
                raise UsageError(
                    "chosen and rejected start differently, so the line needs a prompt, which may be empty"
                )
            texts = [text[len(prompt) :] for text in texts]
        return [{"prompt": string(prompt, "prompt"), "text": text} for text in texts]

    def messages(value: Any, role: str, name: str) -> list[Row]:
        return read_messages([{"role": role, "content": value}] if isinstance(value, str) else as_list(value), name)

    chosen, rejected = (messages(answer, "assistant", "an answer") for answer in answers)
    history = messages(prompt, "user", name) if prompt else []
    common = sum(1 for _ in itertools.takewhile(lambda both: both[0] == both[1], zip(chosen[:-1], rejected[:-1])))
    if chosen and history[-len(chosen) :] == chosen:  # the conversation goes on with the chosen answer
        history = history[: -len(chosen)]
    elif name != "prompt" and history and is_answer(history[-1]):
        raise UsageError(f"{name} ends with an answer that is not the chosen one; keep only the prompt in it")
    if common and (not history or chosen[0]["role"] in ("system", "developer", "user")):  # whole conversations
        if all(message in chosen[:common] for message in history):
            history, chosen, rejected = chosen[:common], chosen[common:], rejected[common:]
        elif history[-1]["role"] == "user" or chosen[0] in history:
            raise UsageError("chosen and rejected start with a question that is not the prompt; keep only one of them")
    if not history:
        raise UsageError("chosen and rejected share no first messages, and so need a prompt")
    if any(answer and answer[0]["role"] == history[-1]["role"] == "user" for answer in (chosen, rejected)):
        raise UsageError("chosen and rejected start with different questions, but must answer the same prompt")
    fields = chat_fields(rest, "label")
    return [fields | {"messages": untrained(history) + answer} for answer in (chosen, rejected)]


def _rejected_response(rest: Row, messages: Any, rejected: Any) -> list[Row]:
    """ms-swift's form. All that follows the last question is the chosen answer."""
    messages = read_messages(messages)
    asked = 1 + max((index for index, each in enumerate(messages) if each["role"] == "user"), default=-1)
    prompt = {"prompt": messages[:asked]} | chat_fields(rest, "label")
    return _chosen_rejected(prompt, messages[asked:], rejected)


def _rejected_output(rest: Row, question: Any, chosen: Any, rejected: Any) -> list[Row]:
    return _rejected_response(
        rest, [*question_turns(rest, question), {"role": "assistant", "content": chosen}], rejected
    )


def _ranked_responses(rest: Row, src: Any, response: Any, sort: Any) -> list[Row]:
    """PaddleFormers' form. The response with the larger `sort` is chosen, and may go on for several turns."""
    src, tgt = (as_list(each) for each in (src, rest.pop("tgt", [])))
    response, sort = listed(response, "response"), listed(sort, "sort")
    if len(src) != len(tgt) + 1:
        raise UsageError(f"src has {len(src)} turns and tgt has {len(tgt)}, but src needs one more: the last question")
    if len(response) != 2 or len(sort) != 2 or {type(x) for x in sort} - {int, float} or not abs(sort[0] - sort[1]) > 0:
        raise UsageError(f"response needs two answers, and sort two different numbers; sort is {brief(sort)}")
    if flags([rest.pop("is_system", 0)], "is_system")[0] and tgt:
        rest["system"], src, tgt = src[0], src[1:], tgt[1:]
    rest["prompt"] = as_turns([*zip(src, tgt), src[-1:]])
    answers = [as_list(each) for each in (response if sort[0] > sort[1] else response[::-1])]
    if not all(len(turns) % 2 for turns in answers):
        raise UsageError("a response of several turns must start and end with the assistant's")
    return _chosen_rejected(rest, *(as_turns(zip([None, *turns[1::2]], turns[::2]))[1:] for turns in answers))


_PROMPTS = ("prompt", "messages", "conversations", "instruction", "query", "question")

_PAIR_CONVERTERS: dict[Shape, Converter] = {
    ("chosen", "rejected"): _chosen_rejected,
    ("chosen_response", "rejected_response"): _chosen_rejected,
    ("messages", "rejected_messages"): _chosen_rejected,
    ("messages", "rejected_response"): _rejected_response,
    ("query", "response", "rejected_response"): _rejected_output,
    ("instruction", "output", "rejected_response"): _rejected_output,
    ("src", "response", "sort"): _ranked_responses,
}
