# Pre-trains a small byte-level T5 by span corruption, over two ranks. tools/demo.sh writes the text.
# To fine-tune, give JSON Lines with source and target instead.
model:
  model_type: t5
  vocab_size: 512
  d_model: 128
  d_kv: 32
  d_ff: 256
  num_layers: 2
  num_heads: 4
  feed_forward_proj: gated-gelu
  tie_word_embeddings: false
tokenizer: bytes

train_dataset_path: runs/demo.txt
split: 95,5
max_seq_len: 2048

sep_parallel_size: 2
chunk_size: 1024

max_steps: 100
learning_rate: 3.0e-3
warmup_steps: 10

output_dir: runs/t5
