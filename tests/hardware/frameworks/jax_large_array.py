"""One array of 1.5 GiB."""

import jax
import jax.numpy as jnp

x = jax.jit(lambda: jnp.arange(3 * 2**27, dtype=jnp.int32) % 1000)()
x = jax.jit(lambda x: x * x % 977, donate_argnums=0)(x)
print(int(x.max()), int(x.sum()), int(x[-12345]))
