# The model of tools/benchmark.py, which supplies train_dataset_path, output_dir and max_seq_len.
model:
  model_type: llama
  vocab_size: 8192
  hidden_size: 512
  intermediate_size: 1408
  num_hidden_layers: 2
  num_attention_heads: 8
  num_key_value_heads: 4
  max_position_embeddings: 131072
tokenizer: bytes
max_seq_len: 16384
sep_parallel_size: 2
learning_rate: 1e-4
max_steps: 2
