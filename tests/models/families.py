"""A tiny BERT and T5, and batches for them: row 0 packs two documents, and row 1 ends in padding."""

import numpy as np

BERT = {
    "model_type": "bert",
    "vocab_size": 263,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "initializer_range": 0.2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
CLASSIFIER = BERT | {"num_labels": 3}
T5 = {
    "model_type": "t5",
    "vocab_size": 271,
    "d_model": 16,
    "d_kv": 6,
    "d_ff": 24,
    "num_layers": 2,
    "num_heads": 4,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "dropout_rate": 0.0,
}
FLAN = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_decoder_layers": 1}


def documents(length):
    return np.array([[0] * (length * 2 // 3) + [1] * (length - length * 2 // 3), [0] * (length - 2) + [-1] * 2])


def tokens(seed, length):
    return {"input_ids": np.random.default_rng(seed).integers(263, size=(2, length)), "document_ids": documents(length)}


def bert_batch(seed, length):
    random = np.random.default_rng([seed, 1])
    labels = np.where(random.random((2, length)) < 0.3, random.integers(263, size=(2, length)), -100)
    types, order = random.integers(2, size=(2, length)), np.array([[1, 0], [1, -100]])
    return tokens(seed, length) | {"labels": labels, "token_type_ids": types, "next_sentence_label": order}


def classifier_batch(seed, length):
    return tokens(seed, length) | {"labels": np.random.default_rng(seed).integers(3, size=(2, 2))}


def t5_batch(seed, length):
    target = tokens([seed, 1], length // 2 + 2)
    return tokens(seed, length) | {"labels": target["input_ids"], "decoder_document_ids": target["document_ids"]}
