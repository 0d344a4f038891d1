"""Top-k and top-p as their definitions read, by sorting."""

import numpy as np


def kept_ids(logits, top_k, top_p):
    order = sorted((i for i, logit in enumerate(logits) if logit > -np.inf), key=lambda i: (-logits[i], i))
    if top_k:
        order = order[:top_k]
    if top_p == 1:
        return set(order)
    weights = np.exp(np.float64(logits[order]) - logits[order[0]])
    kept, total = set(), 0.0
    for token, share in zip(order, weights / weights.sum(), strict=True):
        kept.add(token)
        total += share
        if total >= top_p:
            break
    return kept
