"""ReLM as first published, one token at a time in NumPy."""

import numpy as np


def logits(weights, tokens, n_layers):
    w = {name: np.float64(value) for name, value in weights.items()}

    def dense(name, x):
        return x @ w[f"{name}.kernel"] + w[f"{name}.bias"]

    def layer_norm(name, x):
        return (x - x.mean()) / np.sqrt(x.var() + 1e-5) * w[f"{name}.scale"] + w[f"{name}.bias"]

    def silu(x):
        return x / (1 + np.exp(-x))

    states, outputs = {}, []
    for t, token in enumerate(tokens):
        x = w["tokens.embedding"][token] + w["positions.embedding"][t]
        for layer in range(n_layers):
            lou, lo = f"blocks.{layer}.mixer", f"blocks.{layer}.mlp"
            n = layer_norm(f"{lou}.norm", x)
            q, k, v = np.split(dense(f"{lou}.qkv", n), 3)
            s = (np.tanh(q) + 1) / 2 * (np.tanh(k) + 1) / 2
            a = dense(f"{lou}.gate", n)
            states[layer] = s if t == 0 else a * s + (1 - a) * states[layer]
            value, gate = np.split(dense(f"{lou}.swiglu.up", layer_norm(f"{lou}.mixed_norm", v * states[layer] + x)), 2)
            x = dense(f"{lou}.swiglu.down", value * silu(gate))
            x = x + layer_norm(f"{lo}.norm", dense(f"{lo}.down", silu(dense(f"{lo}.up", x))))
        outputs.append(w["tokens.embedding"] @ layer_norm("final_norm", x))
    return np.array(outputs)
