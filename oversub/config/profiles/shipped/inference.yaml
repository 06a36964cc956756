version: 1
description: Gives nearly all of the GPU to a model that has it alone.

# Weights that stay on the GPU need not cross the bus for every token, and a decoding loop loads
# few new kernels or workspaces once it runs.
device_headroom: 256M
