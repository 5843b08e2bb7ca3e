# For tools/benchmark.py: three layers shaped like Granite 3.1 1B-A400M's. The experts are over half of the work.
model:
  model_type: granitemoe
  vocab_size: 8192
  hidden_size: 1024
  intermediate_size: 512
  num_hidden_layers: 3
  num_attention_heads: 16
  num_key_value_heads: 8
  num_local_experts: 32
  num_experts_per_tok: 8
  max_position_embeddings: 4096
  tie_word_embeddings: true
tokenizer: bytes
max_seq_len: 4096
max_steps: 3  # the first two still touch fresh memory
