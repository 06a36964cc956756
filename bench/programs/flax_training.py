"""Trains a Flax transformer with AdamW: 4.3 GiB with the optimizer's state."""

import sys

import jax
import optax
from flax import linen as nn
from flax.training.train_state import TrainState

WIDTH, LAYERS, WORDS = 2048, 7, 8192


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(WORDS, WIDTH)(tokens)
        mask = nn.make_causal_mask(tokens)
        for _ in range(LAYERS):
            x += nn.MultiHeadDotProductAttention(16)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(WORDS)(nn.LayerNorm()(x))


def train(state, tokens):
    def loss_of(parameters):
        logits = state.apply_fn(parameters, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


model = Transformer()
tokens = jax.random.randint(jax.random.key(1), (2, 257), 0, WORDS)
state = TrainState.create(
    apply_fn=model.apply, params=model.init(jax.random.key(0), tokens), tx=optax.adamw(1e-5)
)
train = jax.jit(train, donate_argnums=0)
jax.block_until_ready(state)
print("ready")

for step in range(int(sys.argv[1])):
    state, loss = jax.block_until_ready(train(state, tokens))
    print("step", step, float(loss))
print("checksum", float(optax.global_norm(state.params)))
