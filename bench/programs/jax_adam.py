"""Trains 2 GiB of weights with a jitted Adam step: 6 GiB with the optimizer's state.

With --copy it does not donate its arguments, so each step makes all its arrays anew.
"""

import sys

import jax
import jax.numpy as jnp
import optax

WIDTH, LAYERS = 4096, 32

keys = jax.random.split(jax.random.key(0), LAYERS + 1)
weights = [jax.random.normal(key, (WIDTH, WIDTH)) / WIDTH**0.5 for key in keys[1:]]
inputs, targets = jax.random.normal(keys[0], (2, 512, WIDTH))
adam = optax.adam(1e-4)
state = adam.init(weights)


def loss_of(weights, x, targets):
    for weight in weights:
        x = x + 0.1 * jnp.tanh(x @ weight)
    return jnp.mean((x - targets) ** 2)


def train(weights, state, inputs, targets):
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs, targets)
    updates, state = adam.update(gradients, state)
    return optax.apply_updates(weights, updates), state, loss


train = jax.jit(train, donate_argnums=() if "--copy" in sys.argv else (0, 1))
jax.block_until_ready(state)
print("ready")

for step in range(int(sys.argv[1])):
    weights, state, loss = jax.block_until_ready(train(weights, state, inputs, targets))
    print("step", step, float(loss))
print("checksum", *(float(jnp.linalg.norm(weight)) for weight in weights))
