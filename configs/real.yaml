# For tools/benchmark.py: six layers of SmolLM2-135M's shape. At this length, matmuls are three quarters of the work.
model:
  model_type: llama
  vocab_size: 49152
  hidden_size: 576
  intermediate_size: 1536
  num_hidden_layers: 6
  num_attention_heads: 9
  num_key_value_heads: 3
  max_position_embeddings: 4096
  tie_word_embeddings: true
tokenizer: bytes
max_seq_len: 4096
max_steps: 3  # the first two still touch fresh memory
