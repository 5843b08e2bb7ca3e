# For tools/benchmark.py: four layers shaped like Qwen3.5 0.8B's. Three have Gated DeltaNet, and one has attention.
model:
  model_type: qwen3_5_text
  vocab_size: 8192
  hidden_size: 1024
  intermediate_size: 3584
  num_hidden_layers: 4
  num_attention_heads: 8
  num_key_value_heads: 2
  linear_num_key_heads: 16
  linear_num_value_heads: 16
  max_position_embeddings: 4096
  tie_word_embeddings: true
tokenizer: bytes
max_seq_len: 4096
max_steps: 3  # the first two still touch fresh memory
