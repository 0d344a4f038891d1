"""A training step of `transformers` on PyTorch. Arguments: reformer or gpt2, vocabulary, rows, length, steps."""

import sys
from typing import Any

import torch
import transformers

from benchmarks.workers.timing import D_FF, HASHES, HEADS, LAYERS, WIDTH, WINDOW, report_steps


def reformer(vocabulary: int, length: int) -> Any:
    config = transformers.ReformerConfig(
        vocab_size=vocabulary,
        hidden_size=WIDTH,
        feed_forward_size=D_FF,
        num_attention_heads=HEADS,
        attention_head_size=WIDTH // HEADS,
        attn_layers=["local", "lsh"] * (LAYERS // 2),
        local_attn_chunk_length=WINDOW,
        lsh_attn_chunk_length=WINDOW,
        num_hashes=HASHES,
        num_buckets=length // WINDOW,
        max_position_embeddings=length,
        axial_pos_shape=[length // 64, 64],
        axial_pos_embds_dim=[WIDTH // 4, WIDTH * 3 // 4],
        hidden_dropout_prob=0.0,
        local_attention_probs_dropout_prob=0.0,
        lsh_attention_probs_dropout_prob=0.0,
        is_decoder=True,
        use_cache=False,
    )
    return transformers.ReformerModelWithLMHead(config)


def gpt2(vocabulary: int, length: int) -> Any:
    sizes = {"n_positions": length, "n_embd": WIDTH, "n_layer": LAYERS, "n_head": HEADS, "n_inner": D_FF}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=vocabulary, use_cache=False, **sizes, **no_dropout)
    )


if __name__ == "__main__":
    vocabulary, rows, length, steps = map(int, sys.argv[2:])
    torch.manual_seed(0)
    model = {"reformer": reformer, "gpt2": gpt2}[sys.argv[1]](vocabulary, length).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95), weight_decay=0.1)
    tokens = torch.randint(vocabulary, (rows, length))

    def step() -> None:
        optimizer.zero_grad()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()

    report_steps(step, rows * length, steps)
