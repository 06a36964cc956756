"""A jitted AdamW step of a Flax model, on 1 GiB. DONATE says whether it reuses its arguments."""

import os

import jax
import optax
from flax import linen as nn
from flax.training.train_state import TrainState


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(20):
            x += 0.1 * nn.tanh(nn.Dense(2048)(x))
        return x


def train(state, x, y):
    loss, gradients = jax.value_and_grad(lambda p: ((state.apply_fn(p, x) - y) ** 2).mean())(
        state.params
    )
    return state.apply_gradients(grads=gradients), loss


x, y = jax.random.normal(jax.random.key(1), (2, 128, 2048))
model = Model()
state = TrainState.create(
    apply_fn=model.apply, params=model.init(jax.random.key(0), x), tx=optax.adamw(1e-4)
)
train = jax.jit(train, donate_argnums=(0,) if os.environ.get("DONATE") else ())
for _ in range(5):
    state, loss = train(state, x, y)
    print(float(loss))
print(float(optax.global_norm(state.params)))
