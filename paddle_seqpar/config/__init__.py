"""The YAML schema and Hugging Face's model fields. It needs no Paddle."""
