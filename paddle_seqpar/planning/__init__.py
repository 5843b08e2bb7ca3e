"""Token order, masks, the split of heads, the chunk schedule, memory and cost. It needs no Paddle."""
